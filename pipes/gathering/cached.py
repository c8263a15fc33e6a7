"""The fastest way to gather, for columns that are all in the cache: one copy, with no Python for each row."""

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.core.field import Field
from episodepipes.pipes.gathering.key import Key, blank
from episodepipes.storage.blocks import cached_blocks


def from_cache(key: Key, field: Field) -> Array | None:
    """The field's array, or None if it needs more than a copy of cached steps."""
    blocks = None if field._transforms else cached_blocks(key.columns)
    if blocks is None or (field._numpy_dtype is not None and field._numpy_dtype != blocks[0].steps.dtype):
        return None
    steps, real = key.cells(field)
    places = np.array([blocks[owner].first for owner in key.rows.owners])[:, None, None] + steps
    if key.time_first:
        steps, places = steps.swapaxes(0, 1), places.swapaxes(0, 1)
    out = key.allocate(field, blocks[0].steps)
    blocks[0].rows.take(places, 0, out, "clip")
    if np.count_nonzero(real) < real.size:
        out[steps < 0] = blank(out.dtype)
    return out
