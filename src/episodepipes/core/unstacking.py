"""The episodes that are the rows of an array, or the lists in its rows, from columns that lay those end to end."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, Layout, as_steps
from episodepipes.core.column import Column, fill_steps, page_length
from episodepipes.core.computed import Computed
from episodepipes.core.cutting import PieceRows, Pieces, rows_of
from episodepipes.core.encoded import ByteRanges, EncodedColumn
from episodepipes.core.episode import Episode, flattened
from episodepipes.core.rows import Rows
from episodepipes.core.table import EpisodeTable


class Unstacked(EncodedColumn):
    """The rows of `[N, T, ...]`, end to end. It is no view: a row of the array is a block of T steps."""

    cheap_below = np.inf  # the inner column tells of its own decoding

    def __init__(self, column: Column) -> None:
        self._column, self._width, self._stable_ = column, max(column.step_shape[0], 1), column._stable_
        rows_in_block = page_length(column._layout_())
        super().__init__(len(column) * column.step_shape[0], identity=column, blocks=self._width * rows_in_block)

    def layout(self) -> Layout:
        return Layout(self._column.step_shape[1:], self._column.dtype)

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(self._column, rows[0] // self._width, rows[-1] // self._width + 1)]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        inner = rows[:: self._width] // self._width
        fill_steps(self._column, inner, out.reshape(len(inner), *self._column.step_shape))


def unstack_first_axis(episode: Episode, width: int, lengths: Ints) -> EpisodeTable:
    """Make an episode of each row of the arrays that are `[episodes, width, ...]`, or one wider. All else is meta."""
    widths = {key: column.step_shape[0] for key, column in episode.columns.items() if column.step_shape}
    columns = {
        key: PieceRows(Unstacked(episode[key]), np.arange(len(episode)) * own, own > width)
        for key, own in widths.items()
        if own - width in (0, 1)
    }
    return Pieces(episode, lengths, columns, {key: episode[key] for key in episode if key not in columns}).table()


def unstack_second_axis(episode: Episode, lengths: Ints) -> EpisodeTable:
    """Make an episode of each environment of arrays that are `[T, environments, ...]`. All share any other array."""
    count, columns = len(lengths), {}
    sizes = set(map(len, episode.columns.values()))
    orders = {rows: np.arange(rows * count).reshape(rows, count).T.ravel() for rows in sizes}
    for key, column in episode.columns.items():
        rows, final = len(column), len(column) > len(episode)
        if column.step_shape[:1] == (count,):
            columns[key] = PieceRows(Rows(Unstacked(column), orders[rows]), np.arange(count) * rows, final)
        else:
            columns[key] = PieceRows(column, np.zeros(count, np.int64), final)
    each = [key for key, meta in episode.meta_columns.items() if meta.step_shape[:1] == (count,)]
    return Pieces(episode, lengths, columns, {key: rows_of(episode, key) for key in each}).table()


def chain_lists(column: Column, length: int, parts: list[str], part: str | None, label: str) -> Column:
    """The lists in a column's rows, end to end. If their items are dicts with the keys `parts`, it has one `part`."""
    chain = partial(_chain_cells, set(parts), part, label)
    return Computed([column], chain, token=("chained", part), length=length, whole=True, label=label, costly=True)


def _chain_cells(parts: set[str], part: str | None, label: str, cells: Array) -> Array:
    steps = [step for cell in cells for step in cell]
    return as_steps(steps if part is None else [_take_part(parts, part, label, step) for step in steps])


def _take_part(parts: set[str], part: str, label: str, step: Any) -> Any:
    entries = dict(flattened(step)) if isinstance(step, Mapping) else {}
    if odd := entries.keys() ^ parts:
        raise DataError(f"{label}: only some of its steps have {quoted(sorted(odd))}.")
    return entries[part]
