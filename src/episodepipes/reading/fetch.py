"""Rows of an encoded column, from the cache or from decoding their blocks. Two who want a block decode it once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Literal, NamedTuple, Protocol

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.meter import HITS, MISSES, VIDEO
from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import Session, count
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import copy_steps
from episodepipes.reading.cache import BlockCache
from episodepipes.reading.shared import SharedBlocks, key_of

Unit = Literal["block", "prefix", "step"]
_LARGE_STEP = 128 * 1024  # bytes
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


def fetch(
    column: Encoded,
    rows: Ints,
    out: Array,
    reading: Reading,
    session: Session,
    *,
    wait: bool = True,
    keep: bool = True,
    batch_rows: Ints | None = None,
) -> bool:
    """Fill `out` with these ascending rows.

    - Without `wait`, a block that another worker is decoding is passed over, and the result is then False.
    - Without `keep`, a block that goes whole into `out` is not also cached.
    - `batch_rows` are all rows of the column that this batch will ask for.
    """
    if column.unit == "step":
        count(MISSES)
        _decode_into(column, column._block_at_(int(rows[0])), rows, out, session)
        return True
    begin, done = 0, True
    while begin < len(rows):
        block = column._block_at_(int(rows[begin]))
        page = _Page(column, block, int(rows[begin]), out, reading)
        end = len(rows) if rows[-1] < page.stop else int(rows.searchsorted(page.stop))
        wanted = _Wanted(page, rows[begin:end], out[begin:end])
        if wanted.copied():
            count(HITS)
        else:
            began = perf_counter()
            done &= wanted.decoded(session, wait, keep, rows if batch_rows is None else batch_rows)
            if column.unit == "prefix":
                count(VIDEO, perf_counter() - began)
        begin = end
    return done


def whole_block(column: Encoded, block: Block, reading: Reading, session: Session) -> Array:
    """For a column whose layout only decoding shows."""
    key = column._key_, block.number
    with reading.cache.claim(key, wait=True):
        if (values := reading.find(key)) is None or len(values) < block.stop - block.first:
            values = column._decoded_(block.number, np.arange(block.first, block.stop), None, session)
            _note(column, key, values, reading)
            reading.latest = key, values
            reading.cache.put(key, values)
    return values


def _decode_into(column: Encoded, block: Block, rows: Ints, out: Array, session: Session) -> None:
    if (values := column._decoded_(block.number, rows, out, session)) is not out:
        out[...] = values


def _note(column: Encoded, key: Hashable, values: Array, reading: Reading) -> None:
    count(MISSES)
    if values.nbytes > column.cheap_below:
        reading.decoded.append(key)


class _Page:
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

    def through(self, start: int, stop: int) -> Iterator[_Page]:
        """The pages of its block that hold any of these rows."""
        while start < stop:
            yield (page := _Page(self.column, self.block, start, self._like, self.reading))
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
            _decode_into(self.column, self.block, rows, values[len(begun) :], session)
        else:
            values = self.column._decoded_(self.block.number, rows, values, session)
            _note(self.column, self.key, values, self.reading)
        self.reading.latest = self.key, values
        if self.shared is None:
            self.reading.cache.put(self.key, values)
        else:
            self.shared.put(key_of(self.key), np.ascontiguousarray(values))
        return values


class _Wanted:
    """Some rows of one page, and their place."""

    def __init__(self, page: _Page, rows: Ints, out: Array) -> None:
        self._page, self._rows, self._out, self._reading = page, rows, out, page.reading

    def copied(self) -> bool:
        return self._page.copy(self._rows, self._out)

    def decoded(self, session: Session, wait: bool, keep: bool, batch_rows: Ints) -> bool:
        page, shared = self._page, self._page.shared
        if page.column.unit == "prefix" and not self._worth_keeping():
            count(MISSES)
            self._straight(session)
            return True
        key, cache = page.block_key, self._reading.cache
        with shared.claim(key_of(key), wait=wait) if shared else cache.claim(key, wait=wait) as mine:
            if not mine:
                return False
            if self.copied():
                count(HITS)
            elif not keep and shared is None and len(self._rows) == page.stop - page.first:
                self._straight(session)
                _note(page.column, page.key, self._out, self._reading)
            elif page.column.unit == "block":
                page.copy_from(page.extend(self._out[:0], page.stop, session), self._rows, self._out)
            else:
                try:
                    self._from_prefix(session, batch_rows)
                except DataError:  # The damage may lie outside what is wanted, and no cache may change which rows fail.
                    self._straight(session)
        return True

    def _straight(self, session: Session) -> None:
        _decode_into(self._page.column, self._page.block, self._rows, self._out, session)

    def _worth_keeping(self) -> bool:
        """Large frames cost as much to convert and keep as to decode. In a shuffle, that pays only if all fit."""
        page, reading, cache = self._page, self._reading, self._reading.cache
        if page.shared is None and 2 * page.size > cache.capacity - cache.reserved:
            return False
        if not reading.scattered or page.column._full_size_() < _LARGE_STEP:
            return True
        share = (
            page.size * cache.capacity // max(page.capacity, 1)
        )  # if the cache is shared, this process's own is smaller
        if page.key not in reading.passed and cache.fits_and_recurs(page.key, share):
            return True
        reading.passed.add(page.key)
        return False

    def _from_prefix(self, session: Session, batch_rows: Ints) -> None:
        """A page of frames is first decoded as far as it is wanted, and made whole if more is wanted later.

        Unless windows are scattered, the frames on the way are wanted soon, and are kept. So are those beyond, if the
        cache is shared, as another process cannot go on where this one's decoder stopped.
        """
        page, reading = self._page, self._reading
        begun, stop, most = (
            page.begun(),
            page.stop,
            page.capacity * 3 // 4 * (page.stop - page.first) // max(page.size, 1),
        )
        if not len(begun) and (reading.scattered or page.shared is None):
            stop = int(batch_rows[batch_rows.searchsorted(page.stop) - 1]) + 1
        if not reading.scattered:
            reached = reading.cache.reach((page.block_key, reading.turn), stop) or page.block.first
            if 0 < page.first - reached <= most:
                for passed in page.through(reached, page.first):
                    passed.extend(passed.begun(), passed.stop, session)
        page.copy_from(page.extend(begun, stop, session), self._rows, self._out)
        if not reading.scattered and page.shared is not None and page.block.stop - page.first <= most // 2:
            for later in page.through(page.stop, page.block.stop):
                later.extend(later.begun(), later.stop, session)
