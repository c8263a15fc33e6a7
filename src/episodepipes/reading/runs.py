"""The second route through `gather`: each run of steps is decoded, and transformed, straight into its cells."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.field import Field, transforms_of
from episodepipes.reading.distinct import DistinctRows, is_as_stored, layout_in_batch
from episodepipes.reading.key import Read, each_in_turn
from episodepipes.reading.plan import Cells
from episodepipes.reading.resizing import MOVES
from episodepipes.reading.take import pad
from episodepipes.transforms import scale_into, scale_pixels

_LONG_RUN = 8 * 1024  # bytes from which a run is read straight into its cells
_SPLIT_READ = 128 * 1024  # bytes that take as long to copy as one more call of a column's `decode` does
_LONG_TRANSFORM = 64 * 1024  # bytes from which a run is worth a transform call of its own, while in the CPU's cache


class _DecodeRun(NamedTuple):
    read: Read
    batch_rows: Ints
    """All rows of the read that the run was cut from."""
    home: slice


class Runs:
    """One field's cells, in a line. Each distinct row is decoded into its `home`: the first cell that holds it.

    A run is rows of one read whose homes lie side by side, and `starts` are the places of their first rows.
    """

    def __init__(self, distinct: DistinctRows, cells: Cells, homes: Ints, starts: Ints) -> None:
        self._distinct, self._cells, self._homes, self._starts = distinct, cells, homes, starts
        self._field = distinct.fields[0]
        self._line: Array | None = None
        """It is allocated once a run has shown the layout of the cells."""
        self._model = 0
        """The place of that run."""

    @classmethod
    def if_long(cls, distinct: DistinctRows, cells: Sequence[Cells]) -> "Runs | None":
        """None unless there is one field, whose runs are long enough on average."""
        if len(cells) > 1 or not distinct.reads:
            return None
        size = len(distinct.wanted.rows) * distinct.reads[0].layout().nbytes
        least = _LONG_TRANSFORM if transforms_of(distinct.fields[0]) else _LONG_RUN
        if size < least * len(distinct.reads):
            return None
        if cells[0].rows.size == 1:  # as for a dataset's single row, where all below costs a third of a small frame
            return cls(distinct, cells[0], np.zeros(1, np.int64), np.zeros(1, np.int64))
        rows, homes = np.unique(cells[0].rows, return_index=True)
        homes = homes[rows > 0]
        starts = np.union1d(_find_breaks(homes), [read.part.start for read in distinct.reads])
        if size < max(least * len(starts), _SPLIT_READ * (len(starts) - len(distinct.reads))):
            return None
        return cls(distinct, cells[0], homes, starts)

    def decode(self) -> Array:
        """The array with the axes of the cells, and then those of a step."""
        runs = list(self._cut_reads())  # all at once, as a decoder would drive that code out of the CPU's cache
        each_in_turn(runs, self._decode_run)
        line = self._line
        assert line is not None
        if len(self._homes) < len(line):
            self._copy_repeats(line)
        out = line.reshape(*self._cells.rows.shape, *line.shape[1:])
        pad(out, self._cells)
        return out

    def _cut_reads(self) -> Iterator[_DecodeRun]:
        reads = iter(self._distinct.reads)
        read = next(reads)
        bounds = pairwise([*self._starts.tolist(), len(self._homes)])
        for (begin, end), home in zip(bounds, self._homes[self._starts].tolist(), strict=True):
            if begin >= read.part.stop:
                read = next(reads)
            rows = read.rows[begin - read.part.start : end - read.part.start]
            part = Read(read.column, rows, slice(begin, end), read.ascending)
            yield _DecodeRun(part, read.rows, slice(home, home + len(rows)))

    def _decode_run(self, run: _DecodeRun, wait: bool) -> bool:
        distinct, field, read, home = self._distinct, self._field, run.read, run.home
        layout, first = read.layout(), read.part.start
        if is_as_stored(field, layout.dtype) and layout == layout_of(line := self._allocate_once(layout, first)):
            return distinct.read(read, line[home], wait, run.batch_rows)
        values = distinct.request.allocate((len(read.rows),), layout, distinct.skew)
        if not distinct.read(read, values, wait, run.batch_rows):
            return False
        if not self._scale_into(values, first, home):
            values = distinct.transform(field, values, first)
            line = self._allocate_once(layout_of(values), first)
            distinct.check_alike(layout_in_batch(field, layout_of(values)), first, layout_of(line), self._model)
            line[home] = values
        return True

    def _allocate_once(self, transformed: Layout, first: int) -> Array:
        """The line, which the first run to ask allocates for steps like its own."""
        if self._line is None:
            skew = self._distinct.skew if is_as_stored(self._field, transformed.dtype) else 0
            layout = layout_in_batch(self._field, transformed)
            self._line = self._distinct.request.allocate((self._cells.rows.size,), layout, skew)
            self._model = first
        return self._line

    def _scale_into(self, values: Array, first: int, home: slice) -> bool:
        """Scale pixels straight into their cells, if that is all that the transforms do to them but move them."""
        if (scaling := _final_scaling(self._field)) is None or values.dtype != np.uint8:
            return False
        moved = self._distinct.transform(self._field, values, first, stop=-1)
        scaled = Layout(moved.shape[1:], np.dtype(np.float32))
        if layout_of(line := self._allocate_once(scaled, first)) != scaled:
            return False
        scale_into(scaling, moved, line[home])
        return True

    def _copy_repeats(self, line: Array) -> None:
        """Fill the cells that hold a row for the second time, as overlapping windows do, from that row's home."""
        sources = self._homes[self._distinct.wanted.places[0].ravel()]
        again = np.flatnonzero((sources != np.arange(len(line))) & (self._cells.rows.ravel() > 0))
        breaks = np.union1d(_find_breaks(again), _find_breaks(sources[again])).tolist()
        for begin, end in pairwise([*breaks, len(again)]):
            line[again[begin] : again[end - 1] + 1] = line[sources[again[begin]] : sources[again[end - 1]] + 1]


def _final_scaling(field: Field) -> scale_pixels | None:
    """A field's last transform, if that scales pixels and the others only move them."""
    *moves, last = transforms_of(field) or [None]
    return last if isinstance(last, scale_pixels) and all(move in MOVES for move in moves) else None


def _find_breaks(values: Ints) -> Ints:
    """Where each run of consecutive numbers starts."""
    return np.flatnonzero(np.diff(values, prepend=-2) != 1)
