"""What is checked of a picture before it is decoded."""

import io
import struct
from collections.abc import Sequence
from typing import Any

from episodepipes.extending import DataError
from episodepipes.libraries import Image, deflate

MOST_PIXELS = 2**26  # twice an 8K frame, and below the size at which Pillow warns
_PNG_CHUNK = struct.Struct(">I4s")  # size and kind
_PNG_SIGNATURE_SIZE = 8


def check_pixels(height: int, width: int) -> None:
    """Refuse a size that a few bytes of header can claim, and for which a decoder would take gigabytes."""
    if height * width > MOST_PIXELS:
        raise DataError(f"it claims {width:,} by {height:,} pixels, past the limit of {MOST_PIXELS:,} for a picture")


def open_picture(data: Any, formats: Sequence[str]) -> Any:
    """Give Pillow's image, not yet decoded, once its size and any checksums are checked."""
    try:
        image = Image.open(io.BytesIO(data), formats=list(formats))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DataError(f"it claims more pixels than the limit for a picture ({error})") from error
    check_pixels(image.height, image.width)
    if image.format == "PNG":
        _check_png(memoryview(data).cast("B"))
    return image


def _check_png(data: memoryview) -> None:
    """Check the chunks of pixels, whose checksums Pillow passes over."""
    start = _PNG_SIGNATURE_SIZE
    while start + _PNG_CHUNK.size <= len(data):
        size, kind = _PNG_CHUNK.unpack_from(data, start)
        if kind == b"IEND":
            return
        stop = start + _PNG_CHUNK.size + size
        if kind == b"IDAT" and deflate.crc32(data[start + 4 : stop]) != int.from_bytes(data[stop : stop + 4]):
            raise DataError("the PNG is damaged: a checksum is wrong")
        start = stop + 4
