"""Columns that store each step as an encoded picture."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    Ints,
    Layout,
    Meaning,
    Schema,
    Session,
    layout_of,
)
from episodepipes.formats.common.jpeg import decode_jpeg, is_grey
from episodepipes.formats.common.picture_checks import open_picture

JPEG_START = b"\xff\xd8\xff"
_PNG_START = b"\x89PNG\r\n\x1a\n"
SMALLEST_JPEG = 100  # bytes

_DECODED = Meaning(channels="last")


def is_encoded_picture(row: Any) -> bool:
    """Whether a row of bytes is a JPEG or a PNG."""
    if not isinstance(row, bytes) and getattr(row, "dtype", None) != np.uint8:
        return False
    return bytes(row[:8]) == _PNG_START or (bytes(row[:3]) == JPEG_START and len(row) >= SMALLEST_JPEG)


def decode_picture(data: Any, out: Array | None = None) -> Array:
    """`[H, W, 3]` uint8 RGB, or `[H, W, 1]` for a PNG or TIFF of one channel, which may be depth in 16 bits."""
    if bytes(data[:3]) == JPEG_START:
        return decode_jpeg(data, out)
    try:
        with open_picture(data, ["PNG", "TIFF", "WEBP"]) as image:
            if image.mode in ("L", "I;16", "I", "F"):
                return np.asarray(image)[..., None]
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except DataError:
        raise
    except (OSError, ValueError, SyntaxError) as error:
        raise DataError(f"not a JPEG, PNG, TIFF or WebP picture, or damaged ({error})") from error


def declare_pictures(keys: Iterable[str]) -> Schema:
    """The schema of keys that are decoded from pictures or video. Their names tell colour from depth."""
    return Schema.of(dict.fromkeys(keys, _DECODED))


class Pictures(EncodedColumn):
    """Decodes the rows of another column. With `swapped`, red and blue change places.

    `grey` is what follows height and width in the shape of a JPEG that stores one channel.
    """

    unit = "step"

    def __init__(self, rows: Column, label: str, *, swapped: bool = False, grey: tuple[int, ...] = (3,)) -> None:
        super().__init__(len(rows), identity=(rows, swapped, grey), blocks=1)
        self._rows, self._label, self._swapped, self._grey = rows, label, swapped, grey

    def layout(self) -> Layout:
        return layout_of(self._decode_step(self._rows[0], 0)[None])

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(self._rows, rows[0], rows[-1] + 1)]

    def _decode_step(self, data: Any, step: int, out: Array | None = None) -> Array:
        try:
            if data is None:
                raise DataError("the picture is not stored in the file")
            if self._grey != (3,) and bytes(data[:3]) == JPEG_START and is_grey(data):
                picture = decode_jpeg(data)[..., 0]
                return picture.reshape(picture.shape + self._grey)
            return decode_picture(data, out)
        except DataError as error:
            raise DataError(f"{self._label}, step {step}: {error}.") from error.__cause__

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        for step, data, target in zip(rows.tolist(), self._rows[rows], out, strict=True):
            picture = self._decode_step(data, step, None if self._swapped or out.dtype != np.uint8 else target)
            if (layout := layout_of(picture[None])) != layout_of(out):
                raise DataError(f"{self._label}, step {step}: it is {layout}, where the first is {layout_of(out)}.")
            if picture is not target:
                target[...] = picture[..., ::-1] if self._swapped and picture.ndim == 3 else picture
