"""How a piece of a column is laid out in the disk cache. Every byte that is served has passed a checksum."""

import io
import os
import struct
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import IO, Any, Literal, cast

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout, copy_steps
from episodepipes.core.pictures import channel_axis, is_picture
from episodepipes.formats.common import npy
from episodepipes.formats.common.jpeg import decode_jpeg, encode_jpeg
from episodepipes.formats.common.stored import bytes_of, runs
from episodepipes.libraries import deflate, pa

Codec = Literal["jpeg", "zstd"]

_CHECKSUM = struct.Struct("=I")
_START = npy.LONGEST_HEADER + _CHECKSUM.size  # bytes that are read first, which mostly hold all checksums too
_PAGE = 1024  # bytes of small steps that share a checksum


class Form(ABC):
    lossy = False

    @abstractmethod
    def content(self, values: Array) -> list[Any]:
        """The bytes of a piece, in parts."""

    @abstractmethod
    def copied(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        """Read some steps of a piece of `count`. False if the entry is not such a piece, or is damaged there."""

    def degrade(self, values: Array) -> None:  # noqa: B027
        """Make steps what they would be after storing them."""


def form_for(codec: Codec, quality: int, layout: Layout) -> Form:
    """Only pictures are worth a codec, and JPEG takes only those of three colours in bytes."""
    if not is_picture(layout.shape) or layout.dtype.kind not in "iu":
        return Plain()
    axis = channel_axis(layout.shape)
    return _Jpeg(quality, axis) if codec == "jpeg" and layout.dtype == np.uint8 and layout.shape[axis] == 3 else _Zstd()


@dataclass(frozen=True)
class Plain(Form):
    """An npy header, the checksums, and the steps. It is read with few calls, as each hands the GIL to another worker.

    The steps lie in pages of one large step or several small ones. Checksum i is the CRC-32 of the header and the pages
    before page i. A run of pages is thus checked in one call, by going on from the checksum at its start.
    """

    def content(self, values: Array) -> list[Any]:
        header, data = npy.header_of(values), bytes_of(values)
        page_size = _steps_in_page(values) * values[:1].nbytes
        pages = (data[start : start + page_size] for start in range(0, len(data), page_size))
        checksums = accumulate(pages, lambda crc, page: deflate.crc32(page, crc), initial=deflate.crc32(header))
        return [header, np.fromiter(checksums, np.uint32).tobytes(), data]

    @staticmethod
    def header(entry: IO[bytes]) -> npy.Header | None:
        """None if the entry's header is damaged."""
        with suppress(OSError):
            return _checked_header(entry.read(_START))
        return None

    def copied(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        header = _checked_header(start := entry.read(_START))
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
            whole = _read_at(entry, data_at + first * per_page * step_size, data := bytes_of(target))
            return whole and deflate.crc32(data, checksums[first - lowest]) == checksums[stop - lowest]

        if per_page == 1:
            return all(read_pages(first, first + len(run), run) for first, run in runs(steps, out))
        pages = steps // per_page
        for begin, end in pairwise([0, *(np.flatnonzero(np.diff(pages) > 1) + 1).tolist(), len(steps)]):
            first, stop = pages.item(begin), pages.item(end - 1) + 1
            rows = np.empty((min(stop * per_page, count) - first * per_page, *out.shape[1:]), out.dtype)
            if not read_pages(first, stop, rows):
                return False
            copy_steps(rows, steps[begin:end] - first * per_page, out[begin:end])
        return True


def _steps_in_page(steps: Array) -> int:
    return max(_PAGE // int(steps[:1].nbytes), 1)


def _checked_header(start: bytes) -> npy.Header | None:
    with suppress(DataError):
        size = npy.header_size(start)
        if start[size : size + _CHECKSUM.size] == _CHECKSUM.pack(deflate.crc32(start[:size])):
            return npy.read_header(start)
    return None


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
    def _encoded(self, step: Array) -> bytes: ...

    @abstractmethod
    def _decode(self, data: bytes | memoryview, out: Array) -> None: ...

    def content(self, values: Array) -> list[Any]:
        encoded = enumerate(map(self._encoded, values))
        steps = [data + _CHECKSUM.pack(deflate.crc32(data, step)) for step, data in encoded]
        return [np.cumsum([8 * (len(steps) + 1), *map(len, steps)], dtype=np.int64).tobytes(), *steps]

    def copied(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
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
class _Jpeg(_Packed):
    quality: int
    channels: int
    """Their axis."""

    lossy = True

    def _upright(self, step: Array) -> Array:
        return step if self.channels == -1 else step.transpose(1, 2, 0)

    def _encoded(self, step: Array) -> bytes:
        return encode_jpeg(self._upright(step), self.quality)

    def _decode(self, data: bytes | memoryview, out: Array) -> None:
        out = self._upright(out)
        if (picture := decode_jpeg(data, out if out.flags.c_contiguous else None)) is not out:
            out[...] = picture

    def degrade(self, values: Array) -> None:
        for step in values:
            self._decode(self._encoded(step), step)


@dataclass(frozen=True)
class _Zstd(_Packed):
    """Each row of pixels is stored as its difference from the row above, which compresses far better."""

    def _encoded(self, step: Array) -> bytes:
        rows = self._rows(step := step.copy())
        rows[1:] -= rows[:-1]
        data: bytes = pa.compress(step, "zstd", asbytes=True)
        return data

    def _decode(self, data: bytes | memoryview, out: Array) -> None:
        stored = np.frombuffer(pa.decompress(data, out.nbytes, "zstd"), out.dtype).reshape(out.shape)
        np.cumsum(self._rows(stored), 0, out.dtype, self._rows(out))

    @staticmethod
    def _rows(step: Array) -> Array:
        return step if channel_axis(step.shape) == -1 else step.swapaxes(0, 1)
