"""The episodes that are the rows of an array, or the lists in its rows, from columns that lay those end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import mode
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.base.names import as_names
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, Layout, as_steps
from episodepipes.core.column import Column, fill_steps, page_length
from episodepipes.core.computed import Computed
from episodepipes.core.cutting import PieceRows, Pieces, read_counts, rows_of
from episodepipes.core.encoded import ByteRanges, EncodedColumn
from episodepipes.core.episode import Episode
from episodepipes.core.nesting import flattened
from episodepipes.core.rows import Rows
from episodepipes.core.table import EpisodeTable
from episodepipes.formats.common.named_arrays import length_key
from episodepipes.formats.flat.axes import count_steps_in_lists, keys_of_steps, usual_width
from episodepipes.formats.flat.boundaries import read_flags


@dataclass(frozen=True)
class UnstackRule:
    """The arguments of `unstack`."""

    lengths: str | None
    ends: str | Sequence[str] | None
    time_first: bool

    def divide(self, episode: Episode) -> EpisodeTable:
        widths = {key: column.step_shape[0] for key, column in episode.columns.items() if column.step_shape}
        action = length_key(episode)
        plain = not self.time_first and self.lengths is None and self.ends is None
        if plain and action not in widths and (lists := count_steps_in_lists(episode.columns)):
            return _unstack_lists(episode, lists, lists.get(action or "", min(lists.values(), key=np.sum)))
        if not widths:
            raise DataError(f"{episode.location}: none of its arrays has a second axis, for time.")
        if self.time_first:
            count = widths.get(action or "", mode(widths.values()))
            return _unstack_second_axis(episode, self._find_lengths(episode, count, len(episode)))
        width = usual_width(list(widths.values()))
        return _unstack_first_axis(episode, width, self._find_lengths(episode, len(episode), width))

    def _find_lengths(self, episode: Episode, count: int, width: int) -> Ints:
        """The real steps of each of `count` episodes, which have room for `width`."""
        lengths = np.full(count, width)
        for key in as_names(self.ends):
            flags = self._read_grid(episode, key)
            lengths = np.minimum(lengths, np.where(flags.any(1), flags.argmax(1) + 1, width))
        if self.lengths is not None:
            lengths = self._read_lengths(episode, self.lengths)
        if len(lengths) != count:
            raise DataError(f'{episode.location}: "{self.lengths}" has {len(lengths)} lengths for {count} episodes.')
        if lengths.max(initial=0) > width:
            raise DataError(f"{episode.location}: an episode of {lengths.max()} steps does not fit in rows of {width}.")
        return lengths

    def _read_lengths(self, episode: Episode, key: str) -> Ints:
        column = rows_of(episode, key)
        if column.dtype != bool and column.step_shape in ((), (1,)):
            return read_counts(episode, key)
        mask = self._read_grid(episode, key)
        if mask.any() and not mask[:, 0].any():  # it marks the padding
            mask = ~mask
        if (mask[:, 1:] > mask[:, :-1]).any():
            raise DataError(f'{episode.location}: "{key}" has a real step after padding.')
        lengths: Ints = mask.sum(1)
        return lengths

    def _read_grid(self, episode: Episode, key: str) -> Array:
        """A key's flags as `[episodes, T]`."""
        values = episode[key][: len(episode)]
        grid = read_flags(values.ravel(), episode.location, key).reshape(len(episode), -1)
        return grid.T if self.time_first else grid


def _unstack_lists(episode: Episode, counts: Mapping[str, Ints], lengths: Ints) -> EpisodeTable:
    timed = {key: own for key, own in counts.items() if set((own - lengths).tolist()) in ({0}, {1})}
    columns: dict[str, PieceRows] = {}
    for key, own in timed.items():
        parts = keys_of_steps(episode[key])
        prefix = "" if length_key(parts) else f"{key}/"  # whole steps keep their own keys
        names: dict[str, str | None] = {prefix + part: part for part in parts} or {key: None}
        for name, part in names.items():
            chained = _chain_lists(episode[key], int(own.sum()), parts, part, f'{episode.location}: "{key}"')
            columns[name] = PieceRows(chained, own.cumsum() - own, bool(own[0] > lengths[0]))
    each = {key: episode[key] for key in episode if key not in timed and key not in columns}
    return Pieces(episode, lengths, columns, each).table()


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


def _unstack_first_axis(episode: Episode, width: int, lengths: Ints) -> EpisodeTable:
    """Make an episode of each row of the arrays that are `[episodes, width, ...]`, or one wider. All else is meta."""
    widths = {key: column.step_shape[0] for key, column in episode.columns.items() if column.step_shape}
    columns = {
        key: PieceRows(Unstacked(episode[key]), np.arange(len(episode)) * own, own > width)
        for key, own in widths.items()
        if own - width in (0, 1)
    }
    return Pieces(episode, lengths, columns, {key: episode[key] for key in episode if key not in columns}).table()


def _unstack_second_axis(episode: Episode, lengths: Ints) -> EpisodeTable:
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


def _chain_lists(column: Column, length: int, parts: list[str], part: str | None, label: str) -> Column:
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
