"""The values between two rows."""

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Layout
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode
from episodepipes.core.schema import Meaning


def check_straight(episode: Episode, key: str) -> Meaning:
    """Give the meaning of a key that `blend` can interpolate, and refuse any other."""
    meaning = episode.meaning(key)
    if meaning.rotations or meaning.kind == "index":
        what, cure = ("a rotation", "rotations=[]") if meaning.rotations else ("an index", 'kind="vector"')
        raise DataError(
            f'{episode.location}: "{key}" holds {what}, which does not go in a straight line. Do not interpolate it, '
            f'or, if it holds plain numbers, add ep.declare("{key}", {cure}).'
        )
    return meaning


def blend(meaning: Meaning, before: Array, after: Array, shares: Array) -> Array:
    """The steps that lie these shares of the way from `before` to `after`."""
    low, high = before.astype(np.float64), after.astype(np.float64)
    blended: Array = low + shares.reshape(-1, *[1] * (low.ndim - 1)) * (high - low)
    return blended


def blended_layout(column: Column) -> Layout:
    if column.dtype.kind not in "iuf":
        raise DataError(f"It is not possible to interpolate between steps of {column.dtype}.")
    return Layout(column.step_shape, np.result_type(column.dtype, np.float32))
