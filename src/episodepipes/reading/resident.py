"""A key that fits the cache, as one array over all rows of the table, so that one `take` serves a batch."""

import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, suppress

import numpy as np

from episodepipes.base.session import current_workspace
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.blocks.batch import BatchCache
from episodepipes.core.blocks.cache import Cache
from episodepipes.core.column import SMALL_STEP, Column
from episodepipes.core.computed import Computed
from episodepipes.core.dtypes import kind_of
from episodepipes.core.encoded import EncodedColumn
from episodepipes.core.rows import base_of


class Resident:
    """The array of one key, which is filled block by block as batches ask.

    A row that is `filled` never changes, so reading takes no lock. Worker processes have one array between them.
    """

    def __init__(self, values: Array, filled: Array, claims: Cache[Hashable], name: Hashable) -> None:
        self.values, self.filled, self._claims, self._name = values, filled, claims, name
        self.values[0], self.filled[0] = 0, True
        self._left, self._lock = len(values) - 1, threading.Lock()

    @classmethod
    def like(cls, column: Column, rows: int, cache: BatchCache, table: object, key: Hashable) -> "Resident | None":
        """The array for a table's `key` of such columns, if it suits them and there is room."""
        workspace = current_workspace()
        assert workspace is not None
        if not column._stable_ or rows > cache.memory.capacity * max(workspace.processes, 1):
            return None
        if kind_of((layout := column._layout_()).dtype) not in "biufc" or not layout.dtype.isnative:
            return None
        shared = cache.shared if id(table) in workspace.tables else None
        size = rows * (layout.nbytes + 1)
        own = size if shared is None else -(-size // workspace.processes)
        if not (_suits(column) and cache.memory.reserve(own)):
            return None
        resident = None
        with suppress(MemoryError, OSError):  # a limit on address space
            if shared is None:
                values = np.empty((rows, *layout.shape), layout.dtype)
                resident = cls(values, np.zeros(rows, bool), cache.memory, object())
            elif (data := shared.file.find_array(name := (workspace.tables[id(table)], key, layout), size)) is not None:
                values = data[:-rows].view(layout.dtype).reshape(rows, *layout.shape)
                resident = cls(values, data[-rows:].view(bool), shared, name)
        if resident is None:
            cache.memory.reserve(-own)
        else:
            weakref.finalize(resident, cache.memory.reserve, -own).atexit = False
        return resident

    def claim(self, place: int, *, wait: bool) -> AbstractContextManager[bool]:
        """The sole right to fill rows of one episode."""
        return self._claims.claim((self._name, place), wait=wait)

    def find_lacking(self, rows: Ints) -> Ints:
        """Those of these rows that are not filled."""
        return rows.ravel()[:0] if not self._left else rows[~self.filled.take(rows)]

    def mark(self, start: int, stop: int) -> None:
        self.filled[start:stop] = True
        with self._lock:
            self._left -= stop - start


def _suits(column: Column) -> bool:
    """Groups of frames are decoded only as far as they are wanted, and so are never resident.

    Nor are large steps that are computed from cached blocks, as they would push those out.
    """
    base, _ = base_of(column)
    if isinstance(base, EncodedColumn):
        return base.unit != "prefix"
    if column._layout_().nbytes <= SMALL_STEP:
        return True
    if not isinstance(base, Computed):
        return False
    sources = [base_of(source)[0] for source in base.inputs if isinstance(source, Column)]
    uncached = [isinstance(source, EncodedColumn) and source.unit == "step" for source in sources]
    return base.whole or (bool(uncached) and all(uncached))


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
