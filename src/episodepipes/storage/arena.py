"""Memory in which all blocks of one layout are rows of one array, so that one `take` copies a whole batch.

A loop over a batch's rows needs the GIL back after each copy, and stalls whenever another thread runs Python.

    the arena, as steps of that layout:   . . [a0 a1 a2] . . . . [b0 b1] . . .
                                               ^ a.first          ^ b.first
"""

import math
import mmap
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Layout, read_only

_LARGEST = 2**40
# MAP_NORESERVE, which Python names only from 3.13. Without it Linux counts the unused space, and refuses to fork.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class Placed(NamedTuple):
    """A block whose `steps` are `rows[first:][:len(steps)]`."""

    steps: Array
    rows: Array
    first: int
    nbytes: int


class Arena:
    """Address space that is handed out once, from start to end, and then replaced. Only live blocks take up memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._space: mmap.mmap | None = None
        self._used = 0
        self._rows: dict[Layout, Array] = {}

    def place(self, steps: Array, capacity: int) -> Placed | None:
        """A read-only copy of `steps`, for a cache of that capacity."""
        if (room := self.room(steps.shape, steps.dtype, capacity)) is None:
            return None
        room.steps[...] = steps
        return room._replace(steps=read_only(room.steps))

    def room(self, shape: tuple[int, ...], dtype: np.dtype[Any], capacity: int) -> Placed | None:
        """An unwritten block. None if it does not suit, or the system does not."""
        nbytes, layout = math.prod(shape) * dtype.itemsize, Layout(shape[1:], dtype)
        if not (nbytes and dtype.kind in "biufc" and hasattr(mmap, "MADV_DONTNEED")):
            return None
        step = nbytes // shape[0]
        with self._lock:
            skip = -self._used % step
            size = -(-(skip + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
            if self._space is None or self._used + size > len(self._space):
                skip, size = 0, -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
                if not self._renew(min(4 * capacity, _LARGEST), size):
                    return None
            assert self._space is not None
            space, start = self._space, self._used
            self._used += size
            if layout not in self._rows:
                whole = np.frombuffer(space, dtype, len(space) // step * step // dtype.itemsize)
                self._rows[layout] = read_only(whole.reshape(-1, *layout.shape))
            rows = self._rows[layout]
        own = np.frombuffer(space, dtype, math.prod(shape), start + skip)  # the base of every view of the block
        weakref.finalize(own, space.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        return Placed(own.reshape(shape), rows, (start + skip) // step, size)

    def _renew(self, size: int, needed: int) -> bool:
        if needed > size:
            return False
        try:
            self._space = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError:  # a limit on address space
            return False
        with suppress(AttributeError, OSError):
            self._space.madvise(mmap.MADV_HUGEPAGE)
        self._used, self._rows = 0, {}
        return True
