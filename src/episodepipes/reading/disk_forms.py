"""How a piece of a column is laid out in the disk cache. Every byte that is served has passed a checksum."""

import io
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import IO, Any, NamedTuple, cast

import numpy as np
from numpy.lib import format as npy

from episodepipes.core.arrays import Array, Ints, Layout, copy_steps
from episodepipes.libraries import deflate, pa

_CHECKSUM = struct.Struct("=I")
_START = 10_016  # bytes that are read first: the longest npy header, and mostly all checksums too
_PAGE = 1024  # bytes of small steps that share a checksum


class Form(ABC):
    """A way to store a piece. Its `repr` is part of the names of its entries."""

    lossy = False

    @abstractmethod
    def content(self, values: Array) -> list[Any]:
        """The bytes of a piece, in parts."""

    @abstractmethod
    def copy_steps(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        """Read some steps of a piece of `count`. False if the entry is not such a piece, or is damaged there."""

    def read_layout(self, entry: IO[bytes]) -> Layout | None:
        """The layout of a piece's steps, if the entry holds that undamaged."""
        return None

    def degrade(self, values: Array) -> None:  # noqa: B027
        """Make steps what they would be after storing them."""


@dataclass(frozen=True)
class Plain(Form):
    """An npy header, the checksums, and the steps. It is read with few calls, as each hands the GIL to another worker.

    The steps lie in pages of one large step or several small ones. Checksum i is the CRC-32 of the header and the pages
    before page i. A run of pages is thus checked in one call, by going on from the checksum at its start.
    """

    def content(self, values: Array) -> list[Any]:
        header, data = _write_header(values), _bytes_of(values)
        page_size = _steps_in_page(values) * values[:1].nbytes
        pages = (data[start : start + page_size] for start in range(0, len(data), page_size))
        checksums = accumulate(pages, lambda crc, page: deflate.crc32(page, crc), initial=deflate.crc32(header))
        return [header, np.fromiter(checksums, np.uint32).tobytes(), data]

    def read_layout(self, entry: IO[bytes]) -> Layout | None:
        with suppress(OSError):
            if (header := _read_header(entry.read(_START))) is not None:
                return Layout(header.shape[1:], header.dtype)
        return None

    def copy_steps(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        header = _read_header(start := entry.read(_START))
        if header is None or (header.shape, header.dtype) != ((count, *out.shape[1:]), out.dtype):
            return False
        per_page, step_size = _steps_in_page(out), out[:1].nbytes
        data_at = header.size + _CHECKSUM.size * (-(-count // per_page) + 1)
        lowest, highest = steps.item(0) // per_page, steps.item(-1) // per_page
        span = range(header.size + _CHECKSUM.size * lowest, header.size + _CHECKSUM.size * (highest + 2))
        table = memoryview(start)[span.start : span.stop]
        if len(table) < len(span) and not _read_at(entry, span.start, table := memoryview(bytearray(len(span)))):
            return False
        checksums = table.cast("I")

        def read_pages(first: int, stop: int, target: Array) -> bool:
            whole = _read_at(entry, data_at + first * per_page * step_size, data := _bytes_of(target))
            return whole and deflate.crc32(data, checksums[first - lowest]) == checksums[stop - lowest]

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


def _steps_in_page(steps: Array) -> int:
    return max(_PAGE // int(steps[:1].nbytes), 1)


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class _FormHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    size: int
    """Of the header itself."""


def _write_header(values: Array) -> bytes:
    npy.write_array_header_1_0(stream := io.BytesIO(), npy.header_data_from_array_1_0(values))
    return stream.getvalue()


def _read_header(start: bytes) -> _FormHeader | None:
    """None if it fails its checksum."""
    size = 10 + int.from_bytes(start[8:10], "little")  # after the magic, the version and that length
    sound = start[size : size + _CHECKSUM.size] == _CHECKSUM.pack(deflate.crc32(start[:size]))
    return _parse_header(start[:size]) if sound else None


@lru_cache(maxsize=4096)  # parsing costs more than reading, and a dataset has few distinct headers
def _parse_header(header: bytes) -> _FormHeader:
    shape, _, dtype = npy.read_array_header_1_0(io.BytesIO(header[npy.MAGIC_LEN :]))
    return _FormHeader(shape, dtype, len(header))


def _read_at(entry: IO[bytes], place: int, target: memoryview) -> bool:
    """Fill `target` from this place in the entry. False if the entry ends before that."""
    while len(target):
        if hasattr(os, "preadv"):
            size = os.preadv(entry.fileno(), [target], place)
        else:  # Windows needs two calls
            entry.seek(place)
            size = cast(io.RawIOBase, entry).readinto(target) or 0
        if not size:
            return False
        place, target = place + size, target[size:]
    return True


class _Packed(Form):
    """The places where the steps start and where the last ends, as int64, and then each step encoded alone.

    A step ends with its CRC-32, which starts from its number, so that a wrong place cannot give another step.
    """

    @abstractmethod
    def _encode(self, step: Array) -> bytes: ...

    @abstractmethod
    def _decode(self, data: bytes | memoryview, out: Array) -> None: ...

    def content(self, values: Array) -> list[Any]:
        encoded = enumerate(map(self._encode, values))
        steps = [data + _CHECKSUM.pack(deflate.crc32(data, step)) for step, data in encoded]
        return [np.cumsum([8 * (len(steps) + 1), *map(len, steps)], dtype=np.int64).tobytes(), *steps]

    def copy_steps(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        if len(table := entry.read(8 * (count + 1))) < 8 * (count + 1):
            return False
        places = memoryview(table).cast("q")
        for step, target in zip(steps.tolist(), out, strict=True):
            size = places[step + 1] - places[step]
            if not _CHECKSUM.size < size < 4 * target.nbytes + 2**16:
                return False
            if not _read_at(entry, places[step], stored := memoryview(bytearray(size))):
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
