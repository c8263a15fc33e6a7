"""The values between two rows."""

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Layout
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode
from episodepipes.core.rotations import from_quaternion, slerp, to_quaternion
from episodepipes.core.schema import UNSCALED, Meaning


def check_straight(episode: Episode, key: str) -> Meaning:
    """Give the meaning of a key that `blend` can interpolate, and refuse any other."""
    meaning = episode.meaning(key)
    cure = None
    if meaning.kind == "index":
        what, cure = "an index", 'kind="vector")'
    elif meaning.unposed_rotations or (meaning.poses and meaning.mixed):
        what, cure = "a rotation", "rotations=[]). To go on the sphere, declare its poses=[ep.Pose(...)]"
    if cure:
        raise DataError(
            f'{episode.location}: "{key}" holds {what}, which does not go in a straight line. Do not interpolate it, '
            f'or, if it holds plain numbers, add ep.declare("{key}", {cure}.'
        )
    return meaning


def blend(meaning: Meaning, before: Array, after: Array, shares: Array) -> Array:
    """The steps that lie these shares of the way from `before` to `after`. A pose turns the shorter way."""
    low, high = before.astype(np.float64), after.astype(np.float64)
    shares = shares.reshape(-1, *[1] * (low.ndim - 1))
    blended: Array = low + shares * (high - low)
    for pose in meaning.poses or ():
        places, scale = pose.rotation_places, (meaning.scale or UNSCALED).widen(low.shape[-1])
        centre, spread = scale.centre[..., places], scale.spread[..., places]
        start, end = (to_quaternion(one[..., places] * spread + centre, pose.form) for one in (low, high))
        turned = from_quaternion(slerp(start, end, shares), pose.form)
        if np.isnan(turned).any() and not np.isnan(blended).any():
            raise DataError(f"It is not possible to interpolate {pose} at a step where its rotation is all zeros.")
        blended[..., places] = (turned - centre) / spread
    return blended


def blended_layout(column: Column) -> Layout:
    if column.dtype.kind not in "iuf":
        raise DataError(f"It is not possible to interpolate between steps of {column.dtype}.")
    return Layout(column.step_shape, np.result_type(column.dtype, np.float32))
