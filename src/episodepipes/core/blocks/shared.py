"""Decoded blocks that all worker processes of an iteration share, so that only one of them decodes each.

They lie in a file in memory that has no name, so nothing outlives a kill and /dev/shm's size does not matter:

    count and room of the log | log: each block's (key, place, size), a ring | the blocks, a ring

The locks are the kernel's, on bytes of that file, and so die with their process. Byte 0 guards the content, and each
key has a byte that is held while its block is being decoded.
"""

import ctypes
import hashlib
import mmap
import os
import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.blocks.cache import Cache, copy_if_held

_CLOSE_ON_EXEC = 1
_UNIT = 4096  # what a block takes at least, which bounds the log
_ENTRY = np.dtype([("key", "V16"), ("place", "i8"), ("size", "i8")])


@lru_cache(maxsize=1024)
def _digest(name: Hashable) -> bytes:
    return hashlib.blake2b(ascii(name).encode(), digest_size=16).digest()


class SharedCache(Cache[Hashable]):
    """One worker's access to the file. The first sets the capacity, of which only what is written takes memory.

    The capacity is 0 under a limit on files or address space.
    """

    def __init__(self, descriptor: int, capacity: int) -> None:
        self._descriptor, self.capacity = descriptor, 0
        self._known: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
        self._seen = self._end = 0  # of the log, and of the blocks; neither wraps
        self._mappings = [memoryview(b"")]  # all are kept, since closing one would give up the process's locks
        try:
            with self._locked(0, alone=True):
                entries = int.from_bytes(os.pread(descriptor, 8, 8)) or capacity // _UNIT
                self._start = -(-(16 + entries * _ENTRY.itemsize) // mmap.PAGESIZE) * mmap.PAGESIZE
                os.ftruncate(descriptor, self._start + entries * _UNIT)
                os.pwrite(descriptor, entries.to_bytes(8), 8)
            head = mmap.mmap(descriptor, self._start)
        except OSError:
            return
        self.capacity = entries * _UNIT
        self._count, self._log = np.frombuffer(head, np.int64, 1), np.frombuffer(head, _ENTRY, entries, 16)

    @property
    def size(self) -> int:
        """The memory in use, when this process last looked."""
        return min(self._end, self.capacity)

    @contextmanager
    def _locked(self, byte: int, *, alone: bool, wait: bool = True) -> Iterator[bool]:
        import fcntl  # which Windows lacks

        kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
        try:
            fcntl.lockf(self._descriptor, kind if wait else kind | fcntl.LOCK_NB, 1, byte)
        except BlockingIOError:
            yield False
            return
        try:
            yield True
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)

    def claim(self, key: Hashable, *, wait: bool, rank: int = 0) -> AbstractContextManager[bool]:
        return self._locked(1 + int.from_bytes(_digest(key)[:7]), alone=True, wait=wait)

    def get(self, key: Hashable, rows: Ints, out: Array) -> bool:
        with self._find(_digest(key), out) as block:
            return copy_if_held(block, rows, out)

    def copy_whole(self, key: Hashable, like: Array) -> Array | None:
        """A copy of a block whose rows are like these."""
        with self._find(_digest(key), like) as block:
            return None if block is None else block.copy()

    @contextmanager
    def _find(self, key: bytes, like: Array) -> Iterator[Array | None]:
        """A block, which stays as it is while this lasts."""
        with self._locked(0, alone=False):
            self._catch_up()
            if key not in self._known:
                yield None
                return
            place, size = self._known[key]
            if len(self._mappings[-1]) < self.size:  # mapped as it grows
                mapped = mmap.mmap(self._descriptor, min(2 * self.size, self.capacity), offset=self._start)
                self._mappings.append(memoryview(mapped))
            data = self._mappings[-1][place % self.capacity :][:size]
            yield np.frombuffer(data, like.dtype).reshape(-1, *like.shape[1:])

    def put(self, key: Hashable, block: Array) -> None:
        """Store the bytes of a block of numbers, which must fit the capacity."""
        block = np.ascontiguousarray(block)
        with self._locked(0, alone=True):
            self._catch_up()
            place = self._end
            if place % self.capacity + block.nbytes > self.capacity:
                place += -place % self.capacity
            entry = self._count[0] % len(self._log)
            self._log[entry] = bytes(16), place, block.nbytes  # named last, so that an interrupted write is not found
            self._count[0] += 1
            data, offset = block.reshape(-1).view(np.uint8).data, self._start + place % self.capacity
            while len(data):  # cheaper than faulting fresh pages in through the mapping
                written = os.pwrite(self._descriptor, data, offset)
                data, offset = data[written:], offset + written
            self._log["key"][entry] = _digest(key)

    def _catch_up(self) -> None:
        count = int(self._count[0])
        for number in range(max(self._seen, count - len(self._log)), count):
            key, place, size = self._log[number % len(self._log)].item()
            self._known.pop(key, None)
            self._known[key] = place, size
            self._end = place + -(-size // _UNIT) * _UNIT
        self._seen = count
        while self._known and next(iter(self._known.values()))[0] < self._end - self.capacity:
            self._known.popitem(last=False)


def file_in_memory() -> int | None:
    """Its descriptor, on Linux. Through the C library, since conda's Pythons lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    descriptor: int = -1 if create is None else create(b"episodepipes", _CLOSE_ON_EXEC)
    return None if descriptor < 0 else descriptor
