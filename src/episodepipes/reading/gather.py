"""One key's arrays of a batch, by one of two routes.

Either the cells are taken from one array (`take.py`): a buffer's own, the key's resident one, a sidecar's mapped
packs, or one into which the batch's distinct rows are first read. Or, where that second copy would cost more than
Python does for each run of steps, the runs are decoded straight into their cells (`runs.py`).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, layout_of
from episodepipes.core.field import Field
from episodepipes.reading.distinct import DistinctRows, is_as_stored, unlike
from episodepipes.reading.key import Key, Request
from episodepipes.reading.mapped import Mapped
from episodepipes.reading.plan import Cells
from episodepipes.reading.runs import Runs
from episodepipes.reading.sections import SplitKey
from episodepipes.reading.take import pad, take_cells


def gather(key: Key, fields: Sequence[Field], cells: Sequence[Cells], request: Request) -> list[Array]:
    """For each field, an array with the axes of its cells and then those of a step."""
    if isinstance(key, SplitKey):
        return _gather_shares(key, fields, cells, request)
    if (view := key.view_of_array) is not None and _all_as_stored(fields, view.layout.dtype):
        return [take_cells(*view.locate(some.rows), some, view.layout, request, live=True) for some in cells]
    resident = key.resident(request, cells)
    if resident is not None and _all_as_stored(fields, resident.dtype):
        return [take_cells(resident, some.rows, some, layout_of(resident), request) for some in cells]
    if key.mapped is not None and _all_as_stored(fields, key.mapped.layout.dtype):
        origins, column_at = request.plan.origins(per_step=True), partial(key.column, request.plan)
        found = [key.mapped.find_addresses(some, origins, column_at) for some in cells]
        if all(addresses is not None for addresses in found):
            return [_take_mapped(key.mapped, own, some, request) for own, some in zip(found, cells, strict=True)]
    distinct = DistinctRows(key, fields, cells, request, resident)
    if (runs := Runs.if_long(distinct, cells)) is not None:
        return [runs.decode()]
    return [
        take_cells(values, places, some, layout_of(values), request)
        for values, places, some in zip(distinct.read_all(), distinct.wanted.places, cells, strict=True)
    ]


def _take_mapped(mapped: Mapped, addresses: Any, cells: Cells, request: Request) -> Array:
    out = request.allocate(cells.rows.shape, mapped.layout)
    mapped.take_rows(addresses, out.reshape(cells.rows.size, *mapped.layout.shape))
    return out


def _gather_shares(key: SplitKey, fields: Sequence[Field], cells: Sequence[Cells], request: Request) -> list[Array]:
    """Let each of several tables gather its own cells, and put them in their places."""
    lines: list[Array] = []
    for share in key.share_out(cells):
        location = share.request.plan.episode(share.request.plan.lead).location
        parts = [values[0, :, 0, 0] for values in gather(share.key, fields, share.cells, share.request)]
        if not lines:
            lines = [request.allocate((some.rows.size,), layout_of(p)) for some, p in zip(cells, parts, strict=True)]
            model = location
        for line, places, part in zip(lines, share.places, parts, strict=True):
            if layout_of(part) != layout_of(line):
                raise unlike(key.name, layout_of(part), location, layout_of(line), model)
            line[places] = part
    arrays = [line.reshape(some.rows.shape + line.shape[1:]) for line, some in zip(lines, cells, strict=True)]
    for array, some in zip(arrays, cells, strict=True):
        pad(array, some)
    return arrays


def _all_as_stored(fields: Sequence[Field], dtype: np.dtype[np.generic]) -> bool:
    for field in fields:  # noqa: SIM110  # a generator would cost more than the test
        if not is_as_stored(field, dtype):
            return False
    return True
