"""JPEG images, as `[H, W, 3]` uint8 RGB.

simplejpeg is the faster, but has no wheel for the newest Python. Pillow gives the same pixels where it is absent.
"""

import io
from importlib.util import find_spec
from typing import Any

import numpy as np

from episodepipes.extending import Array, DataError
from episodepipes.formats.common.picture_checks import check_pixels, open_picture
from episodepipes.libraries import Image, simplejpeg

_WITH_PILLOW = find_spec("simplejpeg") is None
_BAD_INPUT = ValueError, TypeError, OSError


def jpeg_shape(data: Any) -> tuple[int, int, int]:
    """The decoded shape, from the header alone."""
    return (*_header(data)[:2], 3)


def is_grey(data: Any) -> bool:
    """Whether the JPEG stores one channel, which decoding repeats."""
    return _header(data)[2]


def _header(data: Any) -> tuple[int, int, bool]:
    try:
        if _WITH_PILLOW:
            image = open_picture(data, ["JPEG"])
            return image.height, image.width, image.mode == "L"
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except DataError:
        raise
    except _BAD_INPUT as error:
        raise DataError(f"not a JPEG ({error})") from error
    check_pixels(height, width)
    return height, width, colours == "Gray"


def decode_jpeg(data: Any, out: Array | None = None) -> Array:
    """Decode a JPEG. If the picture has the shape of `out`, it is written into that, which is returned."""
    image: Array
    try:
        if _WITH_PILLOW:
            image = np.array(open_picture(data, ["JPEG"]).convert("RGB"))
        else:
            buffer = np.empty(jpeg_shape(data), np.uint8) if out is None else out  # a larger picture is refused
            image = simplejpeg.decode_jpeg(data, buffer=buffer)
    except _BAD_INPUT as error:
        if jpeg_shape(data) and out is not None:  # it may only be too large
            return decode_jpeg(data)
        raise DataError(f"the JPEG is damaged ({error})") from error
    if out is None or image.shape != out.shape:
        return image
    if _WITH_PILLOW:
        out[...] = image
    return out


def encode_jpeg(image: Array, quality: int = 75) -> bytes:
    """Encode a picture with the settings that torchvision and Pillow have by default."""
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise ValueError(f"a JPEG is made from uint8 [H, W, 3], not {image.dtype} {list(image.shape)}")
    if _WITH_PILLOW:
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=quality)
        return file.getvalue()
    data: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality, colorsubsampling="420", fastdct=False)
    return data
