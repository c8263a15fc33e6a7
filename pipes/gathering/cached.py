"""The fastest way to gather, for columns that are all in the cache: one copy, with no Python for each row."""

from collections.abc import Sequence

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.core.field import Field
from episodepipes.pipes.gathering.key import Key, blank
from episodepipes.storage.arena import Placed
from episodepipes.storage.blocks import cached_blocks


def from_cache(key: Key, fields: Sequence[Field]) -> list[Array] | None:
    """Each field's array, or None if any needs more than a copy of cached steps."""
    if any(field._transforms for field in fields) or (blocks := cached_blocks(key.columns)) is None:
        return None
    if any(field._numpy_dtype is not None and field._numpy_dtype != blocks[0].steps.dtype for field in fields):
        return None
    return [_copied(key, field, blocks) for field in fields]


def _copied(key: Key, field: Field, blocks: list[Placed]) -> Array:
    steps, real = key.cells(field)
    places = np.array([blocks[owner].first for owner in key.rows.owners])[:, None, None] + steps
    if key.time_first:
        steps, places = steps.swapaxes(0, 1), places.swapaxes(0, 1)
    out = key.allocate(field, blocks[0].steps)
    blocks[0].rows.take(places, 0, out, "clip")
    if np.count_nonzero(real) < real.size:
        out[steps < 0] = blank(out.dtype)
    return out
