"""Steps that do not start from where the last one led: a reset, or values that drift. Arrays have an axis of steps."""

from collections.abc import Mapping

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array

Values = Mapping[str, Array]

MOST_MISFITS = 5
"""So many steps in a row that each start elsewhere are no resets."""
_NOISE_SPREAD = 6  # times the usual difference, which the largest hardly reaches


def find_misfits(values: Values, led_to: Values) -> Array:
    """Mark the steps whose values are not those that the step before led to."""
    found = np.zeros(1, bool)
    for key, value in led_to.items():
        found = found | _differ(values[key], value)
    return found


def find_jumps(values: Values, led_to: Values, before: Values, noise: Mapping[str, float] | None = None) -> Array:
    """Mark the steps that start too far from `led_to` to go on with its episode. `before` is the last step's start.

    A key has only drifted if it is off by at most a hundredth of its size, and by half of what the last step moved it.
    The second bound keeps a reset apart where an episode hardly leaves its start. Neither holds for a sensor at rest,
    so a key may also be off by a few times its `noise`, which by default is found from these steps.
    """
    if noise is None:
        noise = measure_noise(values, led_to)
    found = np.zeros(1, bool)
    for key, value in led_to.items():
        jumped = _differ(values[key], value)
        if value.dtype.kind in "fc":
            with np.errstate(all="ignore"):
                size = np.maximum(_largest(value), _largest(before[key]))
                allowed = np.minimum(size / 100, _largest(value - before[key]) / 2)
                if key in noise:  # a few steps may have shown too little of it
                    allowed = np.maximum(allowed, np.maximum(_NOISE_SPREAD * noise[key], size / 1000))
                jumped &= ~(_largest(values[key] - value) <= allowed)
        found = found | jumped
    return found


def measure_noise(values: Values, led_to: Values) -> dict[str, float]:
    """How far each float key is usually off, if most steps are off, and by at most a hundredth of its size."""
    noise = {}
    for key, value in led_to.items():
        if value.dtype.kind in "fc" and len(value):
            with np.errstate(all="ignore"):
                usual = float(np.sort(_largest(values[key] - value))[(len(value) - 1) // 2])
            if 0 < usual <= _largest(value).max() / 100:
                noise[key] = usual
    return noise


def find_clear_jumps(values: Values, led_to: Values, noise: Mapping[str, float]) -> Array:
    """Mark the steps that are off by far more than `noise` could explain."""
    found = np.zeros(1, bool)
    for key, usual in noise.items():
        found = found | (_largest(values[key] - led_to[key]) > _NOISE_SPREAD**2 * usual)
    return found


def misfit_keys(values: Values, led_to: Values) -> list[str]:
    return [key for key, value in led_to.items() if _differ(values[key], value).any()]


def too_many_misfits(keys: list[str]) -> DataError:
    return DataError(
        f"In {MOST_MISFITS} steps in a row, {quoted(keys)} is not the following= value of the step before, so resets "
        "cannot be told from changed values. Pass the very same values both times, and normalise after sampling. "
        'If the step begins an episode, give it "is_first": True.'
    )


def _differ(one: Array, other: Array) -> Array:
    """Compare steps by their bytes, so that a NaN equals itself."""
    one, other = (np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8) for array in (one, other))
    return np.asarray((one != other).any(axis=1))


def _largest(steps: Array) -> Array:
    return np.asarray(np.abs(steps).reshape(len(steps), -1).max(axis=1, initial=0))
