"""Some of an episode's steps, as an episode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.lazy import LazyColumn
from episodepipes.core.rows import Rows

if TYPE_CHECKING:
    from episodepipes.core.episode import Episode


def sliced(episode: "Episode", start: int, length: int, *, extra: bool, trimmed: bool = False) -> "Episode":
    """`length` steps from `start`. With `extra`, a column that goes on keeps its next row, for an offset to reach."""
    columns = {}
    for key, column in episode.columns.items():
        rows = min(length + extra, len(column) - start)
        columns[key] = column if rows == len(column) else Rows(column, range(start, start + rows), trimmed=trimmed)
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
    """The episode before it was trimmed.

    None if its steps were chosen one by one, or if it has a `first_step` and its rows are no longer the trimmed ones.
    """
    views = (view for column in episode.columns.values() for view in unwrap(column) if isinstance(view, Rows))
    if any(view.trimmed and not _is_contiguous(view) for view in views):
        return None
    found = [extent for column in episode.columns.values() if (extent := _find_untrimmed(column, episode.first_step))]
    if not found:
        return None if episode.first_step else Extent.of(episode)
    return Extent(found[0].start, min(extent.steps for extent in found), max(extent.rows for extent in found))


def _find_untrimmed(column: Column, first_step: int) -> Extent | None:
    extent, start, trimmed_off = None, 0, 0
    for view in unwrap(column):
        if isinstance(view, Rows) and isinstance(view.index, range):
            start += view.index.start
            if view.trimmed:
                trimmed_off += view.index.start
                extent = Extent(start, len(view.base), len(view.base))
    return extent if trimmed_off == first_step else None


def unwrap(column: Column) -> Iterator[Column]:
    """A column, and each one below it that has the same steps at the same rate. No file is opened."""
    while True:
        yield column
        if isinstance(column, Computed) and not column.whole and isinstance(column.inputs[0], Column):
            column = column.inputs[0]
        elif isinstance(column, Rows) and not isinstance(column, LazyColumn) and _is_contiguous(column):
            column = column.base
        else:
            return


def _is_contiguous(view: Rows) -> bool:
    return isinstance(view.index, range) and view.index.step == 1
