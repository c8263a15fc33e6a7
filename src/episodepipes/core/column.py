"""One key of an episode, over time."""

import copy
import operator
import uuid
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.checked_read import read_checked

if TYPE_CHECKING:
    from episodepipes.storage.file import File

Span = tuple["File", int, int]
"""Some bytes of a distant file: their start and stop."""
Needs = tuple[list[Span], bool]
"""The spans that some steps need, and whether no other steps need any more."""


class Column(ABC):
    """One key over time: a length, a step shape and dtype, and `read`. This is the whole contract for a new format.

    Indexing reads, and gives a NumPy array of the caller's own. A column holds locations, never handles,
    and `read` may be called from several threads at once. The library's own attributes are named `_like_this_`, so a
    subclass may use any ordinary private name.

    >>> class Squares(Column):
    ...     def read(self, steps, out):
    ...         out[:] = steps**2
    >>> Squares(10, (), "int64")[2:5]
    array([ 4,  9, 16])
    """

    _skew_ = 0
    """How many bytes off alignment `read` would like a large `out` of bytes to be."""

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
            read_checked(self.read, steps, out, f"{type(self).__name__}.read")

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

    def _reads_with_(self, columns: Sequence["Column"]) -> bool:
        """Whether `_read_together_` can read these columns, for less than reading each would cost."""
        return False

    def _read_together_(self, columns: Sequence[Any], steps: Sequence[list[int]], out: Array) -> None:
        """`read` for each column and its steps, one after another in `out`."""
        raise NotImplementedError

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
            step = self._step_(range(self._length_)[operator.index(time)])
            return step[*rest] if rest else step
        steps = np.arange(self._length_)[time]
        return self._take_(steps.ravel())[np.arange(steps.size).reshape(steps.shape), *rest]

    def _step_(self, step: int) -> Any:
        return self._take_(np.array([step]))[0]

    def _take_(self, steps: Ints) -> Array:
        distinct, back = np.unique(steps, return_inverse=True)
        shape, dtype = self._layout_()
        out = np.empty((len(distinct), *shape), dtype)
        if len(distinct):
            self._fill_(distinct, out)
        return out if np.array_equal(distinct, steps) else out[back]

    def __iter__(self) -> Iterator[Any]:
        return self._walk_(0, self._length_)

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        """These steps one by one, in whichever way costs least."""
        return map(self._step_, range(start, stop))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes and "_length_" not in attributes:  # pickled by release 0.1
            renamed = {"_length", "_known_layout", *(("_key", "_skew") if self._built_in_ else ())}
            attributes |= {f"{name}_": attributes[name] for name in renamed & attributes.keys()}
        vars(self).update(attributes or {})
        for name, value in slots.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._length_} steps>"


def needs_of_whole(*columns: Column) -> Needs:
    """`_needs_`, for a column that is made from all of these."""
    return [span for column in columns if len(column) for span in column._needs_(0, len(column))[0]], True


class ArrayColumn(Column):
    """Steps that are already in memory."""

    def __init__(self, array: Array) -> None:
        super().__init__(len(array), array.shape[1:], array.dtype)
        self._array = array

    def read(self, steps: Ints, out: Array) -> None:
        copy_steps(self._array, steps, out)


def copy_steps(whole: Array, steps: Ints, out: Array) -> None:
    """`read` for steps that are in memory."""
    if whole.dtype.hasobject:
        out[...] = copy.deepcopy(whole[steps])  # the reader may change what it gets
    elif whole.flags.c_contiguous:
        whole.take(steps, 0, out, "clip")  # the default mode would go through a buffer
    else:
        out[...] = whole[steps]  # take would first copy the whole array
