"""Decoded blocks that all worker processes of a pipe share, so that only one of them decodes each.

    count of the log | log: each block's key, place and size, a ring | the blocks, a ring

One lock guards the log, and is held only to find a block or to reserve room for one. A block is copied in or out under
a lock on its own bytes.
"""

import mmap
import pickle
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.blocks.cache import Cache, copy_if_held
from episodepipes.core.blocks.shared_file import SharedFile, digest_name, round_up

_UNIT = 4096  # what a block takes at least, which bounds the log
_ENTRY = np.dtype([("key", "V16"), ("place", "i8"), ("size", "i8"), ("written", "i8")])
_LOG_LOCK, _RING_LOCKS = 1, 2
_POPULATE_WRITE = 23  # for madvise, from Linux 5.14 on


class _Logged(NamedTuple):
    number: int
    """Counts from 1. It is put in the entry's "written" once the block is whole."""
    place: int
    size: int


class SharedCache(Cache[Hashable]):
    """One worker's access to the blocks in a `file`, beside which lie `arrays_size` bytes for whole keys.

    Raises an `OSError` under a limit on files or address space.
    """

    def __init__(self, descriptor: int, capacity: int, arrays_size: int = 0) -> None:
        wanted = capacity // _UNIT
        self.file = SharedFile(descriptor, mmap.PAGESIZE + wanted * (_ENTRY.itemsize + _UNIT), arrays_size)
        entries = (self.file.blocks_size - mmap.PAGESIZE) // (_ENTRY.itemsize + _UNIT)
        self.capacity, self._start = entries * _UNIT, round_up(8 + entries * _ENTRY.itemsize)
        head = self.file.map(0, self._start)
        self._count, self._log = np.frombuffer(head, np.int64, 1), np.frombuffer(head, _ENTRY, entries, 8)
        self._known: OrderedDict[bytes, _Logged] = OrderedDict()
        self._seen = self._end = 0  # of the log, and of the blocks; neither wraps
        self._ring: mmap.mmap | None = None

    @property
    def size(self) -> int:
        """The memory in use, when this process last looked."""
        return min(self._end, self.capacity)

    def claim(self, key: Hashable, *, wait: bool, rank: int = 0) -> AbstractContextManager[bool]:
        return self.file.claim(key, wait=wait)

    def get(self, key: Hashable, rows: Ints, out: Array) -> bool:
        with self._find(key) as data:
            if data is None:
                return False
            return _unpickle_rows(data, rows, out) if out.dtype == object else copy_if_held(_view(data, out), rows, out)

    def copy_whole(self, key: Hashable, like: Array) -> Array | None:
        """A copy of a block whose rows are like these."""
        with self._find(key) as data:
            if data is None or like.dtype != object:
                return None if data is None else _view(data, like).copy()
            _unpickle_rows(data, rows := np.arange(data[:8].view(np.int64)[0]), block := np.empty(len(rows), object))
            return block

    @contextmanager
    def _find(self, key: Hashable) -> Iterator[Array | None]:
        """A block's bytes, which stay as they are while this lasts."""
        data = None
        with ExitStack() as reading:
            with self.file.locked(_LOG_LOCK, alone=False):
                self._catch_up()
                found = self._known.get(digest_name(key))
                if found is not None and self._log["written"][found.number % len(self._log)] == found.number:
                    data = self._hold(found, reading, alone=False)
            yield data

    def put(self, key: Hashable, block: Array) -> None:
        """Store a block of numbers, or one of objects with no further axis, unless it would take over half the room."""
        data = _pickle_rows(block) if block.dtype == object else np.ascontiguousarray(block).reshape(-1).view(np.uint8)
        if not 0 < len(data) <= self.capacity // 2:
            return
        with ExitStack() as writing:
            with self.file.locked(_LOG_LOCK):
                self._catch_up()
                place = self._end
                if place % self.capacity + len(data) > self.capacity:
                    place += -place % self.capacity
                new = _Logged(self._seen + 1, place, len(data))
                if (room := self._hold(new, writing, alone=True)) is None:
                    return
                self._log[new.number % len(self._log)] = digest_name(key), place, len(data), 0
                self._count[0] = new.number
            assert self._ring is not None
            with suppress(OSError):  # one call, where each fresh page would cost a fault
                self._ring.madvise(_POPULATE_WRITE, place % self.capacity, len(data))
            room[:] = data
            self._log["written"][new.number % len(self._log)] = new.number

    def _hold(self, block: _Logged, until: ExitStack, *, alone: bool) -> Array | None:
        """Lock a block's bytes. The ring is mapped as it grows, and None means that no address space is left."""
        start = block.place % self.capacity
        if self._ring is None or len(self._ring) < start + block.size:
            try:
                self._ring = self.file.map(self._start, min(2 * (start + block.size), self.capacity))
            except OSError:
                return None
        until.enter_context(self.file.locked(_RING_LOCKS + start, block.size, alone=alone))
        return np.frombuffer(self._ring, np.uint8, block.size, start)

    def _catch_up(self) -> None:
        count = int(self._count[0])
        for number in range(max(self._seen, count - len(self._log)) + 1, count + 1):
            key, place, size, _ = self._log[number % len(self._log)].item()
            self._known.pop(key, None)
            self._known[key] = _Logged(number, place, size)
            self._end = place + round_up(size, _UNIT)
        self._seen = count
        while self._known and next(iter(self._known.values())).place < self._end - self.capacity:
            self._known.popitem(last=False)


def _view(data: Array, like: Array) -> Array:
    return data.view(like.dtype).reshape(-1, *like.shape[1:])


def _pickle_rows(block: Array) -> Array:
    """Objects as bytes from which each can be had alone: their count, their bounds and their pickles."""
    try:
        pickles = list(map(pickle.dumps, block))
    except Exception:  # such a block is decoded again when it is wanted
        return np.empty(0, np.uint8)
    head = np.array([len(pickles), *accumulate(map(len, pickles), initial=8 * (len(pickles) + 2))], np.int64)
    return np.frombuffer(b"".join([head.tobytes(), *pickles]), np.uint8)


def _unpickle_rows(data: Array, rows: Ints, out: Array) -> bool:
    numbers = data[: len(data) // 8 * 8].view(np.int64)
    if rows[-1] >= numbers[0]:
        return False
    for place, (start, stop) in enumerate(zip(numbers[rows + 1].tolist(), numbers[rows + 2].tolist(), strict=True)):
        out[place] = pickle.loads(data.data[start:stop])
    return True
