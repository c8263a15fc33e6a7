"""Memory in which all chunks of one key are rows of one array, so that one `take` copies a whole batch.

A loop over a batch's rows needs the GIL back after each copy, and stalls whenever another thread runs Python.
"""

import math
import mmap
import sys
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Layout, read_only

_SPARE = 64  # chunks, for those that are partly filled or that a batch still refers to
_LARGEST = 2**38  # bytes
# MAP_NORESERVE, which Python names only from 3.13. Without it Linux counts the unused space, and refuses to fork.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class Placed(NamedTuple):
    """A chunk whose `steps` are `rows[first:][:len(steps)]`."""

    steps: Array
    rows: Array
    first: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Placed, (self.steps, self.steps, 0)


class Arena:
    """Room for `capacity` steps in chunks of `size`, which takes memory only once it is written.

    A chunk's place is used again when its last view has died. If all are taken, a larger array follows, and batches
    are slower until the older chunks have left the buffer.
    """

    def __init__(self, layout: Layout, size: int, capacity: int) -> None:
        self._layout, self._size, self._bytes = layout, size, size * layout.nbytes
        self._wanted = min(capacity * 9 // 8 // size + _SPARE, _LARGEST // max(self._bytes, 1))
        self._space: mmap.mmap | None = None
        self._free: list[int] = []
        self._used = self._places = 0

    def chunk(self) -> Placed:
        """An unwritten one."""
        shape, dtype = (self._size, *self._layout.shape), self._layout.dtype
        if not self._free and self._used == self._places and not self._renewed():
            return Placed(steps := np.empty(shape, dtype), steps, 0)
        if self._free:
            place = self._free.pop()
        else:
            place, self._used = self._used, self._used + 1
        assert self._space is not None
        own = np.frombuffer(self._space, dtype, math.prod(shape), place * self._bytes)  # the base of all its views
        weakref.finalize(own, self._free.append, place).atexit = False
        return Placed(own.reshape(shape), self._rows, place * self._size)

    def _renewed(self) -> bool:
        """False on Windows, for empty steps, and under a limit on address space."""
        places = max(self._wanted, 2 * self._places)
        try:
            self._space = mmap.mmap(-1, places * self._bytes, mmap.MAP_PRIVATE | _NO_RESERVE)
        except (AttributeError, OSError, ValueError):
            return False
        with suppress(AttributeError, OSError):
            self._space.madvise(mmap.MADV_HUGEPAGE)
        self._rows = read_only(np.frombuffer(self._space, self._layout.dtype).reshape(-1, *self._layout.shape))
        self._free, self._used, self._places = [], 0, places
        return True
