"""Replacing keys of steps that are in a buffer."""

from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array, Ints, as_array
from episodepipes.replay.ids import NamedRows
from episodepipes.replay.steps import conform
from episodepipes.replay.store import StepStore


def unfold_steps(lead: tuple[int, ...], values: dict[str, Array], mask: Any) -> tuple[dict[str, Array], Any]:
    """Make a row of each step of packed rows, as each has an id of its own."""
    if unfit := [key for key, array in values.items() if array.shape[:2] != lead]:
        raise DataError(f"The update needs {quoted(unfit)} for each of the {list(lead)} packed steps.")
    steps = {key: array.reshape(-1, *array.shape[2:]) for key, array in values.items()}
    return steps, None if mask is None else as_array(mask).ravel()


def write_back(store: StepStore, rows: NamedRows, values: dict[str, Array], time_first: bool, mask: Any) -> Ints:
    """Write the values, and give the slots that changed.

    All is checked before anything is written. The first key says whether there is a time axis.
    """
    numbers, starts = rows.numbers, rows.starts
    assert store.keys is not None
    layouts, key = {key: store.keys.layouts[key] for key in values}, next(iter(values))
    timed = values[key].ndim == len(layouts[key].shape) + 2
    flipped, width = timed and time_first, values[key].shape[not time_first] if timed else 1
    lead = (len(starts), width) if timed else (len(starts),)
    conform(values, layouts, lead[::-1] if flipped else lead, "The update")
    slots = store.slots_at(numbers[:, None], starts[:, None] + np.arange(width)).reshape(lead)
    real = slots > 0
    if mask is not None:
        mask = as_array(mask).T if flipped else as_array(mask)
        if mask.shape != lead:
            raise DataError(f"The mask must have one flag for each of the update's {lead} steps, not {mask.shape}.")
        real &= mask.astype(bool)
    written: Ints = slots[real]
    for key, array in values.items():
        store.pool.arrays[key][written] = (array.swapaxes(0, 1) if flipped else array)[real]
    store.updates += 1
    return written
