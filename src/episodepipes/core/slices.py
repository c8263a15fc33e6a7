"""Some of an episode's steps, as an episode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, Needs
from episodepipes.core.mapped import Mapped

if TYPE_CHECKING:
    from episodepipes.core.episode import Episode


class Slice(Column):
    """`length` rows of another column, from `start`.

    They are an episode's part of a column that spans many, or with `trimmed` what is left of an episode's own column.
    """

    def __init__(self, column: Column, start: int, length: int, *, trimmed: bool = False) -> None:
        self._column, self._start, self._trimmed = column, start, trimmed
        self._length_, self._stable_ = length, column._stable_
        self._key_ = column._key_, start, length

    def _layout_(self) -> Layout:
        return self._column._layout_near_(self._start)

    def _base_(self) -> tuple[Column, int]:
        base, start = self._column._base_()
        return base, start + self._start

    def _block_of_(self, step: int) -> range:
        block = self._column._block_of_(self._start + step)
        return range(max(block.start - self._start, 0), min(block.stop - self._start, self._length_))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):  # of which some formats give each step in its own shape
            return self._column[self._start + range(self._length_)[index]]
        return super().__getitem__(index)

    def read(self, steps: Ints, out: Array) -> None:
        self._column._fill_(steps + self._start, out)

    def _needs_(self, start: int, stop: int) -> Needs:
        downloads, complete = self._column._needs_(self._start + start, self._start + stop)
        return downloads, complete or self._column._in_one_block_(self._start, self._start + self._length_)

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        return self._column._walk_(self._start + start, self._start + stop)


def sliced(episode: "Episode", start: int, length: int, *, extra: bool, trimmed: bool = False) -> "Episode":
    """`length` steps from `start`. With `extra`, a column that goes on keeps its next row, for an offset to reach."""
    columns = {}
    for key, column in episode.columns.items():
        rows = min(length + extra, len(column) - start)
        columns[key] = column if rows == len(column) else Slice(column, start, rows, trimmed=trimmed)
    return replace(episode, length=length, columns=columns)


def piece(episode: "Episode", start: int, length: int, *, extra: bool) -> "Episode":
    """`sliced`, for one of several parts, which a batch's `segment_id` must tell apart."""
    steps = sliced(episode, start, length, extra=extra, trimmed=True)
    return replace(steps, first_step=episode.first_step + start)


def row_count(episode: "Episode") -> int:
    """The length, and one more if a column has a final row."""
    return max(map(len, episode.columns.values()), default=episode.length)


class Extent(NamedTuple):
    """The whole that an episode is part of: where the episode starts in it, its steps, and its `row_count`."""

    start: int
    steps: int
    rows: int

    @classmethod
    def of(cls, episode: "Episode") -> "Extent":
        """The extent of an episode that is taken for whole."""
        return cls(0, len(episode), row_count(episode))


def untrimmed_extent(episode: "Episode") -> Extent | None:
    """The episode before it was trimmed. None if it has a `first_step`, and its rows are no longer the trimmed ones."""
    found = [extent for column in episode.columns.values() if (extent := _untrimmed(column, episode.first_step))]
    if not found:
        return None if episode.first_step else Extent.of(episode)
    return Extent(found[0].start, min(extent.steps for extent in found), max(extent.rows for extent in found))


def _untrimmed(column: Column, first_step: int) -> Extent | None:
    extent, start, trimmed_off = None, 0, 0
    while isinstance(column, Slice | Mapped):
        inner = column._column  # noqa: SLF001
        if isinstance(column, Slice):
            start += column._start  # noqa: SLF001
            if column._trimmed:  # noqa: SLF001
                trimmed_off += column._start  # noqa: SLF001
                extent = Extent(start, len(inner), len(inner))
        column = inner
    return extent if trimmed_off == first_step else None
