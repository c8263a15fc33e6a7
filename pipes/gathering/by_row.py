"""Gathering where each row is one run of steps, which goes straight to its place in the batch."""

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.core.field import Field
from episodepipes.pipes.gathering.key import Key, blank

_SMALL_ROW = 4096  # bytes below which a second copy costs less than Python for each row
_LARGE_ROW = 64 * 1024  # bytes from which a row is worth a transform call of its own, while it is in the CPU's cache


def suits(key: Key, field: Field) -> bool:
    rows = key.rows
    if not (key.per_step and rows.alive and isinstance(field.offsets, int)):
        return False
    if rows.width * key.columns[0]._layout_().nbytes < (_LARGE_ROW if field._transforms else _SMALL_ROW):
        return False
    padded = (field.offsets or (field.pad == "edge" and not rows.full)) and not key.cells(field)[1].all()
    return bool(rows.runs) and not padded


def by_row(key: Key, field: Field) -> Array:
    offset, plain = field.offsets, not field._transforms and not key.time_first
    assert isinstance(offset, int)
    result = out = np.empty(0)  # allocated once the first steps show their layout
    model = -1  # the owner of those steps
    known_owner = known_row = known_start = known_stop = -1  # of the rows so far, the one that reaches furthest
    for owner, first, stop, row, start in key.rows.runs:
        if owner == known_owner and first < (shared := min(stop, known_stop)):  # read already, for an earlier row
            out[row, first - start : shared - start] = out[known_row, first - known_start : shared - known_start]
            first = shared
        if first == stop:
            continue
        known_owner, known_row, known_start, known_stop = owner, row, start, stop
        steps, layout = np.arange(first + offset, stop + offset), key.columns[owner]._layout_()
        if plain and model >= 0 and layout == (out.shape[2:], out.dtype):
            key.read(owner, steps, out[row, first - start : stop - start])
            continue
        values = key.empty((len(steps), *layout.shape), layout.dtype)
        key.read(owner, steps, values)
        if model >= 0 and key.transformed_into(field, values, owner, out[row, first - start : stop - start]):
            continue
        values = key.transformed(field, values, owner)
        if model < 0:
            result, model = key.allocate(field, values), owner
            out = (result.swapaxes(0, 1) if key.time_first else result)[:, :, 0]
        target = out[row, first - start : stop - start]
        key.check_alike(field, values, owner, target, model)
        target[...] = values
    if not key.rows.full:
        out[~key.rows.real] = blank(out.dtype)
    return result
