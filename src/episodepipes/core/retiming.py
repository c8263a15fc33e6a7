"""Columns at another rate, for `subsample` and `resample`."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from episodepipes.core.arrays import SAME_TIME, Array, Ints
from episodepipes.core.clocks import Clock, Way
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.freshness import Freshness
from episodepipes.core.inference import RAISED_FLAGS, keys_with_role
from episodepipes.core.rows import Rows
from episodepipes.core.schema import Role
from episodepipes.core.timing import Timing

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
    token, fresh = (merge.__name__, steps, stride, shift), None
    if column._timed_ and not isinstance(column, Freshness):
        fresh = merge_column(Freshness(column), steps, length, np.multiply, stride, shift)
    return Computed([column], function, token=token, length=length, whole=True, fresh=fresh)


def _merge_steps(steps: int, length: int, merge: np.ufunc, stride: float, shift: float, values: Array) -> Array:
    owners = ((np.arange(steps) + shift) // stride).astype(np.int64)
    filled, starts = np.unique(owners, return_index=True)
    kept = values.dtype if merge is np.multiply else None  # NumPy would make numbers of flags
    found = merge.reduceat(values[:steps], starts, dtype=kept) if steps else values[:0]
    merged = np.full((length, *found.shape[1:]), merge is np.multiply, found.dtype)
    merged[filled] = found
    return merged


@lru_cache(maxsize=256)  # an episode's keys share its clocks
def time_steps(steps: int, rows: int, length: int, stride: float, way: Way) -> Timing:
    """How `length` new steps lie among the `steps` old ones of a column of `rows`. A final row stays the final row."""
    places = partial(_place_steps, steps, rows, length, stride, SAME_TIME if way == "nearest" else 0)
    return Timing(Clock(partial(np.arange, rows)), Clock(places), length + rows - steps, way, real=False)


def _place_steps(steps: int, rows: int, length: int, stride: float, early: float) -> Array:
    places: Array = np.append(np.minimum(np.arange(length, dtype=float) * stride, steps - 1), range(steps, rows))
    return places - early
