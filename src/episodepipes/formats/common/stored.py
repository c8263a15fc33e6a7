"""What the formats that hold named arrays have in common."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import IO, Any, Protocol

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    EncodedColumn,
    Episode,
    File,
    Ints,
    Session,
    as_steps,
    held,
)
from episodepipes.formats.common.errors import naming
from episodepipes.formats.common.zips import fill

READ_WHOLE = 256 * 1024  # an uncompressed array up to this size is read whole, which lets a checksum be checked


REPLAY_STEP = "replay/step"
"""In a file from a `ReplayBuffer`, the column that gives the length."""
BATCH_DIMS = "batch_dims"
"""In a saved TensorDict, the meta that counts the axes which all its entries share."""


class Stored(Protocol):
    """An array in a file, known from its header."""

    @property
    def rows(self) -> int | None:
        """The length of the array's first axis, or None if it has none."""

    def column(self, *, per_step: bool) -> Column:
        """The array as a column: of its rows, or of one step that is the whole array."""


class Held:
    """A small value with no time axis, which was read with the headers."""

    rows = None

    def __init__(self, value: Any) -> None:
        self.value = value

    def column(self, *, per_step: bool) -> Column:
        return held(self.value)


class Loaded:
    """A list or an array that had to be loaded to open its file, and that stays in memory."""

    def __init__(self, values: Array) -> None:
        self._values, self.rows = values, len(values)

    def column(self, *, per_step: bool) -> Column:
        return Episode.from_arrays({"": self._values})[""] if per_step else held(self._values)


def in_memory(value: Any) -> Stored:
    timed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return Loaded(as_steps(np.asarray(value) if isinstance(value, np.ndarray) else value)) if timed else Held(value)


class RangeColumn(EncodedColumn):
    """An uncompressed array at a known place in its file, of which only the wanted rows are read.

    That costs what mapping the file would, serves remote files too, and cannot end in a bus error.
    """

    unit = "step"

    def __init__(
        self,
        file: File,
        name: str,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(shape[0], shape[1:], dtype, identity=(file, offset, shape, dtype.str, strides))
        self._file, self._name, self._offset = file, name, offset
        self._strides = None if strides == c_strides(shape, dtype.itemsize) else strides

    @contextmanager
    def _open_array(self) -> Iterator[tuple[IO[bytes], int]]:
        with naming(self._file, self._name), self._file.open() as stream:
            yield stream, self._offset

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        with self._open_array() as (stream, offset):
            for first, run in runs(rows, out):
                if self._strides is None:
                    fill(stream, offset + first * run[:1].nbytes, bytes_of(run))
                else:
                    data = np.empty(extent(run.shape, self._strides, run.itemsize), np.uint8)
                    fill(stream, offset + first * self._strides[0], data.data)
                    run[...] = np.ndarray(run.shape, run.dtype, data, 0, self._strides)
            if len(rows) == len(self):
                self._check(stream, offset, out)

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        shape, size = (len(rows), *self.step_shape), self.dtype.itemsize
        strides = self._strides or c_strides(shape, size)
        return [(self._file, start := self._offset + rows[0] * strides[0], start + extent(shape, strides, size))]

    def _check(self, stream: IO[bytes], offset: int, whole: Array) -> None:
        """Verify the whole array, in a format that has checksums."""


def runs(steps: Ints, out: Array) -> Iterator[tuple[int, Array]]:
    """For each run of consecutive steps, its first step and its part of `out`."""
    cuts = [] if steps[-1] - steps[0] == len(steps) - 1 else (np.flatnonzero(np.diff(steps) != 1) + 1).tolist()
    for begin, end in pairwise([0, *cuts, len(steps)]):
        yield int(steps[begin]), out[begin:end]


def bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """The bytes from an array's first element to the end of its last."""
    return itemsize + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
