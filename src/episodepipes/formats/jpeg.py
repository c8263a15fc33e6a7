"""JPEG images, as `[H, W, 3]` uint8 RGB."""

from typing import Any

import simplejpeg

from episodepipes.core.arrays import Array
from episodepipes.core.errors import DataError


def jpeg_shape(data: Any) -> tuple[int, int, int]:
    """The decoded shape, from the header alone."""
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, TypeError) as error:
        raise DataError(f"not a JPEG ({error})") from error
    return height, width, 3


def decode_jpeg(data: Any, out: Array | None = None) -> Array:
    """The image, decoded straight into `out` if that is given and has its shape."""
    shape = jpeg_shape(data)
    fits = out is not None and out.shape == shape
    try:
        image: Array = simplejpeg.decode_jpeg(data, buffer=out if fits else None)
    except ValueError as error:
        raise DataError(f"the JPEG is damaged ({error})") from error
    return out if out is not None and fits else image
