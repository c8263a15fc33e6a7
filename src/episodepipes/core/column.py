"""One key of an episode, over time."""

import copy
import operator
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.base.errors import PipeError
from episodepipes.core.arrays import Array, Ints, Layout, as_array, as_step
from episodepipes.storage.downloads import Download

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

    _stable_ = False
    """Whether its steps never change and may be read unasked, so that they can be kept."""

    _built_in_: ClassVar[bool]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._built_in_ = cls.__module__.startswith("episodepipes.")

    def __init__(self, length: int, step_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._length_ = length
        self._known_layout_ = Layout(tuple(step_shape), np.dtype(dtype))

    @abstractmethod
    def read(self, steps: Ints, out: Array) -> None:
        """Fill the C-contiguous `out` with `steps`, which are in range, ascending, distinct and at least one."""

    def _fill_(self, steps: Ints, out: Array) -> None:
        """How the library calls `read`. A user's may return its rows, and must not leave `out` unwritten."""
        if self._built_in_:
            self.read(steps, out)
        else:
            read_checked(partial(self.read, steps, out), out, f"{type(self).__name__}.read")

    @cached_property
    def _key_(self) -> Hashable:
        """Names the content in a cache."""
        return uuid.uuid4().hex

    def _layout_(self) -> Layout:
        """Overridden by columns that must read something to know it."""
        return self._known_layout_

    def _needs_(self, start: int, stop: int) -> Needs:
        """What to download before these steps, which are at least one, are read. It is only a hint."""
        return [], True

    def _in_one_block_(self, start: int, stop: int) -> bool:
        """Whether downloading for any of these steps is known to serve all of them."""
        return False

    def _layout_near_(self, step: int) -> Layout:
        """`_layout_`, for which a column of many episodes reads no other than this step's."""
        return self._layout_()

    def _base_(self) -> tuple["Column", int]:
        """The column that holds its steps, which may span many episodes, and its first row there."""
        return self, 0

    def _block_of_(self, step: int) -> range:
        """The steps that are best read along with this one."""
        size = page_length(self._layout_())
        return range(first := step - step % size, min(first + size, self._length_))

    @property
    def step_shape(self) -> tuple[int, ...]:
        return self._layout_().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout_().dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._length_, *self.step_shape)

    def __len__(self) -> int:
        return self._length_

    def __getitem__(self, index: Any) -> Any:
        time, *rest = index if isinstance(index, tuple) else (index,)
        if time is Ellipsis:
            return self[:][index]
        if isinstance(time, slice):
            return self._take_(np.arange(*time.indices(self._length_)))[:, *rest]
        if np.ndim(time) == 0:
            step = self._take_(np.array([range(self._length_)[operator.index(time)]]))[0]
            return step[*rest] if rest else step
        steps = _steps_of(np.asarray(time), self._length_)
        values = self._take_(steps.ravel())
        return values if steps.ndim == 1 and not rest else values[np.arange(steps.size).reshape(steps.shape), *rest]

    def _take_(self, steps: Ints) -> Array:
        distinct, back = (steps, None) if (steps[1:] > steps[:-1]).all() else np.unique(steps, return_inverse=True)
        shape, dtype = self._layout_()
        out = np.empty((len(distinct), *shape), dtype)
        if len(distinct):
            self._fill_(distinct, out)
        return out if back is None else out[back]

    def __iter__(self) -> Iterator[Any]:
        return self._walk_(0, self._length_)

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        """These steps one by one, in whichever way costs least."""
        return map(self.__getitem__, range(start, stop))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._length_} steps>"


def _steps_of(index: Array, length: int) -> Ints:
    if index.dtype == bool and index.shape == (length,):
        return np.flatnonzero(index)
    if index.size and index.dtype.kind not in "iu":
        raise IndexError(f"A column takes whole numbers or a mask of its {length} steps, not {index.dtype}.")
    if len(outside := index[(index >= length) | (index < -length)]):
        raise IndexError(f"Step {outside[0]} is out of bounds for a column of {length} steps.")
    return index.astype(np.int64) % max(length, 1)


def page_length(layout: Layout) -> int:
    return _PAGE // max(layout.nbytes, 1) if layout.nbytes <= SMALL_STEP else 1


def read_checked(read: Callable[[], object], out: Array, name: str) -> None:
    """Call a user's function, which may write the steps into `out` or return them, and must not do neither."""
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
            return _use(rows, out, name)
    if start is not None:
        raise PipeError(f"{name} left `out` unwritten. Assign to its elements, as in `out[...] = rows`.")


def _use(rows: Array, out: Array, name: str) -> None:
    if rows.shape != out.shape or not np.can_cast(rows.dtype, out.dtype, "same_kind"):
        raise PipeError(
            f"{name} returned {rows.dtype} {list(rows.shape)}, where {out.dtype} {list(out.shape)} was asked for. "
            "Write the steps into `out`, and return nothing."
        )
    out[...] = rows


class ArrayColumn(Column):
    """Steps that are already in memory."""

    def __init__(self, array: Array) -> None:
        super().__init__(len(array), array.shape[1:], array.dtype)
        self._array = array

    def read(self, steps: Ints, out: Array) -> None:
        copy_steps(self._array, steps, out)


class ConstantColumn(ArrayColumn):
    """An array that nobody else holds."""

    _stable_ = True


def held(value: Any) -> Column:
    """A value in memory, as a column of one step, for an episode's meta."""
    return ConstantColumn(np.array(as_step(value)[None]))


def copy_steps(whole: Array, steps: Ints, out: Array) -> None:
    """`read` for steps that are in memory."""
    if whole.dtype.hasobject:
        out[...] = copy.deepcopy(whole[steps])  # the reader may change what it gets
    elif whole.flags.c_contiguous:
        whole.take(steps, 0, out, "clip")  # the default mode would go through a buffer
    else:
        out[...] = whole[steps]  # take would first copy the whole array
