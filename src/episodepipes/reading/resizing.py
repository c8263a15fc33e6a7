"""A field's resize as a computed column, so that the cache holds frames of video small."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from episodepipes.core.arrays import Array, Layout, layout_of
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed, is_video
from episodepipes.core.field import Transform
from episodepipes.transforms import channels_first, channels_last, flip_channels, resize

MOVES = channels_first, channels_last, flip_channels
"""The transforms that only give a view."""


def leading_resize(transforms: Sequence[Transform]) -> tuple[Transform, ...]:
    """The first transforms, up to a `resize`, if all are the library's and so treat each frame alone and alike."""
    for number, transform in enumerate(transforms):
        if type(transform) is resize:
            return tuple(transforms[: number + 1])
        if not any(transform is move for move in MOVES):
            break
    return ()


def resized_video(column: Column, transforms: tuple[Transform, ...]) -> Column | None:
    """The column after these transforms. None unless it is video, which they make smaller."""
    if not is_video(column):
        return None
    after = _layout_after(transforms, before := column._layout_())
    if after is None or after.nbytes >= before.nbytes:
        return None
    names = [getattr(transform, "__name__", None) or repr(transform) for transform in transforms]
    return Computed([column], partial(_apply_all, transforms), token=names, layout=after, resizes=True)


@lru_cache(maxsize=64)
def _layout_after(transforms: tuple[Transform, ...], layout: Layout) -> Layout | None:
    try:
        return layout_of(_apply_all(transforms, np.zeros((1, *layout.shape), layout.dtype)))
    except Exception:  # it comes again where the key and the file can be named
        return None


def _apply_all(transforms: tuple[Transform, ...], frames: Array) -> Array:
    for transform in transforms:
        frames = transform(frames)
    return frames
