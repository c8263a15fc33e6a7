"""The interface of every cache of decoded blocks, and its backing in this process's memory."""

import sys
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from episodepipes.core.arrays import Array, Ints, copy_steps

K = TypeVar("K", bound=Hashable)


class Cache(ABC, Generic[K]):
    """Blocks by key. Rows are always copied out, so a backing need neither hold arrays nor keep them in place."""

    capacity: int
    """In bytes."""

    @abstractmethod
    def get(self, key: K, rows: Ints, out: Array) -> bool:
        """Copy these ascending rows of a block into `out`. False if they are not cached."""

    @abstractmethod
    def put(self, key: K, block: Array) -> None:
        """Store a block, which the caller has claimed."""

    @abstractmethod
    def claim(self, key: K, *, wait: bool, rank: int = 0) -> AbstractContextManager[bool]:
        """The sole right to make a block. Gives False if another worker has it and `wait` is not set.

        If the backing has a queue, the lowest `rank` among those that wait is next.
        """

    def get_or_make(self, key: K, rows: Ints, out: Array, make: Callable[[], Array], *, wait: bool = True) -> bool:
        """Copy rows of the block `make()` into `out`. Of all workers that want the block, just one makes it.

        Gives False, with `out` unfilled, if another is making it and `wait` is not set.
        """
        if self.get(key, rows, out):
            return True
        with self.claim(key, wait=wait) as claimed:
            if claimed and not self.get(key, rows, out):
                self.put(key, block := make())
                self._copy_made(block, rows, out)
        return claimed

    def _copy_made(self, block: Array, rows: Ints, out: Array) -> None:
        """Copy rows of a block that was just made, as `get` would give them."""
        copy_steps(block, rows, out)


class _CachedBlock(NamedTuple):
    block: Array
    size: int


class MemoryCache(Cache[Hashable]):
    """The most recently used blocks, in `capacity` bytes less what is `reserved`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = self.reserved = 0
        self._entries: OrderedDict[Hashable, _CachedBlock] = OrderedDict()
        self._queue: list[tuple[Hashable, int]] = []
        self._claimed: set[Hashable] = set()
        self._lock = threading.RLock()  # a reservation may be given back by the garbage collector
        self._released = threading.Condition(self._lock)

    def find(self, key: Hashable) -> Array | None:
        """The block itself, which must not be changed."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return entry.block

    def get(self, key: Hashable, rows: Ints, out: Array) -> bool:
        return copy_if_held(self.find(key), rows, out)

    def put(self, key: Hashable, block: Array) -> None:
        size = size_of(block)
        with self._lock:
            if 0 < size <= self.capacity - self.reserved:
                if (shorter := self._entries.pop(key, None)) is not None:
                    self.size -= shorter.size
                self._entries[key] = _CachedBlock(block, size)
                self.size += size
                self.shrink(self.capacity - self.reserved)

    def reserve(self, size: int) -> bool:
        """Set room aside, up to half of all. A negative size gives it back."""
        with self._lock:
            if size > 0 and self.reserved + size > self.capacity // 2:
                return False
            self.reserved += size
            if size > 0:
                self.shrink(self.capacity - self.reserved)
        return True

    def shrink(self, size: int, keep_from: Container[Hashable] = ()) -> None:
        """Drop the blocks that were used longest ago, until `size` bytes are left or one in `keep_from` is next."""
        with self._lock:
            while self._entries and self.size > size and next(iter(self._entries)) not in keep_from:
                _, entry = self._entries.popitem(last=False)
                self.size -= entry.size

    @contextmanager
    def claim(self, key: Hashable, *, wait: bool, rank: int = 0) -> Iterator[bool]:
        def is_free() -> bool:
            return key not in self._claimed and all(rank <= other for wanted, other in self._queue if wanted == key)

        with self._lock:
            if wait and not is_free():
                self._queue.append((key, rank))
                try:
                    self._released.wait_for(is_free)
                finally:
                    self._queue.remove((key, rank))
                    self._released.notify_all()
            if claimed := is_free():
                self._claimed.add(key)
        try:
            yield claimed
        finally:
            if claimed:
                with self._lock:
                    self._claimed.remove(key)
                    self._released.notify_all()


def copy_if_held(block: Array | None, rows: Ints, out: Array) -> bool:
    """Copy ascending rows of a block. False if there is none, or if only earlier rows of it are decoded so far."""
    if block is None or rows[-1] >= len(block):
        return False
    copy_steps(block, rows, out)
    return True


def size_of(block: Array) -> int:
    """The bytes that a block takes. An array of objects holds only pointers, so their size is guessed from a few."""
    if block.dtype != object or not block.size:
        return block.nbytes
    some = block.flat[:: -(-block.size // 16)]
    return block.nbytes + sum(map(_deep_size, some)) * block.size // len(some)


def _deep_size(value: Any, depth: int = 8) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes + 112
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sys.getsizeof(value) + (sum(_deep_size(item, depth - 1) for item in inner) if depth else 0)
