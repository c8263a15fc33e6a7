"""Decoding one chunk. Only the codecs that are listed here are built, since others can run a file's code."""

import bz2
import lzma
import math
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Array, DataError, PipeError, quoted
from episodepipes.formats.zarr.pictures import PICTURES, check_picture_chunk, decode_chunk
from episodepipes.libraries import google_crc32c, numcodecs, pa

_MOST_TEXT = 2**30  # bytes in a chunk


class CodecConfig(NamedTuple):
    name: str
    options: Mapping[str, Any]


def _number(data: Any, start: int, size: int) -> int:
    return int.from_bytes(data[start : start + size], "little")


def _blosc(data: Any, most: int) -> Any:
    if len(data) < 16 or _number(data, 12, 4) != len(data):  # which Blosc takes on trust
        raise ValueError("its size is not the one in its header")
    _check_size(_number(data, 4, 4), most)
    return numcodecs.Blosc().decode(data)


def _lz4(data: Any, most: int) -> Any:
    _check_size(_number(data, 0, 4), most)
    return numcodecs.LZ4().decode(data)


def _zstd(data: Any, most: int) -> Any:
    """As a stream, since a frame need not say how long it is."""
    with pa.CompressedInputStream(pa.BufferReader(data), "zstd") as stream:
        found = stream.read_buffer(most + 1)
    _check_size(len(found), most)
    return memoryview(found).cast("B")


def _decompress_stream(make: Callable[[], Any], data: Any, most: int) -> Any:
    found = (stream := make()).decompress(data, most + 1)
    _check_size(len(found), most)
    if not stream.eof:
        raise ValueError("it is cut short")
    return found


def _crc32c(data: Any, most: int) -> Any:
    if google_crc32c.value(body := bytes(data[:-4])) != _number(data, len(data) - 4, 4):
        raise ValueError("its checksum is wrong")
    return body


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"it decodes to more than {most:,} bytes")


def _texts(data: Any, count: int, name: str) -> Array:
    if _number(data, 0, 4) != count or 4 * count >= len(data):
        raise ValueError(f"it does not hold {count} strings")
    found, at = np.empty(count, object), 4
    for place in range(count):
        start, at = at + 4, at + 4 + _number(data, at, 4)
        found[place] = str(data[start:at], "utf-8") if name == "vlen-utf8" else bytes(data[start:at])
    if at != len(data):
        raise ValueError("its strings do not fill it")
    return found


_BYTES: dict[str, Callable[[Any, int], Any]] = {
    "blosc": _blosc,
    "zstd": _zstd,
    "lz4": _lz4,
    "zlib": partial(_decompress_stream, zlib.decompressobj),
    "gzip": partial(_decompress_stream, partial(zlib.decompressobj, 31)),
    "bz2": partial(_decompress_stream, bz2.BZ2Decompressor),
    "lzma": partial(_decompress_stream, partial(lzma.LZMADecompressor, memlimit=2**30)),
    "crc32c": _crc32c,
}
_FILTERS = ("adler32", "astype", "crc32", "delta", "fixedscaleoffset", "fletcher32", "packbits", "quantize", "shuffle")
_TYPES = ("dtype", "astype", "encode_dtype", "decode_dtype")  # among the options of a filter
_TEXTS = ("vlen-bytes", "vlen-utf8")
_ALLOWED = (*_BYTES, *_FILTERS, *PICTURES, *_TEXTS, "bitround")  # the last changes nothing when decoding


class ChunkDecoder:
    """`codecs` are in the order of decoding. What they give has its axes in `order`."""

    def __init__(
        self, codecs: list[CodecConfig], shape: tuple[int, ...], dtype: np.dtype[Any], order: list[int]
    ) -> None:
        if refused := [codec.name for codec in codecs if codec.name not in _ALLOWED]:
            raise DataError(
                f"it needs the codec {quoted(refused)}, and those that are safe and read are {quoted(_ALLOWED, 30)}; "
                "leave it out of keys="
            )
        if dtype.hasobject != any(codec.name in _TEXTS for codec in codecs):
            raise DataError("it holds objects other than text; leave it out of keys=")
        if any(np.dtype(codec.options.get(name) or "u1").kind not in "biuf" for codec in codecs for name in _TYPES):
            raise DataError("one of its filters is not of numbers")
        if any(codec.name in PICTURES for codec in codecs):
            check_picture_chunk(shape)
        self._codecs, self._dtype, self._back = codecs, dtype, np.argsort(order).tolist()
        self._stored = tuple(shape[axis] for axis in order)
        self._count = math.prod(shape)
        self.holds_bytes = dtype.kind == "S" or any(codec.name == "vlen-bytes" for codec in codecs)
        self.only_blosc = [codec.name for codec in codecs] == ["blosc"] and order == sorted(order) and dtype.isnative
        self.is_quick = self.only_blosc and codecs[0].options.get("cname") in ("lz4", "lz4hc", "blosclz")
        widest = 16 if any(codec.name in _FILTERS for codec in codecs) else dtype.itemsize
        self._most = _MOST_TEXT if dtype.hasobject else self._count * max(widest, dtype.itemsize) * 101 // 100 + 1024

    def __call__(self, data: Any) -> Array:
        try:
            for codec in self._codecs:
                data = self._undo_codec(codec, data)
            flat = data if self._dtype.hasobject else np.frombuffer(data, self._dtype)
            return flat.reshape(self._stored).transpose(self._back)
        except (PipeError, MemoryError):
            raise
        except Exception as error:  # each library has errors of its own
            raise DataError(f"it is damaged ({error})") from error

    def _undo_codec(self, codec: CodecConfig, data: Any) -> Any:
        if codec.name == "lzma" and codec.options.get("format") == lzma.FORMAT_RAW:  # which has no header
            raw = partial(lzma.LZMADecompressor, lzma.FORMAT_RAW, filters=codec.options["filters"])
            return _decompress_stream(raw, data, self._most)
        if codec.name == "crc32c" and codec.options.get("location") == "start":
            return _crc32c(b"".join([data[4:], data[:4]]), self._most)
        if codec.name in _BYTES:
            return _BYTES[codec.name](data, self._most)
        if codec.name in _TEXTS:
            return _texts(data, self._count, codec.name)
        if codec.name in _FILTERS:
            return memoryview(numcodecs.get_codec({**codec.options, "id": codec.name}).decode(data)).cast("B")
        if codec.name in PICTURES:
            picture = decode_chunk(codec.name, codec.options, data, self._stored, self._most)
            dtype = self._dtype if codec is self._codecs[-1] else None  # a filter takes the picture's own numbers
            return np.ascontiguousarray(picture, dtype).data.cast("B")
        return data
