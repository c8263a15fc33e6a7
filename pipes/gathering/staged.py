"""The general way to gather: read every wanted step into one array, transform that, and deal it out."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints, layout_of
from episodepipes.core.field import Field
from episodepipes.pipes.gathering.key import Key, blank


class Plan(NamedTuple):
    """What to read and where it goes. Keys with the same offsets share one, as it costs more than a small read."""

    size: int
    reads: list[tuple[int, Ints, int, int]]
    """For each episode that has wanted steps: its owner, those steps, and their span among all wanted steps."""
    deals: list[tuple[Ints, Array | None]]
    """For each field: each cell's place among the wanted steps, and the cells that are zeros, if any."""


def staged(key: Key, fields: Sequence[Field]) -> list[Array]:
    alike = "plan", *map(key.reach, fields)
    if alike not in key.rows.shared:
        key.rows.shared[alike] = _plan(key, fields)
    plan: Plan = key.rows.shared[alike]
    pieces = list(_pieces(key, plan))
    return [_dealt(key, field, pieces, *deal) for field, deal in zip(fields, plan.deals, strict=True)]


def _plan(key: Key, fields: Sequence[Field]) -> Plan:
    bounds, firsts = key.rows.numbering
    cells = [np.where(steps < 0, -1, firsts + steps) for steps, _ in map(key.cells, fields)]
    wanted = np.sort(np.concatenate([[-1], *(cell.ravel() for cell in cells)]))
    wanted = wanted[1:][wanted[1:] != wanted[:-1]]
    spans = enumerate(pairwise(wanted.searchsorted(bounds).tolist()))
    reads = [(owner, wanted[begin:end] - bounds[owner], begin, end) for owner, (begin, end) in spans if begin < end]
    cells = [cell.swapaxes(0, 1) for cell in cells] if key.time_first else cells
    deals = [(wanted.searchsorted(cell), zeros if (zeros := cell < 0).any() else None) for cell in cells]
    return Plan(len(wanted), reads, deals)


def _pieces(key: Key, plan: Plan) -> Iterator[tuple[int, Array]]:
    """The wanted steps in one array for each stretch of episodes with one layout, with the first of those episodes."""
    columns = [key.columns[read[0]] for read in plan.reads]
    if len(columns) > 1 and (lead := columns[0])._reads_with_(columns):
        together = key.empty((plan.size, *lead.step_shape), lead.dtype)
        lead._read_together_(columns, [steps.tolist() for _, steps, _, _ in plan.reads], together)
        yield plan.reads[0][0], together
        return
    piece, known, first, start = None, None, 0, 0
    for column, (owner, steps, begin, end) in zip(columns, plan.reads, strict=True):
        if (layout := column._layout_()) != known or piece is None:
            if piece is not None:
                yield first, piece[: begin - start].copy()  # which lets go of the unused rest
            piece = key.empty((plan.size - begin, *layout.shape), layout.dtype)
            known, first, start = layout_of(piece), owner, begin
        key.read(owner, steps, piece[begin - start : end - start])
    if piece is None:  # all is padding; a blank step shows what the transforms make
        shape, dtype = key.columns[0]._layout_()
        piece = np.full((1, *shape), blank(dtype), dtype)
    yield first, piece


def _dealt(key: Key, field: Field, pieces: list[tuple[int, Array]], places: Ints, zeros: Array | None) -> Array:
    parts = [key.transformed(field, values, owner) for owner, values in pieces]
    for (owner, _), part in zip(pieces[1:], parts[1:], strict=True):
        key.check_alike(field, part, owner, parts[0], pieces[0][0])
    out = key.allocate(field, parts[0])
    values = parts[0]
    if len(parts) > 1 or values.dtype != out.dtype or not values.flags.c_contiguous:
        values = key.empty((sum(map(len, parts)), *out.shape[3:]), out.dtype)
        np.concatenate(parts, out=values, casting="unsafe")
    values.take(places, 0, out, "clip")
    if zeros is not None:
        out[zeros] = blank(out.dtype)
    return out
