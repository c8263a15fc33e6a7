"""How steps are laid out in a file of the disk cache or a sidecar. Every byte that is served has passed a checksum.

Sidecars outlive releases, so a change to a form needs a new version of theirs.
"""

import io
import json
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy

from episodepipes.base.errors import at_least, one_of
from episodepipes.core.arrays import Array, Ints, Layout, copy_steps, layout_of
from episodepipes.core.dtypes import is_bfloat16, name_dtype
from episodepipes.core.schema import Meaning
from episodepipes.libraries import deflate, pa

_CHECKSUM = struct.Struct("<I")
_PAGE = 1024  # bytes of small steps that share a checksum
_BOUNDS_AT = 256  # in a file of encoded steps, after the header


class Form(ABC):
    """A way to store a piece. Its `repr` is part of the names of its entries."""

    lossy = False

    def encode_steps(self, values: Array) -> Array:
        """The steps as they are stored. Those of several calls may be joined."""
        return values

    @abstractmethod
    def lay_out(self, encoded: Array) -> list[Any]:
        """The bytes of a piece of encoded steps, in parts."""

    def content(self, values: Array) -> list[Any]:
        return self.lay_out(self.encode_steps(values))

    @abstractmethod
    def copy_steps(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        """Read some steps of a piece of `count`. False if the entry is not such a piece, or is damaged there."""

    def locate(self, count: int, layout: Layout, steps: range) -> list[tuple[int, int]]:
        """The ranges of bytes that `copy_steps` will read, as far as they are known beforehand."""
        return []

    def read_layout(self, entry: IO[bytes]) -> Layout | None:
        """The layout of a piece's steps, if the entry holds that undamaged."""
        return None

    def degrade(self, values: Array) -> None:  # noqa: B027
        """Make steps what they would be after storing them."""


@dataclass(frozen=True)
class Plain(Form):
    """An npy file, followed by checksums. It is read with few calls, as each hands the GIL to another worker.

    The steps lie in pages of one large step or several small ones. Checksum i is the CRC-32 of the pages before page i,
    so a run of pages is checked in one call. It is stored XOR the header's, so that the header need not be read.
    """

    def lay_out(self, encoded: Array) -> list[Any]:
        (header, seal), data = _write_header(len(encoded), layout_of(encoded)), _bytes_of(encoded)
        page_size = _steps_in_page(step_size := encoded[:1].nbytes) * step_size
        pages = (data[start : start + page_size] for start in range(0, len(data), page_size))
        checksums = accumulate(pages, lambda crc, page: deflate.crc32(page, crc), initial=0)
        return [header, data, np.fromiter((crc ^ seal for crc in checksums), "<u4").tobytes()]

    def locate(self, count: int, layout: Layout, steps: range) -> list[tuple[int, int]]:
        start, size, per_page = len(_write_header(count, layout)[0]), layout.nbytes, _steps_in_page(layout.nbytes)
        table = start + count * size + _CHECKSUM.size * (steps.start // per_page)
        data = start + steps.start * size, start + steps.stop * size
        return [data, (table, table + _CHECKSUM.size * (len(steps) // per_page + 1))]

    def read_layout(self, entry: IO[bytes]) -> Layout | None:
        with suppress(Exception):  # NumPy raises all sorts of errors on a damaged header
            (count, *shape), _, dtype = _parse_header(entry.read(int.from_bytes(entry.read(10)[8:], "little")))
            header, seal = _write_header(count, layout := Layout(tuple(shape), dtype))
            entry.seek(len(header) + count * layout.nbytes)
            if entry.read(_CHECKSUM.size) == _CHECKSUM.pack(seal):
                return layout
        return None

    def copy_steps(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        header, seal = _write_header(count, layout_of(out))
        per_page = _steps_in_page(step_size := out[:1].nbytes)
        lowest, highest = steps.item(0) // per_page, steps.item(-1) // per_page
        table = memoryview(bytearray(_CHECKSUM.size * (highest + 2 - lowest)))
        if not _read_at(entry, len(header) + count * step_size + _CHECKSUM.size * lowest, table):
            return False
        checksums = table.cast("I")

        def read_pages(first: int, stop: int, target: Array) -> bool:
            whole = _read_at(entry, len(header) + first * per_page * step_size, data := _bytes_of(target))
            return whole and deflate.crc32(data, checksums[first - lowest] ^ seal) == checksums[stop - lowest] ^ seal

        pages = steps // per_page
        gaps = [] if steps.item(-1) - steps.item(0) < len(steps) else (np.flatnonzero(np.diff(pages) > 1) + 1).tolist()
        for begin, end in pairwise([0, *gaps, len(steps)]):
            first, stop = pages.item(begin), pages.item(end - 1) + 1
            if per_page == 1:
                if not read_pages(first, stop, out[begin:end]):
                    return False
                continue
            rows = np.empty((min(stop * per_page, count) - first * per_page, *out.shape[1:]), out.dtype)
            if not read_pages(first, stop, rows):
                return False
            copy_steps(rows, steps[begin:end] - first * per_page, out[begin:end])
        return True


def _steps_in_page(step_size: int) -> int:
    return max(_PAGE // step_size, 1)


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


@lru_cache(maxsize=4096)
def _write_header(count: int, layout: Layout) -> tuple[bytes, int]:
    """An npy header and its checksum. NumPy's own has other padding in each release, and no name for bfloat16."""
    dtype = np.dtype("<u2") if is_bfloat16(layout.dtype) else layout.dtype
    shape = tuple(map(int, (count, *layout.shape)))
    text = ascii({"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}).encode()
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    header = npy.magic(1, 0) + len(text).to_bytes(2, "little") + text
    return header, deflate.crc32(header + name_dtype(layout.dtype).encode())


@lru_cache(maxsize=4096)  # parsing costs more than reading, and a dataset has few distinct headers
def _parse_header(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return npy.read_array_header_1_0(io.BytesIO(len(text).to_bytes(2, "little") + text))


def _read_at(entry: IO[bytes], place: int, target: memoryview) -> bool:
    """Fill `target` from this place in the entry. False if the entry ends before that."""
    while len(target):
        if isinstance(entry, io.FileIO) and hasattr(os, "preadv"):
            size = os.preadv(entry.fileno(), [target], place)
        else:  # Windows and stores need two calls
            entry.seek(place)
            size = cast(io.RawIOBase, entry).readinto(target) or 0
        if not size:
            return False
        place, target = place + size, target[size:]
    return True


class _Packed(Form):
    """A safetensors file. "data" has each step encoded alone, and "bounds" where each starts and the last ends.

    A step ends with its CRC-32, which starts from its number, so that a wrong bound cannot give another step.
    """

    @abstractmethod
    def _encode(self, step: Array) -> bytes: ...

    @abstractmethod
    def _decode(self, data: bytes | memoryview, out: Array) -> None: ...

    def encode_steps(self, values: Array) -> Array:
        return np.fromiter(map(self._encode, values), object, len(values))

    def lay_out(self, encoded: Array) -> list[Any]:
        steps = [data + _CHECKSUM.pack(deflate.crc32(data, step)) for step, data in enumerate(encoded)]
        bounds = np.cumsum([0, *map(len, steps)], dtype=np.int64)
        start, size = bounds.nbytes, int(bounds[-1])
        header = {
            "bounds": {"dtype": "I64", "shape": bounds.shape, "data_offsets": [0, start]},
            "data": {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]},
        }
        text = json.dumps(header).encode().ljust(_BOUNDS_AT - 8)
        return [len(text).to_bytes(8, "little") + text, bounds.tobytes(), *steps]

    def copy_steps(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        table = memoryview(bytearray(8 * (steps.item(-1) + 2 - (lowest := steps.item(0)))))
        if not _read_at(entry, _BOUNDS_AT + 8 * lowest, table):
            return False
        bounds, data_at = table.cast("q"), _BOUNDS_AT + 8 * (count + 1)
        for step, target in zip(steps.tolist(), out, strict=True):
            start, stop = bounds[step - lowest], bounds[step - lowest + 1]
            if not (0 <= start < 2**48 and _CHECKSUM.size < stop - start < 4 * target.nbytes + 2**16):
                return False
            if not _read_at(entry, data_at + start, stored := memoryview(bytearray(stop - start))):
                return False
            data, checksum = stored[: -_CHECKSUM.size], stored[-_CHECKSUM.size :]
            if checksum != _CHECKSUM.pack(deflate.crc32(data, step)):
                return False
            self._decode(data, target)
        return True


@dataclass(frozen=True)
class Jpeg(_Packed):
    """For pictures of three colours in bytes, whose `channels` are axis -1 or -3."""

    quality: int
    channels: int
    encode: Callable[[Array, int], bytes] = field(repr=False)
    decode: Callable[[Any, Array | None], Array] = field(repr=False)

    lossy = True

    def _upright(self, step: Array) -> Array:
        return step if self.channels == -1 else step.transpose(1, 2, 0)

    def _encode(self, step: Array) -> bytes:
        return self.encode(self._upright(step), self.quality)

    def _decode(self, data: bytes | memoryview, out: Array) -> None:
        out = self._upright(out)
        if (picture := self.decode(data, out if out.flags.c_contiguous else None)) is not out:
            out[...] = picture

    def degrade(self, values: Array) -> None:
        for step in values:
            self._decode(self._encode(step), step)


@dataclass(frozen=True)
class Zstd(_Packed):
    """Each row of pixels is stored as its difference from the row above, which compresses far better."""

    channels: int
    """Their axis: -1 or -3."""

    def _encode(self, step: Array) -> bytes:
        rows = self._rows(step := step.copy())
        rows[1:] -= rows[:-1]
        data: bytes = pa.compress(step, "zstd", asbytes=True)
        return data

    def _decode(self, data: bytes | memoryview, out: Array) -> None:
        stored = np.frombuffer(pa.decompress(data, out.nbytes, "zstd"), out.dtype).reshape(out.shape)
        np.cumsum(self._rows(stored), 0, out.dtype, self._rows(out))

    def _rows(self, step: Array) -> Array:
        return step if self.channels == -1 else step.swapaxes(0, 1)


@dataclass(frozen=True)
class CodecChoice:
    """The arguments `codec` and `quality` of a stage, with the functions that code JPEG."""

    name: str | None
    quality: int
    encode: Callable[[Array, int], bytes]
    decode: Callable[[Any, Array | None], Array]

    def __post_init__(self) -> None:
        one_of((None, "jpeg", "zstd"), codec=self.name)
        at_least(1, quality=self.quality)
        if self.quality > 100:
            raise ValueError(f"quality is at most 100, not {self.quality}.")

    def choose_form(self, meaning: Meaning, layout: Layout) -> tuple[str | None, int]:
        """The arguments of `make_form`. Only pictures are worth a codec, and JPEG takes only RGB in bytes."""
        shape, dtype = layout
        if self.name is None or not meaning.is_image or len(shape) != 3 or dtype.kind not in "iu":
            return None, 0
        channels = -3 if meaning.channels == "first" else -1
        is_rgb = meaning.kind == "picture" and dtype == np.uint8 and shape[channels] == 3
        return self.name if is_rgb else "zstd", channels

    def make_form(self, name: str | None, channels: int) -> Form:
        if name == "jpeg":
            return Jpeg(self.quality, channels, self.encode, self.decode)
        return Zstd(channels) if name == "zstd" else Plain()
