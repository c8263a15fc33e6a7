"""Steps that do not start from where the last one led: a reset, or values that drift. Arrays have an axis of steps."""

from collections.abc import Mapping

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array

Values = Mapping[str, Array]

MOST_MISFITS = 5
"""So many steps in a row that each start elsewhere are no resets."""


def find_misfits(values: Values, led_to: Values) -> Array:
    """Mark the steps whose values are not those that the step before led to."""
    found = np.zeros(1, bool)
    for key, value in led_to.items():
        found = found | _differ(values[key], value)
    return found


def find_jumps(values: Values, led_to: Values, before: Values) -> Array:
    """Mark the steps that start too far from `led_to` to go on with its episode. `before` is the last step's start.

    A key has only drifted if it is off by at most a hundredth of its size, and by half of what the last step moved it.
    The second bound keeps a reset apart where an episode hardly leaves its start.
    """
    found = np.zeros(1, bool)
    for key, value in led_to.items():
        jumped = _differ(values[key], value)
        if value.dtype.kind in "fc":
            with np.errstate(all="ignore"):
                size = np.maximum(_largest(value), _largest(before[key]))
                jumped &= ~(_largest(values[key] - value) <= np.minimum(size / 100, _largest(value - before[key]) / 2))
        found = found | jumped
    return found


def misfit_keys(values: Values, led_to: Values) -> list[str]:
    return [key for key, value in led_to.items() if _differ(values[key], value).any()]


def too_many_misfits(keys: list[str]) -> DataError:
    return DataError(
        f"In {MOST_MISFITS} steps in a row, {quoted(keys)} is not the following= value of the step before, so resets "
        "cannot be told from changed values. Pass the very same values both times, and normalise after sampling. "
        'If the steps are unrelated, give each "is_first": True.'
    )


def _differ(one: Array, other: Array) -> Array:
    """Compare steps by their bytes, so that a NaN equals itself."""
    one, other = (np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) for array in (one, other))
    return np.asarray((one != other).any(axis=1))


def _largest(steps: Array) -> Array:
    return np.asarray(np.abs(steps).reshape(len(steps), -1).max(axis=1, initial=0))
