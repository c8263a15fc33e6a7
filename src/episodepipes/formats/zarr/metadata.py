"""What `.zarray` or `zarr.json` says of an array, in one form."""

import base64
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodepipes.extending import DataError
from episodepipes.formats.common.errors import check_claim
from episodepipes.formats.common.shapes import check_shape
from episodepipes.formats.zarr.codecs import ChunkDecoder, CodecConfig

ChunkIndex = tuple[int, ...]
_TEXT = ("string", "variable_length_utf8", "bytes", "variable_length_bytes")
_FIXED_TEXT = {"fixed_length_utf32": ("<U", 4), "null_terminated_bytes": ("S", 1)}


@dataclass(frozen=True)
class Shards:
    chunks: ChunkIndex
    """How many lie along each axis of a shard."""
    index: ChunkDecoder
    index_size: int
    at_end: bool


@dataclass(frozen=True)
class Described:
    shape: ChunkIndex
    chunk: ChunkIndex
    dtype: np.dtype[Any]
    fill: Any
    decoder: ChunkDecoder
    name_parts: tuple[tuple[str, ...], str]
    """What comes before the numbers in a chunk's name, and what stands between."""
    shards: Shards | None = None

    def name_of(self, place: ChunkIndex) -> str:
        """The name of the file at a place in the grid of chunks, or of shards."""
        prefix, separator = self.name_parts
        return separator.join([*prefix, *map(str, place)]) or "0"

    @property
    def grid(self) -> ChunkIndex:
        """How many files there are along each axis."""
        each = self.shards.chunks if self.shards else [1] * len(self.shape)
        return tuple(-(-size // (part * count)) for size, part, count in zip(self.shape, self.chunk, each, strict=True))


def parse_array(text: dict[str, Any], max_bytes: int) -> Described:
    found = _second(text) if text["zarr_format"] == 2 else _third(text)
    if found.dtype.kind not in "biufcSUOMm":
        raise DataError(f"it is of {found.dtype}, which is not read; leave it out of keys=")
    grids = [found.chunk, found.shards.chunks] if found.shards else [found.chunk]
    for sizes in grids:
        if len(sizes) != len(found.shape) or min(sizes, default=1) < 1:
            raise ValueError("its chunks do not fit its shape")
    _, separator = found.name_parts
    if separator not in (".", "/"):
        raise ValueError("its separator is neither a dot nor a slash")
    check_shape(found.shape, 2**48)
    across = (-(-size // part) * part for size, part in zip(found.shape[1:], found.chunk[1:], strict=True))
    check_claim(math.prod([*found.chunk[:1], *across]) * found.dtype.itemsize, max_bytes)
    return found


def _place(numbers: list[Any]) -> ChunkIndex:
    return tuple(map(int, numbers))


def _second(text: dict[str, Any]) -> Described:
    listed = filter(None, [text["compressor"], *reversed(text.get("filters") or [])])
    codecs = [CodecConfig(codec["id"], codec) for codec in listed]
    chunk, dtype = _place(text["chunks"]), np.dtype(text["dtype"] if isinstance(text["dtype"], str) else "V1")
    order = list(range(len(chunk)))[:: -1 if text["order"] == "F" else 1]
    decoder, names = ChunkDecoder(codecs, chunk, dtype, order), ((), text.get("dimension_separator") or ".")
    return Described(_place(text["shape"]), chunk, dtype, _fill(text["fill_value"], dtype), decoder, names)


def _third(text: dict[str, Any]) -> Described:
    grid, keys = text["chunk_grid"], _codec(text["chunk_key_encoding"])
    if grid["name"] != "regular" or text.get("storage_transformers"):
        raise DataError("it has an irregular grid or a storage transformer, which is not read; leave it out of keys=")
    chunk, dtype = _place(grid["configuration"]["chunk_shape"]), _dtype(_codec(text["data_type"]))
    codecs, shards = list(map(_codec, text["codecs"])), None
    if [codec.name for codec in codecs] == ["sharding_indexed"]:
        options = codecs[0].options
        inner, for_index = _place(options["chunk_shape"]), list(map(_codec, options["index_codecs"]))
        counts = tuple(size // part for size, part in zip(chunk, inner, strict=True))
        size = 16 * math.prod(counts) + 4 * sum(codec.name == "crc32c" for codec in for_index)
        index = _decoder(for_index, (*counts, 2), np.dtype("<u8"))
        shards = Shards(counts, index, size, options.get("index_location", "end") == "end")
        chunk, codecs = inner, list(map(_codec, options["codecs"]))
    prefix, separator = (("c",), "/") if keys.name == "default" else ((), ".")
    names = prefix, keys.options.get("separator", separator)
    fill = _fill(text["fill_value"], dtype)
    return Described(_place(text["shape"]), chunk, dtype, fill, _decoder(codecs, chunk, dtype), names, shards)


def _codec(text: str | dict[str, Any]) -> CodecConfig:
    if isinstance(text, str):
        return CodecConfig(text, {})
    return CodecConfig(text["name"].removeprefix("numcodecs."), text.get("configuration") or {})


def _dtype(kind: CodecConfig) -> np.dtype[Any]:
    if kind.name in _FIXED_TEXT:
        code, size = _FIXED_TEXT[kind.name]
        return np.dtype(f"{code}{kind.options['length_bytes'] // size}")
    return np.dtype(object if kind.name in _TEXT else kind.name)


def _decoder(codecs: list[CodecConfig], chunk: ChunkIndex, dtype: np.dtype[Any]) -> ChunkDecoder:
    order = list(range(len(chunk)))
    for name, options in codecs:
        if name == "transpose":
            order = [order[axis] for axis in options["order"]]
        elif name == "bytes" and options.get("endian") == "big":
            dtype = dtype.newbyteorder(">")
    return ChunkDecoder(
        [codec for codec in codecs[::-1] if codec.name not in ("transpose", "bytes")], chunk, dtype, order
    )


def _fill(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        return value or ""
    if value is None:
        return np.zeros((), dtype)
    if dtype.kind == "S":
        return base64.b64decode(value)
    if dtype.kind == "f" and str(value).startswith("0x"):
        return np.frombuffer(bytes.fromhex(value[2:]), dtype.newbyteorder(">"))[0]
    return np.array(complex(*map(float, value)) if isinstance(value, list) else value, dtype)
