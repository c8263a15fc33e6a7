"""Reused memory for batches, since fresh pages cost as much as the copy that fills them."""

import ctypes
import math
import os
import sys
import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from episodepipes.base.forks import ChildHolds
from episodepipes.base.per_process import PerProcess

Array = NDArray[Any]

SMALLEST = 128 * 1024  # below this, malloc reuses memory by itself and a pipe is as fast as shared memory
HEADER = 64
# Counts in a slab's header, each written by one process: leases that its maker has taken and ended, and the same for
# the consumer. Batches that were made as one share a slab, so the consumer may have several.
MAKER, CONSUMER = 0, 2
_MOST_SLABS = 256  # a consumer that keeps more batches than this gets ordinary memory


def _counts(slab: Array) -> memoryview:
    return slab.data[:32].cast("Q")


def promise(slab: Array, holder: int) -> None:
    """Note, in the maker's process, that `holder` will take a lease."""
    _counts(slab)[holder] += 1


class _Lease(NamedTuple):
    array: weakref.ref[Array]
    slab: weakref.ref[Array]
    holder: int


class Leases:
    """The leases of one process: a forked child's copy of a batch must not free the parent's.

    No Python code runs when a lease ends, since a Ctrl-C that came during a finalizer would be lost.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ended: deque[weakref.ref[Array]] = deque()
        self._open: dict[int, _Lease] = {}  # by the id of the reference to its array
        self.held = {MAKER: 0, CONSUMER: 0}
        self.children = ChildHolds()

    def take(self, slab: Array, holder: int) -> Array:
        """Lease a slab's bytes, until the last view of them dies."""
        # Going through a memoryview makes NumPy treat this array, not the slab, as the base of every view of it.
        leased = np.frombuffer(slab.data, np.uint8, offset=HEADER)
        reference = weakref.ref(leased, self._ended.append)
        with self._lock:
            self._open[id(reference)] = _Lease(reference, weakref.ref(slab), holder)
            self.held[holder] += 1
        return leased

    def settle(self) -> None:
        """Note in their slabs the leases that have ended."""
        self.children.release_ended()
        with self._lock:
            while self._ended:
                lease = self._open.pop(id(self._ended.popleft()))
                self.held[lease.holder] -= 1
                if (slab := lease.slab()) is not None:
                    _counts(slab)[lease.holder + 1] += 1

    def hold_for_child(self) -> None:
        """Keep the workers' batches from reuse while a forked child runs, since it sees their very memory."""
        with self._lock:
            shared = [lease.array() for lease in self._open.values() if lease.holder == CONSUMER]
        self.children.before_fork([leased for leased in shared if leased is not None])


leases = PerProcess(Leases)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: leases.get().hold_for_child(), after_in_parent=lambda: leases.get().children.after_fork()
    )


def return_freed_memory() -> None:
    """Give freed blocks back to the system. glibc would keep them for the threads that made them, which have ended."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


def _is_free(counts: memoryview) -> bool:
    return counts[MAKER] == counts[MAKER + 1] and counts[CONSUMER] == counts[CONSUMER + 1]


class Memory:
    """A pool of slabs, none of which is reused while any view of it lives, in this process or the consumer's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.slabs: list[Array] = []
        self.addresses: list[int] = []
        self._by_size: dict[int, list[tuple[memoryview, Array]]] = {}  # each slab with its counts

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[np.generic], skew: int = 0) -> Array:
        """An uninitialised array. A large one starts `skew` bytes after a cache line does."""
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST or dtype.hasobject:
            return np.empty(shape, dtype)
        size += skew
        leases.get().settle()
        with self._lock:
            sizes = (known for known in sorted(self._by_size) if size <= known - HEADER <= 2 * size)
            slab = next((s for known in sizes for counts, s in self._by_size[known] if _is_free(counts)), None)
            if slab is None and (slab := self._add_slab(size)) is None:
                return np.empty(shape, dtype)
            promise(slab, MAKER)
        return leases.get().take(slab, MAKER)[skew:size].view(dtype).reshape(shape)

    def _add_slab(self, size: int) -> Array | None:
        step = 1 << (size.bit_length() - 4)  # sizes that vary a little share slabs
        size = HEADER + -(-size // step) * step
        if (slab := self._allocate(size)) is not None:
            slab[:HEADER] = 0
            self.addresses.append(slab.ctypes.data)
            self.slabs.append(slab)
            self._by_size.setdefault(size, []).append((_counts(slab), slab))
        return slab

    def _allocate(self, size: int) -> Array | None:
        """The bytes of a new slab, which start on a cache line, or None if the pool is full."""
        if len(self.slabs) >= _MOST_SLABS:
            return None
        slab = np.empty(size + HEADER, np.uint8)
        return slab[-slab.ctypes.data % HEADER :][:size]
