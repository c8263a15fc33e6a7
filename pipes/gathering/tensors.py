"""From gathered arrays to the values of a batch."""

from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import torch

from episodepipes.core.arrays import Array, Layout
from episodepipes.core.errors import DataError
from episodepipes.core.field import Field
from episodepipes.core.job import Task
from episodepipes.pipes.gathering.by_cell import by_cell
from episodepipes.pipes.gathering.by_row import by_row, suits
from episodepipes.pipes.gathering.cached import from_cache
from episodepipes.pipes.gathering.copies import make_together
from episodepipes.pipes.gathering.key import Key
from episodepipes.pipes.gathering.located import located
from episodepipes.pipes.gathering.review import Layouts
from episodepipes.pipes.gathering.rows import Rows
from episodepipes.pipes.gathering.staged import staged


def gather(
    rows: Rows, fields: Mapping[str, Field], time_first: bool, layouts: Layouts, task: Task
) -> Iterator[tuple[str, Any]]:
    """The batch's entries for all fields, masks included. Records each field's layout."""
    gathered = []
    for name in dict.fromkeys(field.key for field in fields.values()):
        began, key = perf_counter(), Key(name, rows, task.workspace.memory, time_first)
        own = {output: field for output, field in fields.items() if field.key == name}
        gathered.append((key, own, _arrays(key, list(own.values()))))
        task.totals["key", name] += perf_counter() - began
    if rows.copies:
        make_together(rows.copies, task)
    for key, own, arrays in gathered:
        began = perf_counter()
        yield from _entries(key, own, arrays, layouts)
        task.totals["key", key.name] += perf_counter() - began


def _entries(key: Key, fields: Mapping[str, Field], arrays: list[Array], layouts: Layouts) -> Iterator[tuple[str, Any]]:
    for (name, field), values in zip(fields.items(), arrays, strict=True):
        layouts[name] = Layout(values.shape[3:], values.dtype), key.per_step
        if field.stack and values.ndim > 3:
            values = values.reshape(*values.shape[:2], values.shape[2] * values.shape[3], *values.shape[4:])
        yield name, _tensor(key, field, _without_spare_axes(key, field, values))
        if field.mask is not None:
            real = key.cells(field)[1]
            real = np.array(real.swapaxes(0, 1) if key.time_first else real, order="C")
            yield field.mask, torch.from_numpy(_without_spare_axes(key, field, real))


def _arrays(key: Key, fields: list[Field]) -> list[Array]:
    """Each field's array, by the fastest way that suits."""
    if (copied := from_cache(key, fields) or located(key, fields) or by_cell(key, fields)) is not None:
        return copied
    return [by_row(key, fields[0])] if len(fields) == 1 and suits(key, fields[0]) else staged(key, fields)


def _without_spare_axes(key: Key, field: Field, array: Array) -> Array:
    no_time = () if key.per_step and key.rows.timed else (0 if key.time_first else 1,)
    return array.squeeze((*no_time, 2) if isinstance(field.offsets, int) else no_time)


def _tensor(key: Key, field: Field, values: Array) -> Any:
    if values.dtype.kind == "O":
        return values.tolist()
    try:
        tensor = torch.from_numpy(values)
    except TypeError as error:
        raise DataError(
            f'{key.rows.episodes[0].location}: torch has no dtype for the {values.dtype} of "{key.name}"; '
            "leave it out, or give its Field a dtype or a transform."
        ) from error
    return tensor.bfloat16() if field.dtype is torch.bfloat16 else tensor
