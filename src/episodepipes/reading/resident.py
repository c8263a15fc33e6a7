"""A key that fits the cache, as one array over all rows of the table, so that one `take` serves a batch."""

import threading
import weakref
from collections.abc import Iterator

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import SMALL_STEP, Column
from episodepipes.reading.cache import BlockCache
from episodepipes.reading.encoded import EncodedColumn


class Resident:
    """It is filled block by block as batches ask. A row that is `filled` never changes, so reading takes no lock."""

    def __init__(self, values: Array) -> None:
        self.values, self.filled = values, np.zeros(len(values), bool)
        self.values[0], self.filled[0] = 0, True
        self._left, self._lock = len(values) - 1, threading.Lock()

    @classmethod
    def like(cls, column: Column, rows: int, cache: BlockCache) -> "Resident | None":
        """For a key of such columns, if it suits and there is room."""
        if not column._stable_ or rows > cache.capacity:
            return None
        if (layout := column._layout_()).dtype.kind not in "biufc" or not layout.dtype.isnative:
            return None
        base, size = column._base_()[0], rows * (layout.nbytes + 1)
        # Groups of frames are decoded only as far as they are wanted. Large steps that are computed from others would
        # push those out.
        suits = base.unit != "prefix" if isinstance(base, EncodedColumn) else layout.nbytes <= SMALL_STEP
        if not (suits and cache.reserve(size)):
            return None
        try:
            resident = cls(np.empty((rows, *layout.shape), layout.dtype))
        except MemoryError:  # a limit on address space
            cache.reserve(-size)
            return None
        weakref.finalize(resident, cache.reserve, -size).atexit = False
        return resident

    def lacking(self, rows: Ints) -> Ints:
        """Those that are not filled."""
        return rows.ravel()[:0] if not self._left else rows[~self.filled.take(rows)]

    def mark(self, start: int, stop: int) -> None:
        self.filled[start:stop] = True
        with self._lock:
            self._left -= stop - start


def blocks_with(column: Column, steps: Ints) -> Iterator[range]:
    """The stretches of whole blocks that hold these ascending steps."""
    begin, stretch = 0, range(0)
    while begin < len(steps):
        block = column._block_of_(int(steps[begin]))
        if stretch and stretch.stop < block.start:
            yield stretch
        stretch = range(stretch.start, block.stop) if stretch and stretch.stop == block.start else block
        begin = int(steps.searchsorted(block.stop))
    if stretch:
        yield stretch
