"""Columns that must decode a block to give a step, and the cache that keeps their blocks."""

import threading
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from episodepipes.core.arrays import Array, Ints, Layout, layout_of, read_only
from episodepipes.core.column import Column, copy_steps
from episodepipes.core.job import count
from episodepipes.core.meter import HITS, MISSES
from episodepipes.core.per_process import PerProcess
from episodepipes.core.shared_blocks import SharedBlocks
from episodepipes.storage.arena import Arena, Placed


class Block(Protocol):
    @property
    def nbytes(self) -> int: ...


B = TypeVar("B", bound=Block)


class BlockCache:
    """The most recently used blocks, up to `capacity` bytes. Two threads that want one block decode it once."""

    def __init__(self, capacity: int, *, gathered: bool = True) -> None:
        self.capacity = capacity
        self.size = 0
        self.gathered = gathered
        """Whether batches are gathered from it, which is what repays copying blocks into the arena."""
        self.arena = Arena()
        self._blocks: OrderedDict[Hashable, Any] = OrderedDict()
        self._coming: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, decode: Callable[[], B]) -> B:
        with self._lock:
            block: B | None = self._blocks.get(key)
            if block is not None:
                self._blocks.move_to_end(key)
                count(HITS)
                return block
            mine: Future[B] = Future()
            coming: Future[B] = self._coming.setdefault(key, mine)
        count(MISSES if coming is mine else HITS)
        if coming is mine:
            try:
                block = decode()
                mine.set_result(block)
            except BaseException as error:
                mine.set_exception(error)
                raise
            finally:
                self._finish(key, block)
        return coming.result()

    def get_all(self, keys: Sequence[Hashable]) -> list[Any] | None:
        """The blocks, if every one is here."""
        with self._lock:
            blocks = list(map(self._blocks.get, keys))
            for key, block in zip(keys, blocks, strict=True):
                if block is None:
                    return None
                self._blocks.move_to_end(key)
        return blocks

    def _finish(self, key: Hashable, block: Block | None) -> None:
        with self._lock:
            del self._coming[key]
            if block is not None and 0 < block.nbytes <= self.capacity:
                self._blocks[key] = block
                self.size += block.nbytes
                while self.size > self.capacity:
                    self.size -= self._blocks.popitem(last=False)[1].nbytes


class Loose(NamedTuple):
    """A block outside the arena."""

    steps: Array
    nbytes: int


@dataclass
class Reading:
    """The reading of one batch. It keeps the latest block whatever the cache's size, so none is decoded twice."""

    cache: BlockCache
    shared: SharedBlocks | None = None
    """In a worker process, where video frames go instead."""
    scattered: bool = True
    decoded: list[Hashable] = field(default_factory=list)
    _key: Hashable = None
    _block: Any = None

    def block(self, column: "BlockColumn") -> Array:
        return self.kept(column._key_, partial(self._decode, column))

    def kept(self, key: Hashable, decode: Callable[[], Placed | Loose]) -> Array:
        if key != self._key:
            self._block, self._key = self.cache.get(key, decode).steps, key
        steps: Array = self._block
        return steps

    def _decode(self, column: "BlockColumn") -> Placed | Loose:
        steps = column._decode()
        if column._costly and steps.nbytes:
            self.decoded.append(column._key_)
        worth = self.cache.gathered and steps.nbytes <= self.cache.capacity
        placed = self.cache.arena.place(steps, self.cache.capacity) if worth else None
        if placed is not None and placed.nbytes <= self.cache.capacity:
            return placed
        return Loose(read_only(steps), steps.nbytes + (column._objects_size() if steps.dtype.hasobject else 0))


current_reading: ContextVar[Reading | None] = ContextVar("current_reading", default=None)

_casual = PerProcess(partial(BlockCache, 256 * 2**20))  # serves columns that are indexed outside collate


def active_reading() -> Reading:
    return current_reading.get() or Reading(_casual.get())


@contextmanager
def scratch_reading() -> Iterator[None]:
    """For going through one episode: nothing is decoded twice within the block, and nothing is kept after it."""
    token = current_reading.set(Reading(BlockCache(2 * 2**30, gathered=False)))
    try:
        yield
    finally:
        current_reading.reset(token)


class BlockColumn(Column):
    """A column that is decoded whole."""

    _costly = True
    """Whether decoding it again and again is worth a warning."""

    @abstractmethod
    def _decode(self) -> Array: ...

    def _objects_size(self) -> int:
        """A guess at the memory behind a column of objects, whose array holds only pointers."""
        return 64 * len(self)

    def _whole(self) -> Array:
        return active_reading().block(self)

    def read(self, steps: Ints, out: Array) -> None:
        copy_steps(self._whole(), steps, out)

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        yield from self[start:stop]


class FoundLayout(BlockColumn):
    """A column whose layout only decoding shows."""

    _found: Layout | None = None

    def _layout_(self) -> Layout:
        if self._found is None:
            self._found = layout_of(self._whole())
        return self._found


def cached_blocks(columns: Sequence[Column]) -> list[Placed] | None:
    """The columns' blocks, if all are in the batch's cache, and rows of one array."""
    reading = current_reading.get()
    if reading is None or not all(issubclass(kind, BlockColumn) for kind in set(map(type, columns))):
        return None
    blocks = reading.cache.get_all([column._key_ for column in columns])
    if blocks is None or set(map(type, blocks)) != {Placed} or len({id(block.rows) for block in blocks}) > 1:
        return None
    count(HITS, len(blocks))
    return blocks
