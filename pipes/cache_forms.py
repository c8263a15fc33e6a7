"""How a piece of a column is laid out in the disk cache."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO, Any, Literal

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.pictures import channel_axis, is_picture
from episodepipes.formats import npy
from episodepipes.formats.jpeg import decode_jpeg, encode_jpeg
from episodepipes.formats.stored import bytes_of, runs
from episodepipes.libraries import pa

Codec = Literal["jpeg", "zstd"]


class Form(ABC):
    lossy = False

    @abstractmethod
    def content(self, values: Array) -> list[Any]:
        """The bytes of a piece, in parts."""

    @abstractmethod
    def copied(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        """Read some steps of a piece of `count`. False if the entry is not such a piece."""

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
    """An npy file. It is read with few system calls, since each one hands the GIL to another worker."""

    def content(self, values: Array) -> list[Any]:
        return [npy.header_of(values), bytes_of(values)]

    @staticmethod
    def header(entry: IO[bytes]) -> npy.Header | None:
        try:
            return npy.read_header(entry.read(npy.LONGEST_HEADER))
        except DataError:
            return None

    def copied(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        header = self.header(entry)
        if header is None or header[:3] != ((count, *out.shape[1:]), False, out.dtype):
            return False
        for first, run in runs(steps, out):
            place, rest = header.size + first * run[:1].nbytes, bytes_of(run)
            while len(rest):
                if not (size := os.preadv(entry.fileno(), [rest], place)):
                    return False
                place, rest = place + size, rest[size:]
        return True


class _Packed(Form):
    """The places where the steps start and where the last ends, as int64, and then each step encoded alone."""

    @abstractmethod
    def _encoded(self, step: Array) -> bytes: ...

    @abstractmethod
    def _decode(self, data: bytes, out: Array) -> None: ...

    def content(self, values: Array) -> list[Any]:
        steps = list(map(self._encoded, values))
        return [np.cumsum([8 * (len(steps) + 1), *map(len, steps)], dtype=np.int64).tobytes(), *steps]

    def copied(self, entry: IO[bytes], count: int, steps: Ints, out: Array) -> bool:
        try:
            places = memoryview(entry.read(8 * (count + 1))).cast("q")
            for step, target in zip(steps.tolist(), out, strict=True):
                size = places[step + 1] - places[step]
                if not 0 < size < 4 * target.nbytes + 2**16:
                    return False
                self._decode(os.pread(entry.fileno(), size, places[step]), target)
        except (DataError, IndexError, OSError, TypeError, ValueError):
            return False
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

    def _decode(self, data: bytes, out: Array) -> None:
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

    def _decode(self, data: bytes, out: Array) -> None:
        stored = np.frombuffer(pa.decompress(data, out.nbytes, "zstd"), out.dtype).reshape(out.shape)
        np.cumsum(self._rows(stored), 0, out.dtype, self._rows(out))

    @staticmethod
    def _rows(step: Array) -> Array:
        return step if channel_axis(step.shape) == -1 else step.swapaxes(0, 1)
