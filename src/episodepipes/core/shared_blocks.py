"""Decoded blocks that all worker processes of an iteration share, so that only one of them decodes each.

They lie in a file in memory that has no name, so nothing outlives a kill and /dev/shm's size does not matter:

    count of entries | log: (key, place, size) of each block, a ring | the blocks, a ring that overwrites the oldest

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
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array

_CLOSE_ON_EXEC = 1
_UNIT = 4096  # what a block takes at least, which bounds the log
_ENTRY = np.dtype([("key", "V16"), ("place", "i8"), ("size", "i8")])


@lru_cache(maxsize=1024)
def key_of(name: Hashable, number: int = 0) -> bytes:
    return hashlib.blake2b(ascii((name, number)).encode(), digest_size=16).digest()


class SharedBlocks:
    """Made before the workers start. Each of them then calls `reserve` with the same capacity."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.capacity = 0
        self._known: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
        self._seen = self._end = 0  # of the log, and of the blocks; neither wraps

    @classmethod
    def create(cls) -> "SharedBlocks | None":
        """Through the C library, since conda's Pythons lack `os.memfd_create`."""
        create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
        descriptor = -1 if create is None else create(b"episodepipes", _CLOSE_ON_EXEC)
        return None if descriptor < 0 else cls(descriptor)

    def reserve(self, capacity: int) -> None:
        """Only what is written takes up memory. The capacity stays 0 under a limit on files or address space."""
        if self.capacity or not (entries := capacity // _UNIT):
            return
        self._start = -(-(8 + entries * _ENTRY.itemsize) // _UNIT) * _UNIT
        try:
            os.ftruncate(self._descriptor, self._start + entries * _UNIT)
            space = mmap.mmap(self._descriptor, self._start + entries * _UNIT)
        except OSError:
            return
        self.capacity = entries * _UNIT
        self._count, self._log = np.frombuffer(space, np.int64, 1), np.frombuffer(space, _ENTRY, entries, 8)
        self._blocks = memoryview(space)[self._start :]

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

    def claim(self, key: bytes, *, wait: bool) -> AbstractContextManager[bool]:
        """The sole right to decode a block. False if another process has it and `wait` is not set."""
        return self._locked(1 + int.from_bytes(key[:7]), alone=True, wait=wait)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """While this lasts, `find` may be called, and what it gives stays as it is."""
        with self._locked(0, alone=False):
            self._catch_up()
            yield

    def find(self, key: bytes) -> memoryview | None:
        if (found := self._known.get(key)) is None:
            return None
        start = found[0] % self.capacity
        return self._blocks[start : start + found[1]]

    def put(self, key: bytes, block: Array) -> None:
        """Store a contiguous array's bytes, which must fit the capacity."""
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
            self._log["key"][entry] = key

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

    def close(self) -> None:
        os.close(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self._descriptor),)


def _received(descriptor: Any) -> SharedBlocks:
    return SharedBlocks(descriptor.detach())
