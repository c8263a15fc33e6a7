"""The keys that go with another: its mask, and its next values."""

from functools import partial

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.inference import next_keys
from episodepipes.core.schema import UNSCALED, Scale


def find_mask(episode: Episode, key: str) -> str | None:
    """The key that is false on what `conform` added to this one, if it did."""
    mask = episode.schema[key].mask
    if mask is not None and mask not in episode:
        raise DataError(
            f'{episode.location}: conform has padded "{key}", and the mask that tells its padding is gone; '
            f'keep "{mask or key + "_mask"}" in select().'
        )
    return mask


def count_real(mask: Column) -> int:
    """How many elements a key had before `conform` padded it. Its first steps may be stale, and show none."""
    return int(mask[0].sum() or np.count_nonzero(mask[:].any(0)))


def with_final_row(episode: Episode, key: str) -> Column:
    """The key's column, which ends in the last of its next values if it has no final row and another key has those."""
    column, following = episode[key], next_keys(episode.schema, episode.keys()).get(key)
    if not following or len(column) != len(episode) or not len(episode):
        return column
    after = episode[following]
    if after.step_shape != column.step_shape or column.dtype.hasobject:
        return column
    scales = episode.schema[following].scale or UNSCALED, episode.schema[key].scale or UNSCALED
    if len(column.step_shape) == 1:
        scales = scales[0].widen(column.step_shape[0]), scales[1].widen(column.step_shape[0])
    return Computed(
        [range(len(episode) + 1)],
        partial(_read_with_final_row, column, after, *scales),
        token=("final row", *(scale.token for scale in scales)),
        layout=Layout(column.step_shape, column.dtype),
        uses=(column, after),
    )


def _read_with_final_row(column: Column, after: Column, theirs: Scale, own: Scale, steps: Ints) -> Array:
    last = len(column) - 1
    values: Array = column[np.minimum(steps, last)]
    if (beyond := steps > last).any():
        final = after[last]
        values[beyond] = final if theirs == own else (final * theirs.spread + theirs.centre - own.centre) / own.spread
    return values
