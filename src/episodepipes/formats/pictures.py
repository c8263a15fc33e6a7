"""Columns that store each step as an encoded picture."""

import io
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.column import Column, Needs
from episodepipes.core.errors import DataError
from episodepipes.core.libraries import Image
from episodepipes.formats.jpeg import decode_jpeg, is_grey

JPEG_START = b"\xff\xd8\xff"


def decode_picture(data: Any, out: Array | None = None) -> Array:
    """`[H, W, 3]` uint8 RGB, or `[H, W, 1]` for a PNG or TIFF of one channel, which may be depth in 16 bits."""
    if bytes(data[:3]) == JPEG_START:
        return decode_jpeg(data, out)
    try:
        with Image.open(io.BytesIO(data), formats=["PNG", "TIFF", "WEBP"]) as image:
            single = image.mode in ("L", "I;16", "I", "F")
            return np.asarray(image)[..., None] if single else np.asarray(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"not a JPEG, PNG, TIFF or WebP picture, or damaged ({error})") from error


class Pictures(Column):
    """Decodes the rows of another column. With `swapped`, red and blue change places.

    `grey` is what follows height and width in the shape of a JPEG that stores one channel.
    """

    def __init__(self, rows: Column, label: str, *, swapped: bool = False, grey: tuple[int, ...] = (3,)) -> None:
        self._rows, self._label, self._swapped, self._length_ = rows, label, swapped, len(rows)
        self._grey, self._key_ = grey, ("pictures", rows._key_, swapped, grey)
        self._found: Layout | None = None

    def _layout_(self) -> Layout:
        if self._found is None:
            self._found = layout_of(self._decoded(self._rows[0], 0)[None])
        return self._found

    def _needs_(self, start: int, stop: int) -> Needs:
        return self._rows._needs_(start, stop)

    def _decoded(self, data: Any, step: int, out: Array | None = None) -> Array:
        try:
            if data is None:
                raise DataError("the picture is not stored in the file")
            if self._grey != (3,) and bytes(data[:3]) == JPEG_START and is_grey(data):
                picture = decode_jpeg(data)[..., 0]
                return picture.reshape(picture.shape + self._grey)
            return decode_picture(data, out)
        except DataError as error:
            raise DataError(f"{self._label}, step {step}: {error}.") from error.__cause__

    def read(self, steps: Ints, out: Array) -> None:
        for step, data, target in zip(steps.tolist(), self._rows._take_(steps), out, strict=True):
            picture = self._decoded(data, step, None if self._swapped or out.dtype != np.uint8 else target)
            if (layout := layout_of(picture[None])) != self._layout_():
                raise DataError(f"{self._label}, step {step}: it is {layout}, where the first is {self._layout_()}.")
            if picture is not target:
                target[...] = picture[..., ::-1] if self._swapped and picture.ndim == 3 else picture
