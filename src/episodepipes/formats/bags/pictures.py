"""Raw and compressed pictures, from the fields of their messages."""

import base64
import re
import struct
from typing import Any

import numpy as np

from episodepipes.extending import Array, DataError
from episodepipes.formats.bags.fields import Fields
from episodepipes.formats.common.picture_checks import check_pixels
from episodepipes.formats.common.pictures import JPEG_START, decode_picture
from episodepipes.formats.video import versions
from episodepipes.libraries import av

_PICTURE = re.compile(r"jpe?g|png|tiff|webp|depth|h\.?26[45]|hevc|av1|vp9", re.IGNORECASE)
_COLOURS = re.compile(r"(rgb|bgr|mono)(a?)(8|16)")
_OF_OPENCV = re.compile(r"(8|16|32|64)([USF])C([1-4])")
_CONVERTED = {
    **{f"bayer_{order}8": f"bayer_{order}8" for order in ("rggb", "bggr", "gbrg", "grbg")},
    **dict.fromkeys(["yuv422_yuy2", "yuyv"], "yuyv422"),
    **dict.fromkeys(["yuv422", "uyvy"], "uyvy422"),
}
"""FFmpeg's names for the encodings that it makes RGB of."""
_DEPTH_HEADER = struct.Struct("<4xff")  # the two terms by which inverse depth was quantised
_LONGEST_HEADER = 512  # bytes
_UNITS = {"16UC1": "mm", "32FC1": "m"}


def find_format(kind: str, fields: Fields) -> str | None:
    """The encoding or the format that a message names, if it is a picture or a frame of video."""
    name = next((fields[key].flat[0] for key in ("format", "encoding") if key in fields and fields[key].size), None)
    if "data" not in fields or not isinstance(name, str):
        return None
    return (
        name if is_raw(fields) or _PICTURE.search(name) or kind.endswith(("Image", "Video", "FFMPEGPacket")) else None
    )


def is_raw(fields: Fields) -> bool:
    return fields.keys() >= {"encoding", "width", "height", "step"}


def find_depth_unit(format: str) -> str | None:
    """ROS has depth in two encodings, which a compressed picture names first."""
    return _UNITS.get(format.partition(";")[0].strip())


def content_of(fields: Fields, place: int = 0) -> Any:
    """The bytes of one message's picture, which JSON has in base64."""
    data = fields["data"][place]
    return base64.b64decode(data) if isinstance(data, str) else data.astype(np.uint8, copy=False).data


def find_jpeg(payload: bytes) -> memoryview | None:
    """The JPEG that ends a ROS message, after its length. Decoding the message costs a tenth of the picture."""
    start = payload.find(JPEG_START, 4, _LONGEST_HEADER)
    stop = start + int.from_bytes(payload[start - 4 : start], "little")
    return memoryview(payload)[start:stop] if start > 0 and 0 <= len(payload) - stop < 4 else None


def decode_message(fields: Fields, out: Array | None = None) -> Array:
    """One message's picture as `[H, W, C]`, with colours in RGB. It may be written into `out`."""
    data = content_of(fields)
    if is_raw(fields):
        height, width, step = (int(fields[key][0]) for key in ("height", "width", "step"))
        order = ">" if "is_bigendian" in fields and fields["is_bigendian"][0] else "<"
        return _decode_raw(data, fields["encoding"][0], height, width, step, order)
    if "compressedDepth" not in (format := fields["format"][0]):
        return decode_picture(data, out)
    if format.endswith("rvl"):
        raise DataError("its depth is compressed with RVL, which cannot be read; record it with the format png")
    depth = decode_picture(data if bytes(data[:4]) == b"\x89PNG" else data[_DEPTH_HEADER.size :])
    if find_depth_unit(format) != "m":
        return depth.astype(np.uint16, copy=False)
    scale, offset = _DEPTH_HEADER.unpack_from(data)
    with np.errstate(all="ignore"):
        return np.where(depth > 0, scale / (depth.astype(np.float32) - offset), np.nan).astype(np.float32)


def _decode_raw(data: Any, encoding: str, height: int, width: int, step: int, order: str) -> Array:
    chosen = slice(None)
    if match := _COLOURS.fullmatch(encoding):
        dtype, channels = f"u{int(match[3]) // 8}", 1 if match[1] == "mono" else 3 + len(match[2])
        chosen = slice(2, None, -1) if match[1] == "bgr" else slice(3)
    elif match := _OF_OPENCV.fullmatch(encoding):
        dtype, channels = f"{match[2].lower().replace('s', 'i')}{int(match[1]) // 8}", int(match[3])
    elif encoding in _CONVERTED:
        dtype, channels = "u1", 1 if encoding.startswith("bayer") else 2
    else:
        raise DataError(f'its pictures have the encoding "{encoding[:40]}", which cannot be read')
    check_pixels(height, width)
    size = width * channels * np.dtype(dtype).itemsize
    if min(height, width) < 1 or (step := step or size) < size or len(data) < height * step:
        raise DataError(f"{len(data):,} bytes are no picture of {width} by {height} pixels in {encoding}")
    lines = np.frombuffer(data, np.uint8, height * step).reshape(height, step)[:, :size]
    if encoding in _CONVERTED:
        return _convert_to_rgb(lines, _CONVERTED[encoding], width)
    return lines.view(order + dtype).reshape(height, width, channels)[..., chosen].astype(dtype, copy=False)


def _convert_to_rgb(lines: Array, format: str, width: int) -> Array:
    if width % 2 or (format.startswith("bayer") and len(lines) % 2):
        raise DataError(f"a picture in {format} cannot have an odd side")
    frame = av.VideoFrame(width, len(lines), format)
    plane: Any = frame.planes[0]
    np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: len(lines), : lines.shape[1]] = lines
    return frame.reformat(format="rgb24", **versions.reformat_options(rounded=True)).to_ndarray()
