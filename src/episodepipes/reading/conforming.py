"""A column in another shape, padded or resized, and the mask of what is real in it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.freshness import Freshness
from episodepipes.core.inference import channel_axis
from episodepipes.tensors.resizing import resize_pictures


@dataclass(frozen=True)
class WantedForm:
    """The layout that `conform` gives a key. A `proportional` picture keeps its proportions, between zeros."""

    layout: Layout
    proportional: bool
    is_image: bool
    channels: str | None
    """Where the stored pictures have them, if that is declared."""

    @property
    def mask(self) -> Layout:
        shape = self.layout.shape
        if self.is_image:
            shape = _channels_first(shape)[1:] if self.proportional else ()
        return Layout(shape, np.dtype(bool))

    def place(self, shape: tuple[int, ...]) -> tuple[slice, ...]:
        """Where a step of this shape goes; for a picture, its rows and columns."""
        if not self.is_image:
            return tuple(slice(0, size) for size in shape or (1,) * len(self.layout.shape))
        own, room = (
            np.array(_channels_first(shape, self.channels)[1:]),
            np.array(_channels_first(self.layout.shape)[1:]),
        )
        sizes = np.maximum(np.round(own * (room / own).min()), 1).astype(int) if self.proportional else room
        return tuple(slice(first, first + size) for first, size in zip((room - sizes) // 2, sizes, strict=True))


def _channels_first(shape: tuple[int, ...], channels: str | None = None) -> tuple[int, ...]:
    """A picture's channels, height and width."""
    if len(shape) == 2:
        return (1, *shape)
    return (shape[2], *shape[:2]) if channel_axis(shape, channels) == -1 else shape


def fit_column(column: Column, target: WantedForm, label: str) -> tuple[Column, Column]:
    """The column in the target's layout, and its mask."""
    fit, mask = partial(_fit_steps, target, label), partial(_mark_real, target, label, column)
    steps = Freshness(column) if column._timed_ else range(len(column))
    return (
        Computed([column], fit, token=repr(target), layout=target.layout, resizes=target.is_image),
        Computed([steps], mask, token=("mask", repr(target), column), layout=target.mask),
    )


def _find_place(target: WantedForm, label: str, layout: Layout) -> tuple[slice, ...]:
    """Where a step of this layout goes. Raises if the target cannot hold it."""
    (own, dtype), (wanted, wanted_dtype) = layout, target.layout
    if target.is_image:
        fits = len(own) in (2, 3) and _channels_first(own, target.channels)[0] == _channels_first(wanted)[0]
    else:
        fits = not own or (len(own) == len(wanted) and all(map(int.__le__, own, wanted)))
    if not fits or not np.can_cast(dtype, wanted_dtype, "same_kind" if wanted_dtype.kind == "f" else "safe"):
        raise DataError(
            f"{label} is {layout}, which {target.layout} cannot hold; "
            f"give conform another {'dtype' if fits else 'shape'} for it."
        )
    return target.place(own)


def _fit_steps(target: WantedForm, label: str, values: Array) -> Array:
    place, (shape, dtype) = _find_place(target, label, layout_of(values)), target.layout
    if not target.is_image:
        padded = np.zeros((len(values), *shape), dtype)
        padded[:, *place] = values.reshape(padded[:, *place].shape)
        return padded
    pictures = (
        values[:, None] if values.ndim == 3 else np.moveaxis(values, channel_axis(values.shape, target.channels), 1)
    )
    height, width = (side.stop - side.start for side in place)
    if pictures.shape[2:] != (height, width):
        pictures = resize_pictures(pictures, int(height), int(width))
    if target.proportional:
        framed = np.zeros((len(values), *shape), dtype)
        np.moveaxis(framed, channel_axis(shape), 1)[:, :, *place] = pictures
        return framed
    return np.moveaxis(pictures, 1, channel_axis(shape))


def _mark_real(target: WantedForm, label: str, column: Column, steps: Array) -> Array:
    """The mask of one step, which is that of all; or, if the column has a clock, of all whose flags are true."""
    mask = np.zeros(target.mask.shape, bool)
    mask[_find_place(target, label, column._layout_()) if mask.ndim else ()] = True
    return np.logical_and.outer(steps, mask) if column._timed_ else mask


def make_zeros(length: int, layout: Layout) -> Column:
    return Computed([range(length)], _give_zero, token=("zeros", str(layout)), layout=layout)


def _give_zero(steps: Ints) -> int:
    return 0
