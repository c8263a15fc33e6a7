"""The blocks that this process has decoded."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array

_MOST_REACHED = 4096


class BlockCache:
    """The most recently used blocks, in `capacity` bytes less what is `reserved`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = self.reserved = 0
        self._blocks: OrderedDict[Hashable, tuple[Array, int]] = OrderedDict()
        self._asked: set[Hashable] = set()
        self._asked_size = 0
        self._reached: OrderedDict[Hashable, int] = OrderedDict()
        self._queue: list[tuple[Hashable, int]] = []
        self._claimed: set[Hashable] = set()
        self._lock = threading.RLock()  # a reservation may be given back by the garbage collector
        self._released = threading.Condition(self._lock)

    def find(self, key: Hashable) -> Array | None:
        with self._lock:
            if (found := self._blocks.get(key)) is None:
                return None
            self._blocks.move_to_end(key)
        return found[0]

    def put(self, key: Hashable, block: Array) -> None:
        size = _size_of(block)
        with self._lock:
            if 0 < size <= self.capacity - self.reserved:
                self.size += size - self._blocks.pop(key, (None, 0))[1]
                self._blocks[key] = block, size
                self._evict()

    def fits_and_recurs(self, key: Hashable, size: int) -> bool:
        """Whether a block was asked about before, and all that were asked about would fit together."""
        with self._lock:
            if self._asked_size > self.capacity:
                self._asked.clear()
            elif key in self._asked:
                return True
            else:
                self._asked.add(key)
                self._asked_size += size
        return False

    def reach(self, key: Hashable, row: int) -> int | None:
        """Note that a block is about to be decoded up to `row`. Gives the furthest that was noted before."""
        with self._lock:
            before = self._reached.pop(key, None)
            self._reached[key] = max(row, before or 0)
            if len(self._reached) > _MOST_REACHED:
                self._reached.popitem(last=False)
        return before

    def reserve(self, size: int) -> bool:
        """Set room aside, up to half of all. A negative size gives it back."""
        with self._lock:
            if size > 0 and self.reserved + size > self.capacity // 2:
                return False
            self.reserved += size
            if size > 0:
                self._evict()
        return True

    def _evict(self) -> None:
        while self._blocks and self.size + self.reserved > self.capacity:
            self.size -= self._blocks.popitem(last=False)[1][1]

    @contextmanager
    def claim(self, key: Hashable, *, wait: bool, rank: int = 0) -> Iterator[bool]:
        """The sole right to decode something. False if another thread has it and `wait` is not set.

        Of the threads that wait, that of the lowest `rank` is next.
        """

        def free() -> bool:
            return key not in self._claimed and all(rank <= other for wanted, other in self._queue if wanted == key)

        with self._lock:
            if wait and not free():
                self._queue.append((key, rank))
                try:
                    self._released.wait_for(free)
                finally:
                    self._queue.remove((key, rank))
                    self._released.notify_all()
            if mine := free():
                self._claimed.add(key)
        try:
            yield mine
        finally:
            if mine:
                with self._lock:
                    self._claimed.remove(key)
                    self._released.notify_all()


def _size_of(block: Array) -> int:
    """An array of objects holds only pointers, so their own size is guessed from a few."""
    if block.dtype != object or not block.size:
        return block.nbytes
    some = block.flat[:: -(-block.size // 16)]
    return block.nbytes + sum(map(_deep_size, some)) * block.size // len(some)


def _deep_size(value: Any, depth: int = 8) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes + 112
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sys.getsizeof(value) + (sum(_deep_size(item, depth - 1) for item in inner) if depth else 0)
