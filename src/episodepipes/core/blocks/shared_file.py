"""A file in memory that the worker processes of a pipe share. It has no name, so nothing outlives a kill, and
/dev/shm's size does not matter. Only what is written takes memory.

    the sizes of the two areas | the area of blocks | the area of arrays

The locks are the kernel's, on bytes of that file, and so die with their process.
"""

import ctypes
import hashlib
import mmap
import os
import struct
import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache

import numpy as np

from episodepipes.core.arrays import Array

_CLOSE_ON_EXEC = 1
_SIZES = struct.Struct("qq")
_CLAIMS = 2**62  # the first of the bytes, far past the end, that stand for names
_ARRAY = np.dtype([("name", "V16"), ("size", "i8")])
_MOST_ARRAYS = 4096
_DIRECTORY = _MOST_ARRAYS * _ARRAY.itemsize


def file_in_memory() -> int | None:
    """Its descriptor, on Linux. Through the C library, since conda's Pythons lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    descriptor: int = -1 if create is None else create(b"episodepipes", _CLOSE_ON_EXEC)
    return None if descriptor < 0 else descriptor


def forget_arrays(descriptor: int) -> None:
    """Free the area of arrays, while no worker runs."""
    if sizes := os.pread(descriptor, _SIZES.size, 0):
        os.ftruncate(descriptor, mmap.PAGESIZE + _SIZES.unpack(sizes)[0])


@lru_cache(maxsize=1024)
def digest_name(name: Hashable) -> bytes:
    return hashlib.blake2b(ascii(name).encode(), digest_size=16).digest()


def round_up(size: int, unit: int = mmap.PAGESIZE) -> int:
    return -(-size // unit) * unit


class SharedFile:
    """One worker's access to the file, which it must keep for good: closing any mapping gives up all its locks.

    The first worker sets the sizes. Raises an `OSError` under a limit on files.
    """

    def __init__(self, descriptor: int, blocks_size: int, arrays_size: int) -> None:
        self._descriptor, self._mappings = descriptor, list[mmap.mmap]()
        self._arrays: Array | None = None
        with self.locked(0):
            sizes = os.pread(descriptor, _SIZES.size, 0).ljust(_SIZES.size, b"\0")
            wanted = round_up(blocks_size), round_up(_DIRECTORY + arrays_size)
            self.blocks_size, self._arrays_size = _SIZES.unpack(sizes) if any(sizes) else wanted
            os.ftruncate(descriptor, mmap.PAGESIZE + self.blocks_size + self._arrays_size)
            os.pwrite(descriptor, _SIZES.pack(self.blocks_size, self._arrays_size), 0)

    @contextmanager
    def locked(self, start: int, size: int = 1, *, alone: bool = True, wait: bool = True) -> Iterator[bool]:
        """Lock bytes. Gives False if another process has them and `wait` is not set."""
        import fcntl  # which Windows lacks

        kind = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
        try:
            fcntl.lockf(self._descriptor, kind if wait else kind | fcntl.LOCK_NB, size, start)
        except BlockingIOError:
            yield False
            return
        try:
            yield True
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, size, start)

    def claim(self, name: Hashable, *, wait: bool) -> AbstractContextManager[bool]:
        return self.locked(_CLAIMS + int.from_bytes(digest_name(name)[:7]), wait=wait)

    def map(self, start: int, size: int) -> mmap.mmap:
        """Bytes from `start` on, which counts from the area of blocks."""
        self._mappings.append(mmap.mmap(self._descriptor, size, offset=mmap.PAGESIZE + start))
        return self._mappings[-1]

    def find_array(self, name: Hashable, size: int) -> Array | None:
        """The bytes that all workers get for this name, zeros at first. None if there is no room."""
        if self._arrays is None:
            self._arrays = np.frombuffer(self.map(self.blocks_size, self._arrays_size), np.uint8)
        listed, start = self._arrays[:_DIRECTORY].view(_ARRAY), _DIRECTORY
        with self.locked(0):
            for number, (known, taken) in enumerate(listed.tolist()):
                if not taken and start + size <= self._arrays_size:
                    listed[number] = known, taken = digest_name(name), size
                if not taken or known == digest_name(name):
                    return self._arrays[start : start + size] if taken else None
                start += round_up(taken, 64)
        return None
