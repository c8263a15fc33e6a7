"""Columns at another rate, for `subsample` and `resample`."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout, nearest_steps
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.inference import RAISED_FLAGS, keys_with_role
from episodepipes.core.rows import INDEX, Rows
from episodepipes.core.schema import Role

Names = Sequence[str] | None


def choose_merges(episode: Episode, sums: Names, flags: Names, products: Names) -> dict[str, np.ufunc]:
    """How the steps that one stands for are combined, for the keys that are named or else by their roles."""

    def find(*roles: Role) -> list[str]:
        """A nested key with a final row is part of the observation, and keeps that row."""
        keys = keys_with_role(episode.schema, episode.keys(), *roles)
        return [key for key in keys if not {"/", "."} & set(key) or len(episode[key]) == len(episode)]

    ways: list[tuple[Names, list[str], np.ufunc]] = [
        (sums, find("reward"), np.add),
        (flags, find(*RAISED_FLAGS), np.maximum),
        (products, find("discount", "continues"), np.multiply),
    ]
    by_role = {key: merge for named, keys, merge in ways if named is None for key in keys}
    return by_role | {key: merge for named, _, merge in ways for key in named or ()}


def find_next_rows(k: int, steps: int, length: int, new: Ints) -> Ints:
    """The old steps that lead to the step after each new one."""
    return np.where(new < length - 1, np.minimum((new + 1) * k, steps - 1) - 1, steps - 1)


def stride_column(column: Column, k: int, length: int, last: int) -> Column:
    """`length` of a column's rows: every `k`-th, and none past `last`."""
    if (length - 1) * k <= last:
        return Rows(column, range(0, length * k, k))
    return Rows(column, _strided_rows(k, length, last))


@lru_cache(maxsize=256)  # an episode's keys share one array
def _strided_rows(k: int, length: int, last: int) -> Ints:
    return np.minimum(np.arange(length) * k, last)


def merge_column(column: Column, steps: int, length: int, merge: np.ufunc, stride: float, shift: float) -> Column:
    """Old step i goes into new step `(i + shift) // stride`. A new step that gets none is 0, or 1 in a product."""
    function = partial(_merge_steps, steps, length, merge, stride, shift)
    return Computed([column], function, token=(merge.__name__, steps, stride, shift), length=length, whole=True)


def _merge_steps(steps: int, length: int, merge: np.ufunc, stride: float, shift: float, values: Array) -> Array:
    owners = ((np.arange(steps) + shift) // stride).astype(np.int64)
    filled, starts = np.unique(owners, return_index=True)
    kept = values.dtype if merge is np.multiply else None  # NumPy would make numbers of flags
    found = merge.reduceat(values[:steps], starts, dtype=kept) if steps else values[:0]
    merged = np.full((length, *found.shape[1:]), merge is np.multiply, found.dtype)
    merged[filled] = found
    return merged


def check_straight(episode: Episode, key: str) -> None:
    meaning = episode.meaning(key)
    if meaning.rotations or meaning.kind == "index":
        what, cure = ("a rotation", "rotations=[]") if meaning.rotations else ("an index", 'kind="vector"')
        raise DataError(
            f'{episode.location}: "{key}" holds {what}, which does not go in a straight line. Leave it out of '
            f'interpolate=, or, if it holds plain numbers, add ep.declare("{key}", {cure}).'
        )


class Pace(NamedTuple):
    """How `length` new steps lie among `steps` old ones. A final row stays the final row."""

    steps: int
    length: int
    stride: float

    def places(self, new: Ints) -> Array:
        """Where new steps lie among the old."""
        return np.where(new < self.length, np.minimum(new * self.stride, self.steps - 1), self.steps)

    def new_rows(self, column: Column) -> range:
        return range(self.length + len(column) - self.steps)


def pick_nearest(column: Column, pace: Pace, rounding: Callable[[Array], Array] = nearest_steps) -> Column:
    """For each new step, the old one that its place rounds to."""
    round_places = partial(_round_places, pace, rounding)
    return Rows(column, Computed([pace.new_rows(column)], round_places, token=(rounding.__name__, pace), layout=INDEX))


def _round_places(pace: Pace, rounding: Callable[[Array], Array], new: Ints) -> Array:
    return rounding(pace.places(new))


def interpolate_column(column: Column, pace: Pace) -> Column:
    inputs: list[Column | range] = [pick_nearest(column, pace, rounding) for rounding in (np.floor, np.ceil)]
    inputs.append(pace.new_rows(column))
    return Computed(inputs, partial(_blend_steps, pace), token="between", layout=partial(_blended_layout, column))


def _blend_steps(pace: Pace, before: Array, after: Array, new: Ints) -> Array:
    low, high, shares = before.astype(np.float64), after.astype(np.float64), pace.places(new) % 1
    blended: Array = low + shares.reshape(-1, *[1] * (low.ndim - 1)) * (high - low)
    return blended


def _blended_layout(column: Column) -> Layout:
    if column.dtype.kind not in "iuf":
        raise DataError(f"resample cannot interpolate between steps of {column.dtype}.")
    return Layout(column.step_shape, np.result_type(column.dtype, np.float32))
