"""The general way to gather: read every wanted step into one array, transform that, and deal it out."""

from collections.abc import Iterator, Sequence

import numpy as np

from episodepipes.core.arrays import Array, Ints, layout_of
from episodepipes.core.field import Field
from episodepipes.pipes.gathering.key import Key, blank


def staged(key: Key, fields: Sequence[Field]) -> list[Array]:
    bounds = np.cumsum([0, *map(len, key.columns)])  # numbers the steps of all the batch's episodes
    firsts = bounds[key.rows.owners][:, None, None]
    cells = [np.where(steps < 0, -1, firsts + steps) for steps, _ in map(key.cells, fields)]
    wanted = np.unique(np.concatenate([cell[cell >= 0] for cell in cells]))
    pieces = list(_pieces(key, wanted, bounds))
    return [_dealt(key, field, pieces, wanted, cell) for field, cell in zip(fields, cells, strict=True)]


def _pieces(key: Key, wanted: Ints, bounds: Ints) -> Iterator[tuple[int, Array]]:
    """The wanted steps in one array for each stretch of episodes with one layout, with the first of those episodes."""
    cuts = wanted.searchsorted(bounds).tolist()
    owners = [owner for owner in range(len(key.columns)) if cuts[owner] < cuts[owner + 1]]
    if len(owners) > 1 and (lead := key.columns[owners[0]])._reads_with(columns := [key.columns[o] for o in owners]):
        steps = (wanted - bounds[:-1].repeat(np.diff(cuts))).tolist()
        together = key.empty((len(wanted), *lead.step_shape), lead.dtype)
        lead._read_together(columns, [steps[cuts[owner] : cuts[owner + 1]] for owner in owners], together)
        yield owners[0], together
        return
    piece, first = None, 0
    for owner in owners:
        layout, begin, end = key.columns[owner]._layout(), cuts[owner], cuts[owner + 1]
        if piece is None or layout != layout_of(piece):
            if piece is not None:
                yield first, piece[: begin - cuts[first]].copy()  # which lets go of the unused rest
            piece, first = key.empty((len(wanted) - begin, *layout.shape), layout.dtype), owner
        key.read(owner, wanted[begin:end] - bounds[owner], piece[begin - cuts[first] : end - cuts[first]])
    if piece is None:  # all is padding; a blank step shows what the transforms make
        shape, dtype = key.columns[0]._layout()
        piece = np.full((1, *shape), blank(dtype), dtype)
    yield first, piece


def _dealt(key: Key, field: Field, pieces: list[tuple[int, Array]], wanted: Ints, cells: Ints) -> Array:
    parts = [key.transformed(field, values, owner) for owner, values in pieces]
    for (owner, _), part in zip(pieces[1:], parts[1:], strict=True):
        key.check_alike(field, part, owner, parts[0], pieces[0][0])
    out = key.allocate(field, parts[0])
    values = parts[0]
    if len(parts) > 1 or values.dtype != out.dtype or not values.flags.c_contiguous:
        values = key.empty((sum(map(len, parts)), *out.shape[3:]), out.dtype)
        np.concatenate(parts, out=values, casting="unsafe")
    cells = cells.swapaxes(0, 1) if key.time_first else cells
    values.take(wanted.searchsorted(cells), 0, out, "clip")
    out[cells < 0] = blank(out.dtype)
    return out
