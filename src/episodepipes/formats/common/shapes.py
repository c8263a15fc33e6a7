"""Shapes that claim far more than is stored, through an empty axis or a stride of zero."""

import math

from episodepipes.extending import DataError

_MOST_UNSTORED = 2**26


def check_shape(shape: tuple[int, ...], stored: int) -> None:
    """Refuse a shape that is malformed, or that has far more elements than are `stored`."""
    if len(shape) > 32 or any(size < 0 or isinstance(size, bool) for size in shape):
        raise DataError(f"it is damaged: it claims a shape of {list(shape[:32])}")
    if math.prod(size or 1 for size in shape) > stored + _MOST_UNSTORED:
        raise DataError(
            f"it claims a shape of {list(shape)} with {stored:,} elements stored; the limit is {_MOST_UNSTORED:,} more"
        )
