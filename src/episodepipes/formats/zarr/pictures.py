"""Chunks that imagecodecs stores as pictures."""

import base64
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodepipes.extending import Array, DataError
from episodepipes.formats.common.picture_checks import MOST_PIXELS
from episodepipes.libraries import imagecodecs

PICTURES = {
    "imagecodecs_jpeg": {
        "tables": "tables",
        "header": "header",
        "colorspace_jpeg": "colorspace",
        "colorspace_data": "outcolorspace",
    },
    "imagecodecs_jpeg2k": {"planar": "planar"},
    "imagecodecs_jpegxl": {"index": "index", "keeporientation": "keeporientation"},
    "imagecodecs_png": {},
    "imagecodecs_webp": {"index": "index", "hasalpha": "hasalpha"},
}
"""For each codec, the options that decoding depends on, and the decoder's name for each."""

_MOST_CHANNELS = 4
_JPEG2K_START = b"\xff\x4f\xff\x51"
_JPEG2K_SIZES = struct.Struct(">8x4I16xH")  # right, bottom, left, top, and channels


def check_picture_chunk(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _MOST_CHANNELS * MOST_PIXELS:
        raise DataError(f"its chunks claim {list(shape)}, past the limit of {MOST_PIXELS:,} pixels for a picture")


def decode_chunk(codec: str, options: Mapping[str, Any], data: Any, shape: tuple[int, ...], most: int) -> Array:
    """Decode the picture of a chunk of `shape`. One of more than `most` bytes is refused before it is decoded."""
    arguments = {argument: options[name] for name, argument in PICTURES[codec].items() if name in options}
    for name in "tables", "header":
        if isinstance(arguments.get(name), str):
            arguments[name] = base64.b64decode(arguments[name])
    sides = tuple(size for size in shape if size != 1)
    if codec == "imagecodecs_webp" and sides[2:] == (4,):
        arguments["hasalpha"] = True  # WebP leaves out an alpha that is opaque all over
    if codec == "imagecodecs_jpeg2k":
        _check_jpeg2k(bytes(data), most)
    decode = getattr(imagecodecs, f"{codec.removeprefix('imagecodecs_')}_decode")
    picture: Array = decode(data, out=bytearray(most), **arguments)
    if codec == "imagecodecs_jpeg2k" and picture.shape != sides == (*picture.shape[2:], *picture.shape[:2]):
        return np.moveaxis(picture, -1, 0)  # the encoder guessed that the channels came first, and the decoder does not
    return picture


def _check_jpeg2k(data: bytes, most: int) -> None:
    """Check the claimed size. The other decoders do so before they decode, and this one only afterwards."""
    right, bottom, left, top, channels = _JPEG2K_SIZES.unpack_from(data, data.index(_JPEG2K_START))
    if (right - left) * (bottom - top) * channels > most:
        raise ValueError(f"it claims {right - left:,} by {bottom - top:,} pixels, more than a chunk holds")
