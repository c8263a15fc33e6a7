"""Rows of an encoded column, from the cache or from decoding their blocks. Two who want a block decode it once."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, Protocol

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.meter import HITS, MISSES
from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import Session, count
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import copy_steps
from episodepipes.reading.cache import BlockCache
from episodepipes.reading.shared import SharedBlocks, key_of

Unit = Literal["block", "prefix", "step"]
_LARGE_STEP = 128 * 1024  # bytes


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
    def _decoded_(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array: ...


@dataclass
class Reading:
    """Where the blocks of one batch are kept."""

    cache: BlockCache
    shared: SharedBlocks | None = None
    """In a worker process: where blocks of numbers go instead."""
    scattered: bool = True
    """Whether windows come from anywhere, so that the steps beside one are not wanted soon."""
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
        end = len(rows) if rows[-1] < block.stop else int(rows.searchsorted(block.stop))
        wanted = _Wanted(column, block, rows[begin:end], out[begin:end], reading)
        if wanted.copied():
            count(HITS)
        else:
            done &= wanted.decoded(session, wait, keep, rows if batch_rows is None else batch_rows)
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


class _Wanted:
    """Some rows of one block, and their place."""

    def __init__(self, column: Encoded, block: Block, rows: Ints, out: Array, reading: Reading) -> None:
        self._column, self._block, self._rows, self._out, self._reading = column, block, rows, out, reading
        self._key = column._key_, block.number
        self._size = (block.stop - block.first) * Layout(out.shape[1:], out.dtype).nbytes
        shared = reading.shared
        suits = shared is not None and out.dtype.kind in "biufc" and 0 < self._size <= shared.capacity // 2
        self._shared = shared if suits else None

    def copied(self) -> bool:
        """Copy them, if they are cached."""
        if self._copied_from(self._reading.find(self._key)):
            return True
        if self._shared is None:
            return False
        with self._shared.found(key_of(self._key)) as data:
            return data is not None and self._copied_from(self._as_rows(data))

    def _copied_from(self, values: Array | None) -> bool:
        if values is None or self._rows[-1] - self._block.first >= len(values):
            return False
        copy_steps(values, self._rows - self._block.first, self._out)
        return True

    def _as_rows(self, data: memoryview) -> Array:
        return np.frombuffer(data, self._out.dtype).reshape(-1, *self._out.shape[1:])

    def decoded(self, session: Session, wait: bool, keep: bool, batch_rows: Ints) -> bool:
        column, block, cache, shared = self._column, self._block, self._reading.cache, self._shared
        if column.unit == "prefix" and not self._worth_keeping():
            count(MISSES)
            _decode_into(column, block, self._rows, self._out, session)
            return True
        with shared.claim(key_of(self._key), wait=wait) if shared else cache.claim(self._key, wait=wait) as mine:
            if not mine:
                return False
            if self.copied():
                count(HITS)
            elif not keep and shared is None and len(self._rows) == block.stop - block.first:
                _decode_into(column, block, self._rows, self._out, session)
                _note(column, self._key, self._out, self._reading)
            else:
                self._through_cache(session, batch_rows)
        return True

    def _worth_keeping(self) -> bool:
        """Large frames cost about as much to convert and keep as to decode, so they must prove to be wanted again."""
        reading, cache = self._reading, self._reading.cache
        if self._shared is None and 2 * self._size > cache.capacity - cache.reserved:
            return False
        if not reading.scattered or self._out[0].nbytes < _LARGE_STEP:
            return True
        if self._key not in reading.passed and cache.asked_before(self._key, self._size):
            return True
        reading.passed.add(self._key)
        return False

    def _through_cache(self, session: Session, batch_rows: Ints) -> None:
        """A group of frames is first decoded as far as it is wanted, and made whole if more is wanted later.

        Another process cannot go on where this one's decoder stopped, so if the rest is wanted soon it is done now.
        """
        column, block, reading = self._column, self._block, self._reading
        begun, stop = self._begun() if column.unit == "prefix" else self._out[:0], block.stop
        if column.unit == "prefix" and not len(begun) and (reading.scattered or self._shared is None):
            stop = int(batch_rows[batch_rows.searchsorted(block.stop) - 1]) + 1
        values = np.empty((stop - block.first, *self._out.shape[1:]), self._out.dtype)
        rows = np.arange(block.first + len(begun), stop)
        try:
            if len(begun):
                values[: len(begun)] = begun
                _decode_into(column, block, rows, values[len(begun) :], session)
            else:
                values = column._decoded_(block.number, rows, values, session)
        except DataError:
            if column.unit == "block":
                raise
            # The damage may lie beyond what is wanted, and no cache may change which rows fail.
            return _decode_into(column, block, self._rows, self._out, session)
        if not len(begun):
            _note(column, self._key, values, reading)
        reading.latest = self._key, values
        if self._shared is None:
            reading.cache.put(self._key, values)
        else:
            self._shared.put(key_of(self._key), np.ascontiguousarray(values))
        self._copied_from(values)

    def _begun(self) -> Array:
        """The first rows of the block, as far as they are cached."""
        if self._shared is None:
            values = self._reading.find(self._key)
            return self._out[:0] if values is None else values
        with self._shared.found(key_of(self._key)) as data:
            return self._out[:0] if data is None else self._as_rows(data).copy()
