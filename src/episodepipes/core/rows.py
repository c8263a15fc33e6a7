"""Some rows of another column."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.names import digest
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import AnyOrder, ArrayColumn, Column, Needs, fill_steps, read_once_each, read_steps

INDEX = Layout((), np.dtype(np.int64))
"""The layout of a column that serves as an index."""


class Rows(AnyOrder):
    """The rows of `base` that `index` lists: a range, an array, or a column, which is read only for the wanted steps.

    Reading goes straight to the stored column below, so its cache, claims and downloads serve every view of it.
    An index with a second axis gives each step several rows, joined along the step's first axis.
    `trimmed` says that the rows are what is left of one episode, rather than its part of a column that spans many.

    >>> letters = ArrayColumn(np.array(list("abcd")))
    >>> Rows(letters, range(1, 4, 2))[:].tolist(), Rows(letters, np.array([3, 3, 0]))[1:].tolist()
    (['b', 'd'], ['d', 'a'])
    """

    def __init__(self, base: Column, index: range | Ints | Column, *, trimmed: bool = False) -> None:
        self._base, self.index, self.trimmed = base, index, trimmed
        self._stable_ = base._stable_ and (not isinstance(index, Column) or index._stable_)
        self._timed_ = base._timed_
        self._key: Hashable = None
        self._width = 0 if type(index) is range else None

    @property
    def base(self) -> Column:
        return self._base

    @property
    def width(self) -> int:
        """How many rows the index lists for each step; 0 if it has no axis for that."""
        if self._width is None:
            shape = np.shape(self.index)
            self._width = shape[1] if len(shape) > 1 else 0
        return self._width

    def rows_at(self, steps: Ints) -> Ints:
        """The rows of the base for an array of steps of any shape."""
        if type(index := self.index) is range:
            return steps + index.start if index.step == 1 else steps * index.step + index.start
        if isinstance(index, np.ndarray):
            return index.take(steps, 0)
        assert isinstance(index, Column)
        rows = read_steps(index, steps.ravel())
        return rows.reshape(steps.shape + rows.shape[1:])

    def read(self, steps: Ints, out: Array) -> None:
        base, rows = self.base, self.rows_at(steps)
        if rows.ndim > 1:
            rows = rows.ravel()
            out = out.reshape(len(rows), *base._layout_(int(rows[0])).shape)
        base, rows = locate(base, rows)
        if isinstance(base, ArrayColumn):
            base.read(rows, out)
        else:
            read_once_each(partial(fill_steps, base), rows, out)

    def _fresh_(self, steps: Ints) -> Array:
        if not self._timed_:
            return super()._fresh_(steps)
        fresh = self.base._fresh_(self.rows_at(steps).ravel())
        return np.asarray(fresh.reshape(len(steps), self.width or 1).all(1))

    def _between_(self, steps: Ints, later: Ints) -> Column | None:
        return self.base._between_(self.rows_at(steps), later) if self._timed_ and not self.width else None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer) and type(self.index) is range:
            return self.base[self.index[index]]  # some formats give each step in its own shape
        return super().__getitem__(index)

    @property
    def _key_(self) -> Hashable:  # type: ignore[override]
        if self._key is None:
            self._key = self.base._key_, _name_index(self.index)
        return self._key

    def _layout_(self, near: int = 0) -> Layout:
        if type(index := self.index) is range:
            return self.base._layout_(index.start + near * index.step)
        row = 0  # for an index that is a column, which may be costly to read
        if isinstance(index, np.ndarray) and near < len(index):
            row = index.item(near * (self.width or 1))
        shape, dtype = layout = self.base._layout_(row)
        if not (width := self.width):
            return layout
        return Layout((width * (shape[0] if shape else 1), *shape[1:]), dtype)

    def _block_of_(self, step: int) -> range:
        if type(index := self.index) is not range or index.step < 0:
            return super()._block_of_(step)
        block = self.base._block_of_(index[step])
        first, stop = (-((index.start - row) // index.step) for row in (block.start, block.stop))
        return range(max(first, 0), min(stop, len(index)))

    def _needs_(self, start: int, stop: int) -> Needs:
        if type(index := self.index) is range and index.step > 0:
            downloads, complete = self.base._needs_(index[start], index[stop - 1] + 1)
            return downloads, complete or _lies_in_one_block(self.base, index)
        downloads, complete = self.base._needs_(0, 1)
        if complete:  # so the index, which may itself be costly to read, does not matter
            return downloads, True
        rows = self.rows_at(np.arange(start, stop))
        return self.base._needs_(int(rows.min()), int(rows.max()) + 1)

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        if type(index := self.index) is range and index.step == 1:
            return self.base._walk_(index.start + start, index.start + stop)
        return super()._walk_(start, stop)


class Slice(Rows):
    """`length` rows of another column, from `start`."""

    def __init__(self, column: Column, start: int, length: int, *, trimmed: bool = False) -> None:
        super().__init__(column, range(start, start + length), trimmed=trimmed)


class _PartlyStale(Rows):
    def __init__(self, column: Column, stale: Array) -> None:
        super().__init__(column, range(len(column)))
        self._stale, self._timed_ = stale, True

    def _fresh_(self, steps: Ints) -> Array:
        fresh: Array = self.base._fresh_(steps) & ~self._stale[steps]
        return fresh


def mark_stale(column: Column, stale: Array) -> Column:
    """The column with the flagged rows stale, such as frames that were built on a lost one."""
    return _PartlyStale(column, stale) if stale.any() else column


def locate(column: Column, steps: Ints) -> tuple[Column, Ints]:
    """Compose the indices of views: give the column below them all, and its rows for these steps.

    It stops at a view that stacks several rows into each step.
    """
    while isinstance(column, Rows) and not column.width:
        steps, column = column.rows_at(steps), column.base
    return column, steps


def base_of(column: Column) -> tuple[Column, int]:
    """The column that holds this one's steps side by side, which may span many episodes, and their first row there."""
    first = 0
    while isinstance(column, Rows) and type(index := column.index) is range and index.step == 1:
        column, first = column.base, first + index.start
    return column, first


def _name_index(index: range | Ints | Column) -> Hashable:
    if isinstance(index, range):
        return index.start, index.stop, index.step
    return index._key_ if isinstance(index, Column) else (index.shape, digest(index))


def _lies_in_one_block(column: Column, rows: range) -> bool:
    """Whether downloading for any of these ascending rows is known to serve all of them."""
    blocks = column._blocks_()
    return blocks is not None and blocks.unit != "prefix" and rows[-1] < blocks.at(rows[0]).stop
