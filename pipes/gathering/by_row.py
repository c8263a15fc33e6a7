"""The fast way to gather: each row is one run of steps, which goes straight to its place in the batch."""

import math

import numpy as np

from episodepipes.core.arrays import Array, layout_of
from episodepipes.core.field import Field
from episodepipes.pipes.gathering.key import Key, blank

_LARGE_ROW = 64 * 1024  # bytes from which a row is worth a transform call of its own, while it is in the CPU's cache


def suits(key: Key, field: Field) -> bool:
    rows = key.rows
    if not (key.per_step and rows.runs and isinstance(field.offsets, int)):
        return False
    if (field.offsets or (field.pad == "edge" and not rows.full)) and not key.cells(field)[1].all():
        return False
    if not field._transforms:
        return True
    shape, dtype = key.columns[0]._layout()
    return rows.width * math.prod(shape) * dtype.itemsize >= _LARGE_ROW


def by_row(key: Key, field: Field) -> Array:
    offset, current, whole = field.offsets, -1, None
    assert isinstance(offset, int)
    result = out = np.empty(0)  # allocated once the first steps show their layout
    model = -1
    known_row = known_start = known_stop = 0  # of the episode's rows so far, the one that reaches furthest
    for owner, first, stop, row, start in key.rows.runs:
        if owner != current:
            current, whole, known_stop = owner, key.whole(owner), 0
        if whole is not None:
            values = whole[first + offset : stop + offset]
        else:
            if first < (shared := min(stop, known_stop)):  # decoded already, for an earlier row
                out[row, first - start : shared - start] = out[known_row, first - known_start : shared - known_start]
                first = shared
            if first == stop:
                continue
            known_row, known_start, known_stop = row, start, stop
            layout = key.columns[owner]._layout()
            direct = model >= 0 and not field._transforms and not key.time_first and layout == layout_of(out[row])
            values = (
                out[row, first - start : stop - start] if direct else key.empty((stop - first, *layout[0]), layout[1])
            )
            key.read(owner, np.arange(first + offset, stop + offset), values)
            if direct:
                continue
        if field._transforms:
            values = key.transformed(field, values, owner)
        if model < 0:
            result, model = key.allocate(field, values), owner
            out = (result.swapaxes(0, 1) if key.time_first else result)[:, :, 0]
        target = out[row, first - start : stop - start]
        if values.shape != target.shape or values.dtype != target.dtype:
            key.check_alike(field, values, owner, target, model)
        target[...] = values
    if not key.rows.full:
        out[~key.rows.real] = blank(out.dtype)
    return result
