"""Frames that are resized as they are decoded, so that the cache holds them small."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

import numpy as np

from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.column import Column
from episodepipes.reading.encoded import ByteRanges, EncodedColumn
from episodepipes.reading.pages import Block
from episodepipes.transforms import channels_first, channels_last, flip_channels, resize

MOVES = channels_first, channels_last, flip_channels  # they give views, so calling one in vain costs nothing
SLAB = 4 * 2**20  # bytes of frames that exist at full size at once

Transforms = tuple[Callable[[Array], Array], ...]


def shrinking(transforms: Sequence[Callable[[Array], Array]]) -> Transforms:
    """The first transforms, up to a `resize`, if all are the library's and so treat each frame alone and alike."""
    for number, transform in enumerate(transforms):
        if type(transform) is resize:
            return tuple(transforms[: number + 1])
        if not any(transform is move for move in MOVES):
            break
    return ()


def shrunk(column: Column, transforms: Transforms) -> Column | None:
    """None unless it is stored in groups of frames, which the transforms make smaller."""
    if not (isinstance(column, EncodedColumn) and column.unit == "prefix"):
        return None
    layout = _layout_after(transforms, column._layout_())
    return _Shrunk(column, transforms, layout) if layout and layout.nbytes < column._full_size_() else None


@lru_cache(maxsize=64)
def _layout_after(transforms: Transforms, layout: Layout) -> Layout | None:
    try:
        return layout_of(_applied(transforms, np.zeros((1, *layout.shape), layout.dtype)))
    except Exception:  # it comes again where the key and the file can be named
        return None


def _applied(transforms: Transforms, frames: Array) -> Array:
    return reduce(lambda values, transform: transform(values), transforms, frames)


class _Shrunk(EncodedColumn):
    unit = "prefix"

    def __init__(self, column: EncodedColumn, transforms: Transforms, layout: Layout) -> None:
        names = [getattr(transform, "__name__", None) or repr(transform) for transform in transforms]
        super().__init__(len(column), *layout, identity=(column, names))
        self._column, self._transforms = column, transforms
        self.cheap_below = column.cheap_below * layout.nbytes / column._full_size_()

    def _block_at_(self, row: int) -> Block:
        return self._column._block_at_(row)

    def _full_size_(self) -> int:
        return self._column._full_size_()

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return self._column.byte_ranges(block, rows)

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        shape, dtype = self._column._layout_()
        slab = np.empty((min(max(SLAB // self._full_size_(), 1), len(rows)), *shape), dtype)
        for first in range(0, len(rows), len(slab)):
            some = rows[first : first + len(slab)]
            frames = self._column._decoded_(block, some, slab[: len(some)], session)
            out[first : first + len(some)] = _applied(self._transforms, frames)
