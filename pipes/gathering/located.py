"""Gathering for columns whose steps are all rows of one array in memory: one copy, which waits if it is large."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column
from episodepipes.core.field import Field
from episodepipes.pipes.gathering.copies import PIECE, Copy
from episodepipes.pipes.gathering.key import Key


class Located(Column):
    @abstractmethod
    def _locate(self, steps: Ints) -> tuple[Array, Ints] | None:
        """The array, and each step's row in it; or a further axis of rows, which together make the step."""


def located(key: Key, fields: Sequence[Field]) -> list[Array] | None:
    """Each field's array, or None if any needs more than a copy. Large ones are left to `key.rows.copies` to fill."""
    lead = key.columns[0]
    if not isinstance(lead, Located) or not key.rows.alive:
        return None
    if any(
        field._transforms or (field._numpy_dtype is not None and field._numpy_dtype != lead.dtype) for field in fields
    ):
        return None
    if not all(isinstance(column, Located) and column._layout_() == lead._layout_() for column in key.columns):
        return None
    arrays = []
    for field in fields:
        steps = key.cells(field)[0]
        if (found := _places(key, np.maximum(steps, 0))) is None:
            return None
        whole, places = found
        if key.time_first:
            steps, places = steps.swapaxes(0, 1), places.swapaxes(0, 1)
        arrays.append(out := key.allocate(field, np.empty((0, *lead.step_shape), lead.dtype)))
        zeros = np.repeat(steps.ravel() < 0, places.size // steps.size) if steps.min(initial=0) < 0 else None
        copy = Copy(key.name, whole, places.ravel(), out.reshape(places.size, *whole.shape[1:]), zeros)
        if out.nbytes > PIECE:
            key.rows.copies.append(copy)
        else:
            copy.make()
    return arrays


def _places(key: Key, steps: Ints) -> tuple[Array, Ints] | None:
    parts = (
        [(key.columns[0], steps)]
        if len(key.columns) == 1
        else [(key.columns[owner], row[None]) for owner, row in zip(key.rows.owners, steps, strict=True)]
    )
    found = [column._locate(some) for column, some in parts]  # type: ignore[attr-defined]
    if any(pair is None or pair[0] is not found[0][0] for pair in found):
        return None
    return found[0][0], np.concatenate([places for _, places in found])
