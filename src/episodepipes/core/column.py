"""One key of an episode, over time."""

import itertools
import operator
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.base.errors import PipeError
from episodepipes.base.per_process import PerProcess
from episodepipes.core.arrays import Array, Ints, Layout, as_array, as_step, copy_steps
from episodepipes.core.blocks.cuts import Blocks
from episodepipes.storage.downloads import Download

T = TypeVar("T")

SMALL_STEP = 4096  # bytes
_PAGE = 2**16  # bytes that cost about as little to read as one small step does
_UNWRITTEN = b"\x9e\x37\x79\xb9\x7f\x4a\x7c\x15"  # arbitrary, so no data is likely to start with it

Needs = tuple[list[Download], bool]
"""What to download for some steps, and whether no other steps need any more."""


class Column(ABC):
    """One key over time: a length, a step shape and dtype, and `read`. For data in files, see `EncodedColumn`.

    Indexing reads, and gives a NumPy array of the caller's own. A column holds locations, never handles,
    and `read` may be called from several threads at once. The library's own attributes are named `_like_this_`, so a
    subclass may use any ordinary private name.

    >>> class Squares(Column):
    ...     def read(self, steps, out):
    ...         out[:] = steps**2
    >>> Squares(10, (), "int64")[2:5]
    array([ 4,  9, 16])
    """

    _key_: Hashable
    """Names the content in a cache."""

    _stable_ = False
    """Whether its steps never change and may be read unasked, so that they can be kept."""

    _timed_ = False
    """Whether it is made from rows on a clock of their own. Only then need `_fresh_` and `_between_` be asked."""

    def __init__(self, length: int, step_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.__length, self._key_ = length, unique_token()
        self.__layout = Layout(tuple(step_shape), np.dtype(dtype))

    @abstractmethod
    def read(self, steps: Ints, out: Array) -> None:
        """Fill the C-contiguous `out` with `steps`, which are in range, ascending, distinct and at least one."""

    def _layout_(self, near: int = 0) -> Layout:
        """The layout of a step. A column that must read something to know it reads the step `near`."""
        return self.__layout

    def _blocks_(self) -> Blocks | None:
        """The blocks through which the column is read, if it is decoded or cached."""
        return None

    def _block_of_(self, step: int) -> range:
        """The steps that are best read along with this one."""
        size = page_length(self._layout_())
        return range(first := step - step % size, min(first + size, len(self)))

    def _needs_(self, start: int, stop: int) -> Needs:
        """What to download before these steps, which are at least one, are read. It is only a hint."""
        return [], True

    def _fresh_(self, steps: Ints) -> Array:
        """Mark those of these steps that are not stale. What `read` gives for the others means nothing."""
        return np.ones(len(steps), bool)

    def _between_(self, steps: Ints, later: Ints) -> "Column | None":
        """A column of the values at so many nanoseconds after each of these steps, if it has any between steps."""
        return None

    def _blank_stale_(self, steps: Ints, values: Array) -> Array:
        if self._timed_ and len(steps):
            values[~self._fresh_(steps)] = np.nan if values.dtype.kind == "f" else blank(values.dtype)
        return values

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        """These steps one by one, in whichever way costs least."""
        return map(self.__getitem__, range(start, stop))

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self._layout_().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout_().dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.step_shape)

    def __len__(self) -> int:
        return self.__length

    def __getitem__(self, index: Any) -> Any:
        time, *rest = index if isinstance(index, tuple) else (index,)
        if time is Ellipsis:
            return self[:][index]
        if isinstance(time, slice):
            steps = np.arange(*time.indices(len(self)))
            return self._blank_stale_(steps, read_steps(self, steps))[:, *rest]
        if np.ndim(time) == 0:
            steps = np.array([range(len(self))[operator.index(time)]])
            step = self._blank_stale_(steps, read_steps(self, steps))[0]
            return step[*rest] if rest else step
        steps = steps_of(np.asarray(time), len(self))
        shape, dtype = self._layout_()
        values = np.empty((steps.size, *shape), dtype)
        if steps.size:
            read_once_each(partial(fill_steps, self), steps.ravel(), values)
        self._blank_stale_(steps.ravel(), values)
        return values if steps.ndim == 1 and not rest else values[np.arange(steps.size).reshape(steps.shape), *rest]

    def __iter__(self) -> Iterator[Any]:
        return self._walk_(0, len(self))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} steps>"


class AnyOrder(Column):
    """One of the library's columns whose `read` also takes steps in any order, and with repeats."""


def blank(dtype: np.dtype[np.generic]) -> object:
    """What padding holds."""
    return "" if dtype.kind in "OSUT" else np.zeros((), dtype)


def read_steps(column: Column, steps: Ints) -> Array:
    """A new array of these steps, which are in range and may be in any order."""
    shape, dtype = column._layout_()
    out = np.empty((len(steps), *shape), dtype)
    if len(steps):
        fill_steps(column, steps, out)
    return out


def fill_steps(column: Column, steps: Ints, out: Array) -> None:
    """Fill `out` with one or more steps, in any order."""
    if type(column) is ArrayColumn or isinstance(column, AnyOrder):  # the first test is the quicker
        column.read(steps, out)
    else:
        read_once_each(partial(fill_ascending, column), steps, out)


def fill_ascending(column: Column, steps: Ints, out: Array) -> None:
    """Fill `out` with one or more ascending steps. It is how the library calls `read`."""
    read_checked(partial(column.read, steps, out), out, f"{type(column).__name__}.read")


def read_once_each(read: Callable[[Ints, Array], T], steps: Ints, out: Array) -> T:
    """Fill `out` with steps in any order, by a function that takes only ascending ones. Gives what that gives."""
    if len(steps) == 1 or (steps[1:] > steps[:-1]).all():
        return read(steps, out)
    distinct, places = np.unique(steps, return_inverse=True)
    values = np.empty((len(distinct), *out.shape[1:]), out.dtype)
    result = read(distinct, values)
    values.take(places, 0, out, "clip")
    return result


_process_token = PerProcess(lambda: uuid.uuid4().hex)
_token_numbers = itertools.count()


def unique_token() -> Hashable:
    """A name that nothing else has, in any process or run."""
    return _process_token.get(), next(_token_numbers)


def steps_of(index: Array, length: int) -> Ints:
    """The steps that a mask or an array of whole numbers chooses, none of them negative."""
    if index.dtype == bool and index.shape == (length,):
        return np.flatnonzero(index)
    if index.size and index.dtype.kind not in "iu":
        raise IndexError(
            f"Steps are chosen by whole numbers or by a mask of all {length}, not by {index.dtype} {list(index.shape)}."
        )
    if len(outside := index[(index >= length) | (index < -length)]):
        raise IndexError(f"Step {outside[0]} is out of bounds for a column of {length} steps.")
    return index.astype(np.int64) % max(length, 1)


def block_length(column: Column) -> int:
    """Count the steps that are read along with a column's first, which tells what a look at it costs."""
    return len(column._block_of_(0))


def page_length(layout: Layout) -> int:
    """How many steps cost about as little to read as one."""
    return _PAGE // max(layout.nbytes, 1) if layout.nbytes <= SMALL_STEP else 1


def read_checked(read: Callable[[], object], out: Array, name: str) -> None:
    """Call a column's method, which may write the steps into `out` or return them, and must not do neither."""
    start = None
    if out.nbytes >= len(_UNWRITTEN) and not out.dtype.hasobject:
        start = out.reshape(-1).view(np.uint8).data[: len(_UNWRITTEN)]
        start[:] = _UNWRITTEN
    returned = read()
    if start is not None and start != _UNWRITTEN:
        return
    if returned is not None and not isinstance(returned, int):  # which may be a count of bytes
        rows = as_array(returned)
        if not np.may_share_memory(rows, out):
            return _copy_returned(rows, out, name)
    if start is not None:
        raise PipeError(f"{name} left `out` unwritten. Assign to its elements, as in `out[...] = rows`.")


def _copy_returned(rows: Array, out: Array, name: str) -> None:
    if rows.shape != out.shape or not np.can_cast(rows.dtype, out.dtype, "same_kind"):
        raise PipeError(
            f"{name} returned {rows.dtype} {list(rows.shape)}, where {out.dtype} {list(out.shape)} was asked for. "
            "Write the steps into `out`, and return nothing."
        )
    out[...] = rows


class ArrayColumn(AnyOrder):
    """Steps that are already in memory."""

    def __init__(self, array: Array) -> None:
        super().__init__(len(array), array.shape[1:], array.dtype)
        self.array = array

    def read(self, steps: Ints, out: Array) -> None:
        copy_steps(self.array, steps, out)


class ConstantColumn(ArrayColumn):
    """An array that nobody else holds."""

    _stable_ = True


def held(value: Any) -> Column:
    """A value in memory, as a column of one step, for an episode's meta."""
    return ConstantColumn(np.array(as_step(value)[None]))
