"""Steps that do not start from where the last one led: a reset, or a mistake. All arrays have an axis of steps."""

from collections.abc import Mapping

import numpy as np

from episodepipes.core.arrays import Array, Ints

_MOST_CUTS = 5


def differing(values: Mapping[str, Array], led_to: Mapping[str, Array]) -> Array:
    found = np.zeros(1, bool)
    for key, value in led_to.items():
        found = found | _differs(values[key], value)
    return found


def drifted(values: Mapping[str, Array], led_to: Mapping[str, Array], cuts: Ints) -> str | None:
    """For steps that all differ: a key at fault, unless they look like resets.

    A reset is seldom within a hundredth of where the last episode ended, or after a single step many times running.
    """
    differs = {key: _differs(values[key], value) for key, value in led_to.items()}
    near = np.all([~differs[key] | _near(values[key], value) for key, value in led_to.items()], axis=0)
    suspect = near | (cuts >= _MOST_CUTS)
    return next((key for key in differs if (differs[key] & suspect).any()), None)


def _differs(one: Array, other: Array) -> Array:
    """By their bytes, so that a NaN equals itself."""
    one, other = (np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) for array in (one, other))
    return np.asarray((one != other).any(axis=1))


def _near(one: Array, other: Array) -> Array:
    if one.dtype.kind not in "fc":
        return np.zeros(len(one), bool)
    with np.errstate(all="ignore"):
        gap, size = (np.abs(array).reshape(len(array), -1).max(axis=1, initial=0) for array in (one - other, other))
        return np.asarray(gap <= size / 100)
