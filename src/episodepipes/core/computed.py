"""A column that a function makes from others."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.blocks.batch import current_cache
from episodepipes.core.blocks.cuts import Blocks, slab_length
from episodepipes.core.blocks.fetch import fetch
from episodepipes.core.column import AnyOrder, Column, ConstantColumn, Needs, read_once_each, read_steps, unique_token
from episodepipes.core.encoded import EncodedColumn, plain
from episodepipes.core.rows import locate
from episodepipes.storage.downloads import Download


class Computed(AnyOrder):
    """The steps `function(*inputs)`. An input is a column, or a range, which gives the numbers of the steps.

    The function treats each step alone, and gets only those that are read. With `whole` it gets all of each input,
    and its result is cached.

    - `token` names the function in caches, as an `EncodedColumn`'s identity does. Without one, nothing is shared.
    - `layout`, or a function that gives it, saves computing a step to learn it. Results are cast and broadcast to it.
    - `length` is by default that of the shortest input. `uses` lists the columns that the function reads by itself.
    - `label` names the column in errors. Computing a `costly` whole again and again is warned of.
    - `resizes` says that the function scales the pictures of its one input. Video is then cached as it comes out.
    - `fresh` is false on the stale steps. By default those are where an input is stale, or a `whole` result is NaN.

    >>> Computed([range(4)], np.square)[1:], Computed([range(4)], np.cumsum, whole=True)[1:]
    (array([1, 4, 9]), array([1, 3, 6]))
    """

    def __init__(
        self,
        inputs: Sequence[Column | range],
        function: Callable[..., Any],
        *,
        token: object = None,
        layout: Layout | Callable[[], Layout] | None = None,
        length: int | None = None,
        whole: bool = False,
        uses: Sequence[Column] = (),
        label: str = "A computed column",
        costly: bool = False,
        resizes: bool = False,
        fresh: Column | None = None,
    ) -> None:
        self.inputs, self.whole, self.resizes = inputs, whole, resizes
        self._function, self._token = function, unique_token() if token is None else token
        self._length = min(map(len, inputs)) if length is None else length
        self._declared, self._known = layout, layout if isinstance(layout, Layout) else None
        self._columns, self._uses = [column for column in inputs if not isinstance(column, range)], uses
        self._label, self._costly, self._cheap_below = label, costly, 0 if costly else math.inf
        self._stable_ = whole or all(column._stable_ for column in (*self._columns, *uses))
        self._fresh, self._timed_ = fresh, fresh is not None or any(column._timed_ for column in self._columns)
        self._key: Hashable = None

    def read(self, steps: Ints, out: Array) -> None:
        if not (self.whole or self.resizes):
            compute = partial(self._compute_steps, steps)
            self._store(current_cache().get_steps((self, steps.tobytes()), compute) if self._costly else compute(), out)
            return
        column, rows = self.over_stored(steps)
        if (blocks := column._blocks_()) is not None:
            with Session.current():
                read_once_each(partial(fetch, blocks, cache=current_cache()), rows, out)
            return
        length = slab_length(self._columns[0]._layout_(int(steps[0])))
        for first in range(0, len(steps), length):
            self._store(self._compute_steps(steps[first : first + length]), out[first : first + length])

    def over_stored(self, steps: Ints) -> tuple["Computed", Ints]:
        """Move a resize below the views that it is made from: give the resize of their base, and its rows."""
        if not self.resizes:
            return self, steps
        base, rows = locate(self._columns[0], steps)
        if isinstance(base, Computed):
            base, rows = base.over_stored(rows)
        if base is self._columns[0] or not is_video(base):
            return self, steps
        return Computed([base], self._function, token=self._token, layout=self._layout_(), resizes=True), rows

    def _compute_steps(self, steps: Ints) -> Array:
        arrays = [_numbers_at(one, steps) if isinstance(one, range) else read_steps(one, steps) for one in self.inputs]
        return np.asarray(self._function(*arrays))

    def _compute_whole(self) -> Array:
        arrays = [
            one[:] if isinstance(one, Column) else np.arange(one.start, one.stop, one.step) for one in self.inputs
        ]
        result = np.asarray(self._function(*arrays))
        # A view would keep all of its base alive, uncounted by the cache.
        return result if result.flags.owndata and result.flags.c_contiguous else result.copy()

    def _decode_whole(self, block: int, rows: Ints, out: Array) -> Array:
        if (result := self._compute_whole()).shape == out.shape and result.dtype == out.dtype:
            return result
        self._store(result, out)
        return out

    def _store(self, result: Array, out: Array) -> None:
        if self._declared is None and layout_of(result) != layout_of(out):
            raise DataError(
                f"{self._label} gave steps of {layout_of(result)} for some inputs, and of {layout_of(out)} for others."
            )
        out[...] = result

    def _fresh_(self, steps: Ints) -> Array:
        if self._fresh is not None:
            return read_steps(self._fresh, steps).astype(bool)
        fresh, spreads_nan = np.ones(len(steps), bool), self.whole and self._timed_ and self.dtype.kind == "f"
        for column in (column for column in self._columns if column._timed_):
            if not self.whole or len(column) - len(self) in (0, 1):
                fresh &= column._fresh_(steps)
            elif not (spreads_nan and column.dtype.kind == "f"):  # nothing shows which steps it went into
                fresh &= column._fresh_(np.arange(len(column))).all()
        if spreads_nan:
            fresh &= ~np.isnan(read_steps(self, steps)).any(tuple(range(1, len(self.shape))))
        return fresh

    def _between_(self, steps: Ints, later: Ints) -> Column | None:
        if self.whole or not self._timed_:
            return None
        inputs = []
        for one in self.inputs:
            between = ConstantColumn(_numbers_at(one, steps)) if isinstance(one, range) else one._between_(steps, later)
            if between is None:
                return None
            inputs.append(between)
        return Computed(inputs, self._function, token=self._token, layout=self._layout_, resizes=self.resizes)

    def __len__(self) -> int:
        return self._length

    @property
    def _key_(self) -> Hashable:  # type: ignore[override]
        if self._key is None:
            inputs = [one if isinstance(one, Column) else (one.start, one.stop, one.step) for one in self.inputs]
            self._key = plain((self._token, self._length, inputs, self._uses))
        return self._key

    def _layout_(self, near: int = 0) -> Layout:
        if self._known is not None:
            return self._known
        if callable(self._declared):
            self._known = self._declared()
        elif self.whole:
            whole = current_cache().get_whole((self._key_, 0), self._length, self._compute_whole, self._cheap_below)
            self._known = layout_of(whole)
        else:
            self._known = layout_of(self._compute_steps(np.arange(near, min(near + 1, self._length))))
        return self._known

    def _blocks_(self) -> Blocks | None:
        if self.whole:
            return Blocks(
                self._key_, self._length, max(self._length, 1), "block", self._decode_whole, self._cheap_below
            )
        if not (self.resizes and is_video(self._columns[0])) or (blocks := self._columns[0]._blocks_()) is None:
            return None
        before, after = self._columns[0]._layout_(), self._layout_()
        return (
            blocks.resized(self._function, plain(self._token), before, after) if after.nbytes < before.nbytes else None
        )

    def _block_of_(self, step: int) -> range:
        if self.whole:
            return range(self._length)
        if not self._columns:
            return super()._block_of_(step)
        block = self._columns[0]._block_of_(step)
        return range(block.start, min(block.stop, self._length))

    def _needs_(self, start: int, stop: int) -> Needs:
        downloads: list[Download] = []
        complete = True
        by_step, entirely = ([], [*self._columns, *self._uses]) if self.whole else (self._columns, self._uses)
        for column in by_step:
            more, settled = column._needs_(start, stop)
            downloads += more
            complete &= settled
        for column in filter(len, entirely):
            more, settled = column._needs_(0, len(column))
            downloads += more
            complete &= settled or not any(map(callable, more))
        return downloads, complete

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        return iter(self[start:stop]) if self.whole else super()._walk_(start, stop)


def is_video(column: Column) -> bool:
    """Whether the column itself is decoded in groups of frames."""
    if isinstance(column, EncodedColumn):
        return column.unit == "prefix"
    return isinstance(column, Computed) and column.resizes and column._blocks_() is not None


def float32_layout(column: Column) -> Layout:
    """The layout of a column's steps as float32."""
    return Layout(column.step_shape, np.dtype(np.float32))


def _numbers_at(numbers: range, steps: Ints) -> Ints:
    return steps if (numbers.start, numbers.step) == (0, 1) else numbers.start + steps * numbers.step
