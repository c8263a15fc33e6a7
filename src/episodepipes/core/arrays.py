"""The array types that everything else speaks in."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from episodepipes.libraries import is_imported, torch

Array = NDArray[Any]
Ints = NDArray[np.int64]

SAME_TIME = 1e-6  # steps, within which two times count as one


class Layout(NamedTuple):
    """The shape and dtype of one step."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def layout_of(steps: Array) -> Layout:
    """The layout of the steps of an array whose first axis is time."""
    return Layout(steps.shape[1:], steps.dtype)


def nearest_steps(places: Array) -> Ints:
    """The step that is nearest to each place between steps. Of two that are equally near, it is the earlier."""
    return np.ceil(places - 0.5 - SAME_TIME).astype(np.int64)


def grouped(numbers: Ints) -> list[tuple[int, Ints]]:
    """Each distinct number, with the places at which it stands."""
    order = numbers.argsort(kind="stable")
    ordered = numbers[order]
    bounds = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(order)]
    return [(int(ordered[start]), order[start:stop]) for start, stop in pairwise(bounds) if start < stop]


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Join `arange(start, start + count)` for each start and count."""
    joined: Ints = np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)
    return joined


def read_only(array: Array) -> Array:
    """A view that cannot be written, for data that several readers share."""
    view = array.view()
    view.flags.writeable = False
    return view


def as_array(value: Any) -> Array:
    """What a user's function gave, which may be a tensor on any device. NumPy has no bfloat16."""
    if is_imported("torch") and isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_plain(tree: Any) -> Any:
    """Plain data with its scalars restored, which `jax.tree.map` and savers of checkpoints turn into arrays."""
    if isinstance(tree, Mapping):
        return {key: as_plain(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(as_plain, tree))
    return tree.item() if getattr(tree, "ndim", None) == 0 else tree


def as_step(value: Any) -> Array:
    """Any value as the array of one step: numbers keep their type, and all else is held as an object."""
    if not isinstance(value, str | bytes) and (
        hasattr(value, "__array__") or isinstance(value, bool | int | float | complex)
    ):
        return np.asarray(value)
    if isinstance(value, list | tuple) and _only_numbers(value):
        with suppress(ValueError):  # rows of unequal length
            return np.asarray(value)
    held = np.empty((), object)
    held[()] = value
    return held


def as_steps(values: Sequence[Any] | Array) -> Array:
    """One value a step, as one array: of numbers if they are all numbers of one shape, and otherwise of objects."""
    if isinstance(values, np.ndarray):
        return values.astype(object if values.dtype.kind in "SU" else values.dtype.newbyteorder("="), order="C")
    if not len(values) or not isinstance(values[0], str | bytes | dict):
        with suppress(ValueError, TypeError):  # steps of unequal shape
            if (stacked := np.array(values)).dtype.kind in "biufc":
                return stacked
    return np.fromiter(values, object, len(values))


def _only_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_only_numbers, value))
    return isinstance(value, bool | int | float | np.number)


def copy_steps(whole: Array, steps: Ints, out: Array) -> None:
    """Copy some steps of an array in memory into `out`."""
    if whole.dtype.hasobject:
        out[...] = copy.deepcopy(whole[steps])  # the reader may change what it gets
    elif whole.flags.c_contiguous:
        whole.take(steps, 0, out, "clip")  # the default mode would go through a buffer
    else:
        out[...] = whole[steps]  # take would first copy the whole array
