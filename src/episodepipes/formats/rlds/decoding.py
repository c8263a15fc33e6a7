"""From a feature's stored lists to its steps."""

import math
import zlib
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from episodepipes.extending import Array, DataError
from episodepipes.formats.common.jpeg import decode_jpeg
from episodepipes.formats.common.picture_checks import open_picture
from episodepipes.formats.common.pictures import JPEG_START
from episodepipes.formats.rlds.description import TfdsFeature
from episodepipes.formats.tables.table import objects

_LARGEST = 2**30  # bytes of a step whose shape is not declared
_DEPTH_AT = 24  # the byte of a PNG that gives the bits of a channel


def parts_of(feature: TfdsFeature) -> list[str]:
    """The entries that hold it."""
    if feature.sequences + feature.per_step > 1:
        return [f"{feature.stored}/ragged_flat_values", f"{feature.stored}/ragged_row_lengths_0"]
    if feature.shape.count(-1) > 1 and feature.encoding != "picture":
        return [f"{feature.stored}/value", f"{feature.stored}/shape"]
    return [feature.stored]


def decode_feature(feature: TfdsFeature, count: int, stored: Callable[[str], Array]) -> Array:
    """All `count` steps, as objects if their shapes may differ. `stored` gives an entry's list."""
    if feature.encoding not in ("none", "bytes", "zlib", "picture") or feature.sequences + feature.per_step > 2:
        raise DataError(f"a feature of this kind ({feature.encoding}) or nesting is not read; leave it out of keys=")
    values, *more = map(stored, parts_of(feature))
    if not more:
        rows = _rows(feature, values, None if feature.sequences else count)
        rows = rows[None] if feature.sequences else rows
    elif feature.sequences:
        flat, bounds = _rows(feature, values, None), np.concatenate([[0], more[0].cumsum()])
        if bounds[-1] != len(flat) or (more[0] < 0).any():
            raise DataError("its row lengths do not add up to its rows")
        rows = objects([flat[start:stop] for start, stop in pairwise(bounds.tolist())])
    else:
        shapes = more[0].reshape(len(values), len(feature.shape)).tolist()
        rows = objects([item(feature, data).reshape(shape) for data, shape in zip(values, shapes, strict=True)])
    if len(rows) != count:
        raise DataError(f"it has {len(rows)} steps, where the episode has {count}")
    return rows


def _rows(feature: TfdsFeature, values: Array, count: int | None) -> Array:
    if feature.encoding != "none":
        rows = [item(feature, data) for data in values]
        return np.stack(rows) if rows and -1 not in feature.shape else objects(rows)
    if feature.dtype.hasobject:
        values = objects(list(map(_text, values)))
    elif values.dtype.hasobject and len(values):
        raise DataError("it is stored as bytes, but declared as numbers")
    lead = count if count is not None and -1 in feature.shape else -1
    return values.astype(feature.dtype).reshape(lead, *feature.shape)


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def item(feature: TfdsFeature, data: bytes, out: Array | None = None) -> Array:
    """A step that is stored on its own. A JPEG is decoded into `out` if it fits."""
    if feature.encoding == "picture":
        return _picture(feature, data, out)
    if feature.encoding == "zlib":
        most = _LARGEST if -1 in feature.shape else math.prod(feature.shape) * feature.dtype.itemsize
        inflater = zlib.decompressobj()
        try:
            data = inflater.decompress(data, most + 1)
        except zlib.error as error:
            raise DataError("it does not decompress") from error
        if not inflater.eof:
            raise DataError(f"it is cut short, or decompresses to more than {most:,} bytes")
    flat = np.frombuffer(data, feature.dtype)
    return flat if feature.shape.count(-1) > 1 else flat.reshape(feature.shape)


def _picture(feature: TfdsFeature, data: bytes, out: Array | None) -> Array:
    """By its own first bytes, since files are stored unchecked. A float is the four bytes of an RGBA pixel."""
    channels = feature.shape[-1] if len(feature.shape) == 3 else 1
    if data[:3] == JPEG_START and channels == 3:
        return decode_jpeg(data, out)
    try:
        with open_picture(data, ["PNG", "JPEG"]) as image:
            if image.format == "PNG" and data[_DEPTH_AT] == 16 and not image.mode.startswith("I"):
                raise DataError("it is a PNG of several 16-bit channels, which is not read; leave it out of keys=")
            mode = "RGBA" if feature.dtype == np.float32 else {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}.get(channels)
            pixels: Any = np.array(image if image.mode.startswith("I") or mode is None else image.convert(mode))
    except DataError:
        raise
    except (OSError, ValueError, SyntaxError) as error:
        raise DataError(f"not a JPEG or PNG picture, or damaged ({error})") from error
    pixels = pixels.view("<f4") if feature.dtype == np.float32 else pixels.astype(feature.dtype, copy=False)
    return np.atleast_3d(pixels)
