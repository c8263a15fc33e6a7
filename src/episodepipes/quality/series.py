"""Small tools for values over time."""

import numpy as np

from episodepipes.core.arrays import Array


def find_runs(flags: Array) -> list[range]:
    """The stretches in which the flags are true."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return [range(*pair) for pair in edges.tolist()]


def average_nearby(values: Array, reach: int) -> Array:
    """Each row's mean with those up to `reach` before and after it."""
    sums = np.cumsum(np.insert(values, 0, 0, axis=0), axis=0, dtype=np.float64)
    places = np.arange(len(values))
    first, stop = np.maximum(places - reach, 0), np.minimum(places + reach + 1, len(values))
    means: Array = ((sums[stop] - sums[first]).T / (stop - first)).T
    return means
