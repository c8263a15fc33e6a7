"""Opening many distant files at once."""

import os
from itertools import takewhile
from typing import Any

from episodepipes.core.job import Job, force
from episodepipes.core.link import Place
from episodepipes.core.lookahead import Lead
from episodepipes.core.report import SlowProgress
from episodepipes.storage.fetcher import AT_ONCE, Fetcher
from episodepipes.storage.file import File


class Scout:
    """Does, on the fetcher's threads, the start of an item's work that is the library's own: opening and joining."""

    def __init__(self, place: Place, total: int | None) -> None:
        self._workspace, self._name, self._total = place.run.workspace, ("opening", place.link), total

    def __call__(self, chain: list[Job]) -> Lead | None:
        if not _is_distant(chain[0].item):
            return None
        own = list(takewhile(lambda job: job.arguments and getattr(job.arguments[0], "_any_thread_", False), chain))
        future = Fetcher.of(self._workspace).submit(force, own[-1])
        progress = self._workspace.handles.get(self._name, lambda: SlowProgress("Opening", self._total, "file"))

        def item() -> Any:
            with progress.waiting():
                value = future.result()[0]
            progress.advance(1)
            for job in chain[len(own) :]:
                value = job._replace(item=value)
            return value

        return Lead(item, 1 / (2 * AT_ONCE), 2 * AT_ONCE)


def _is_distant(item: object) -> bool:
    if isinstance(file := getattr(item, "file", item), File):
        return file._distant
    return isinstance(item, str | os.PathLike) and "://" in os.fspath(item)
