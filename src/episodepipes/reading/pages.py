"""Where decoded rows are kept: in pages, each of which is a block or a part of one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, Protocol

import numpy as np

from episodepipes.base.meter import MISSES
from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import Session, count
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import copy_steps
from episodepipes.reading.cache import BlockCache
from episodepipes.reading.shared import SharedBlocks, key_of

Unit = Literal["block", "prefix", "step"]
_LARGEST_PAGE = 64 * 2**20  # bytes


class Block(NamedTuple):
    number: int
    first: int
    stop: int


class Encoded(Protocol):
    """What fetching needs of an `EncodedColumn`."""

    unit: Unit
    cheap_below: float

    @property
    def _key_(self) -> Hashable: ...
    def _block_at_(self, row: int) -> Block: ...

    def _full_size_(self) -> int: ...
    def _decoded_(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array: ...


@dataclass
class Reading:
    """Where the blocks of one batch are kept."""

    cache: BlockCache
    shared: SharedBlocks | None = None
    """In a worker process: where blocks of numbers go instead."""
    scattered: bool = True
    """Whether windows come from anywhere, so that the steps beside one are not wanted soon."""
    turn: Hashable = None
    """The same throughout one pass over the data."""
    decoded: list[Hashable] = field(default_factory=list)
    """The blocks that were costly."""
    latest: tuple[Hashable, Array] | None = None
    """Kept whatever the cache's size, so that a batch decodes no block twice."""

    passed: set[Hashable] = field(default_factory=set)
    """The blocks of which it decoded only the wanted rows."""

    def find(self, key: Hashable) -> Array | None:
        return self.latest[1] if self.latest is not None and self.latest[0] == key else self.cache.find(key)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Serve the columns that are indexed meanwhile, as by `derive` or by a user's `read`, which takes no cache."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Reading | None] = ContextVar("reading", default=None)
_casual = PerProcess(partial(BlockCache, 256 * 2**20))  # serves columns that are indexed outside collate


def active_reading() -> Reading:
    return _active.get() or Reading(_casual.get())


@contextmanager
def scratch_reading() -> Iterator[None]:
    """For going through one episode: nothing is decoded twice meanwhile, and nothing is kept afterwards."""
    with Reading(BlockCache(2 * 2**30)).active():
        yield


def decode_into(column: Encoded, block: Block, rows: Ints, out: Array, session: Session) -> None:
    if (values := column._decoded_(block.number, rows, out, session)) is not out:
        out[...] = values


def note_decoded(column: Encoded, key: Hashable, values: Array, reading: Reading) -> None:
    count(MISSES)
    if values.nbytes > column.cheap_below:
        reading.decoded.append(key)


class Page:
    """What is cached as one: a block or, as a long group of frames could fill the cache, its part around `row`."""

    def __init__(self, column: Encoded, block: Block, row: int, like: Array, reading: Reading) -> None:
        self.column, self.block, self.reading, self._like = column, block, reading, like
        self.first, self.stop, step_size = block.first, block.stop, like[:1].nbytes
        shared = reading.shared if like.dtype.kind in "biufc" and step_size else None
        self.capacity = reading.cache.capacity if shared is None else shared.capacity
        if column.unit == "prefix":
            length = max(min(_LARGEST_PAGE, self.capacity // 8) // max(step_size, 1), 1)
            self.first = row - (row - block.first) % length
            self.stop = min(self.first + length, block.stop)
        self.size = (self.stop - self.first) * step_size
        self.shared = shared if self.size <= self.capacity // 2 else None
        self.block_key = column._key_, block.number
        self.key = self.block_key if self.first == block.first else (*self.block_key, self.first)

    def through(self, start: int, stop: int) -> Iterator[Page]:
        """The pages of its block that hold any of these rows."""
        while start < stop:
            yield (page := Page(self.column, self.block, start, self._like, self.reading))
            start = page.stop

    def copy(self, rows: Ints, out: Array) -> bool:
        """False if they are not cached."""
        if self.copy_from(self.reading.find(self.key), rows, out):
            return True
        if self.shared is None:
            return False
        with self.shared.found(key_of(self.key)) as data:
            return data is not None and self.copy_from(self._as_rows(data), rows, out)

    def copy_from(self, values: Array | None, rows: Ints, out: Array) -> bool:
        if values is None or rows[-1] - self.first >= len(values):
            return False
        copy_steps(values, rows - self.first, out)
        return True

    def _as_rows(self, data: memoryview) -> Array:
        return np.frombuffer(data, self._like.dtype).reshape(-1, *self._like.shape[1:])

    def begun(self) -> Array:
        """Its first rows, as far as they are cached."""
        if self.shared is None:
            values = self.reading.find(self.key)
            return self._like[:0] if values is None else values
        with self.shared.found(key_of(self.key)) as data:
            return self._like[:0] if data is None else self._as_rows(data).copy()

    def extend(self, begun: Array, stop: int, session: Session) -> Array:
        """Decode and cache it, from the end of what was `begun` up to row `stop`."""
        if self.first + len(begun) >= stop:
            return begun
        values = np.empty((stop - self.first, *self._like.shape[1:]), self._like.dtype)
        rows = np.arange(self.first + len(begun), stop)
        if len(begun):
            values[: len(begun)] = begun
            decode_into(self.column, self.block, rows, values[len(begun) :], session)
        else:
            values = self.column._decoded_(self.block.number, rows, values, session)
            note_decoded(self.column, self.key, values, self.reading)
        self.reading.latest = self.key, values
        if self.shared is None:
            self.reading.cache.put(self.key, values)
        else:
            self.shared.put(key_of(self.key), np.ascontiguousarray(values))
        return values
