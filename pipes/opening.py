"""Stages that open files, of which remote ones are opened many at a time."""

import os
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from episodepipes.base.errors import DataError, at_least
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Context, Map
from episodepipes.chain.link import Place
from episodepipes.chain.stage import A, Stage
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode
from episodepipes.pipes.filter import SkipDamaged
from episodepipes.runtime.job import Job, force
from episodepipes.runtime.lookahead import Upcoming
from episodepipes.storage.downloads import AT_ONCE, Downloader
from episodepipes.storage.file import File


@dataclass(eq=False, kw_only=True)
class Opener(Map[A, Episode]):
    """Opens files, and skips up to `max_errors` damaged ones."""

    max_errors: int = 0
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    constant = True
    _any_thread_ = True

    def __post_init__(self) -> None:
        at_least(0, max_errors=self.max_errors)

    @abstractmethod
    def _episode(self, item: A) -> Any: ...

    def _parts_(self) -> tuple[Stage[Any, Any], ...]:
        return (self, SkipDamaged(self.max_errors)) if self.max_errors else (self,)

    def _view_(self, upstream: View, place: Place) -> View:
        place.run.lookaheads[id(self)] = _OpeningAhead(place, upstream.size)
        return super()._view_(upstream, place)

    def apply(self, item: A, context: Context) -> Episode:
        try:
            episode: Episode = self._episode(item)
        except DataError as error:
            if self.max_errors:
                return error  # type: ignore[return-value]  # for SkipDamaged, which takes it out
            raise
        return episode


class _OpeningAhead:
    """Does, on the downloader's threads, the start of an item's work that is the library's own: opening and joining."""

    def __init__(self, place: Place, total: int | None) -> None:
        self._workspace, self._name, self._total = place.run.workspace, ("opening", place.link), total

    def __call__(self, chain: list[Job]) -> Upcoming | None:
        if not _is_remote(chain[0].item):
            return None
        own = list(takewhile(lambda job: job.arguments and getattr(job.arguments[0], "_any_thread_", False), chain))
        task = Downloader.of(self._workspace).submit(force, own[-1])
        progress = self._workspace.handles.get(self._name, lambda: SlowProgress("Opening", self._total, "file"))

        def item() -> Any:
            with progress.waiting():
                value = task.result()
            progress.advance(1)
            for job in chain[len(own) :]:
                value = job._replace(item=value)
            return value

        return Upcoming(item, 1 / (2 * AT_ONCE), 2 * AT_ONCE)


def _is_remote(item: object) -> bool:
    if isinstance(file := getattr(item, "file", item), File):
        return file.remote
    return isinstance(item, str | os.PathLike) and "://" in os.fspath(item)
