"""Stages that open files, of which remote ones are opened many at a time, and some of which hold many episodes."""

import os
from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, at_least
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Map, map_view
from episodepipes.chain.context import Context
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Helper, Place
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.sieve import Sieve, Sifted, Skip
from episodepipes.chain.stage import A, Stage
from episodepipes.chain.tables import EpisodeMap
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Several
from episodepipes.core.table import EpisodeTable
from episodepipes.runtime.job import Job, force
from episodepipes.runtime.lookahead import Upcoming
from episodepipes.storage.downloads import AT_ONCE, Downloader
from episodepipes.storage.file import File
from episodepipes.storage.remote.store import any_remote

INDEX = "index"
"""The name under which an opener's link remembers its `FileIndex`, or None if it has none."""


@dataclass(frozen=True)
class Unopened(Several):
    """The episodes of a file that is not opened yet. Those of one of the `kinds` have the same keys."""

    kinds: Ints | None = None


class FileIndex(NamedTuple):
    """What the saved table says of some files."""

    table: EpisodeTable
    """The episodes of the sound files."""
    files: Sequence[File]
    """For each of the stage's items, the file whose version covers it."""
    places: Ints
    """For each episode, the place of its item."""
    errors: dict[int, DataError]
    """The others' errors, by their places among all items."""
    items: "list[Unopened | DataError] | None" = None
    """What the reader gives for each file, if they hold many episodes."""


@dataclass(eq=False, kw_only=True)
class Opener(Map[A, Episode]):
    """Opens files, and skips up to `max_errors` damaged ones."""

    max_errors: int = 0
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    constant = True

    def __post_init__(self) -> None:
        at_least(0, max_errors=self.max_errors)

    @abstractmethod
    def _episode(self, item: A) -> Any: ...

    def __ror__(self, pipe: Pipe[A]) -> Pipe[Episode]:
        opened = super().__ror__(pipe)
        return opened | SkipDamaged(self.max_errors) if self.max_errors else opened

    def _open_(self, place: Place, start: int) -> View:
        return self._open_each(place, place.upstream(start, rows=place.rows))

    def _open_each(self, place: Place, upstream: View) -> View:
        view = map_view(self, upstream, place)
        place.run.lookaheads[id(self)] = _OpeningAhead(place, view.size)
        return view

    def apply(self, item: A, context: Context) -> Episode:
        return self._examine(item)  # type: ignore[return-value]

    def _examine(self, item: A) -> Episode | DataError:
        try:
            episode: Episode = self._episode(item)
        except DataError as error:
            if self.max_errors:
                return error  # for SkipDamaged, which takes it out
            raise
        return episode


class KeepsRows:
    """A stage that gives the very episodes of the saved table before it, so that a later stage can have a table too."""

    def _recipe(self) -> str:
        """A name for what it changes within them."""
        return ""


@dataclass(eq=False)
class SkipDamaged(Helper, Sieve, KeepsRows):
    """Follows a reader that gives a `DataError` in place of each episode that it could not open.

    An episode that has `lost` a part counts as an error too, and stays.
    """

    max_errors: int

    _name_ = "max_errors"
    _by_table = True

    def _sift_all(self, upstream: View, place: Place) -> Sifted:
        index: FileIndex | None = place.before.memo.get(INDEX)
        if index is None or index.items is not None:
            return super()._sift_all(upstream, place)
        errors: list[DataError] = []
        kept = self._sift(map(index.errors.get, range(upstream.size or 0)), errors.append)
        return Sifted(np.fromiter((position for position, _ in kept), np.int64), index.table, errors)

    def _sift(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        errors, any_kept = list[DataError](), False
        for position, item in enumerate(items):
            error = item if isinstance(item, DataError) else None
            if isinstance(item, Episode) and item.lost:
                error = DataError(f"a part of {item.location}: {item.lost}.")
            if error is not None:
                errors.append(error)
                if len(errors) > self.max_errors:
                    raise DataError(
                        f"More than max_errors={self.max_errors} files cannot be opened. The last: {error}"
                    ) from error
                skip(error)
            if not isinstance(item, DataError):
                any_kept = True
                yield position, item
        if errors and not any_kept:
            raise DataError(f"None of the {len(errors)} files can be opened. The first: {errors[0]}") from errors[0]


@dataclass(eq=False)
class OneByOne(Helper, Stage[Any, Episode], KeepsRows):
    """Follows the stage `owner`, which gives `Several` episodes for each item, and joins those into one table.

    Episode k of item f has the number f * 2**32 + k, where k is the episode's own number if it has one.
    """

    owner: str

    _name_ = "episodes"

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream.as_indexed(self.owner), weight=1)

    def _open_(self, place: Place, start: int) -> View:
        upstream, kinds = place.upstream(gathered=place.link.traits.indexable), list[Any]()

        def tables() -> Generator[tuple[EpisodeTable, Ints], None, None]:
            with closing(place.values(upstream)) as items:
                for item in items:
                    table = EpisodeTable.of(item.episodes)
                    kinds.append(item.kinds if isinstance(item, Unopened) else None)
                    yield table, item.number * 2**32 + np.where(table.numbers < 0, np.arange(len(table)), table.numbers)

        def stream() -> Generator[Episode, None, None]:
            with closing(tables()) as each:
                for table, numbers in each:
                    yield from table.relabel(numbers=numbers)

        def index() -> tuple[EpisodeTable, Mark]:
            with SlowProgress("Opening", upstream.size, "file") as progress:  # remote files have a bar already
                found = list(tables() if any_remote() else progress.over(tables()))
            parts = [table for table, _ in found]
            numbers = np.concatenate([np.empty(0, np.int64), *(own for _, own in found)])
            table = EpisodeTable.concatenate(parts).relabel(numbers=numbers)
            if kinds and kinds[0] is not None:  # so that a look at each kind of episode does not open each file
                table._groups = np.concatenate(kinds)  # noqa: SLF001
            return table, mark_of(self.owner, **summarise(table, np.cumsum([0, *map(len, parts)])))

        if not place.link.traits.indexable:
            return replace(upstream.streamed(mark_of(self.owner), stream()), table=None).resumed(start)
        table, mark = place.once(index)
        return place.show_table(upstream.listing(mark, table), table).resumed(start)


class _OpeningAhead:
    """Does, on the downloader's threads, the start of an item's work that is the library's own: opening and joining."""

    def __init__(self, place: Place, total: int | None) -> None:
        self._workspace, self._name, self._total = place.run.workspace, ("opening", place.link), total

    def __call__(self, chain: list[Job]) -> Upcoming | None:
        if not _is_remote(chain[0].item):
            return None
        own = list(takewhile(lambda job: job.arguments and isinstance(job.arguments[0], Opener | EpisodeMap), chain))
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
