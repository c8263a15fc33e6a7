"""Rows of an encoded column, from the cache or from decoding their blocks. Two who want a block decode it once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.meter import HITS, MISSES, VIDEO
from episodepipes.base.session import Session, count
from episodepipes.core.arrays import Array, Ints
from episodepipes.reading.pages import Block, Encoded, Page, Reading, decode_into, note_decoded
from episodepipes.reading.shared import key_of

_LARGE_STEP = 128 * 1024  # bytes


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
        decode_into(column, column._block_at_(int(rows[0])), rows, out, session)
        return True
    begin, done = 0, True
    while begin < len(rows):
        block = column._block_at_(int(rows[begin]))
        end = len(rows) if rows[-1] < block.stop else int(rows.searchsorted(block.stop))
        pages = _by_page(column, block, rows[begin:end], out[begin:end], reading)
        if missing := [wanted for wanted in pages if not wanted.copied()]:
            began = perf_counter()
            done &= _decoded(missing, session, wait, keep, rows if batch_rows is None else batch_rows)
            if column.unit == "prefix":
                count(VIDEO, perf_counter() - began)
        begin = end
    return done


def _by_page(column: Encoded, block: Block, rows: Ints, out: Array, reading: Reading) -> Iterator[_Wanted]:
    while rows[-1] >= (page := Page(column, block, int(rows[0]), out, reading)).stop:
        end = int(rows.searchsorted(page.stop))
        yield _Wanted(page, rows[:end], out[:end])
        rows, out = rows[end:], out[end:]
    yield _Wanted(page, rows, out)


def _decoded(missing: list[_Wanted], session: Session, wait: bool, keep: bool, batch_rows: Ints) -> bool:
    """Of those who wait for a block, the one with the earliest rows goes first, so a decoder only goes forwards."""
    page, worth = missing[0].page, [wanted.worth_keeping() for wanted in missing]
    claim: AbstractContextManager[bool]
    if not any(worth) and (page.reading.scattered or page.shared is not None):
        claim = nullcontext(True)
    elif page.shared is not None:
        claim = page.shared.claim(key_of(page.block_key), wait=wait)
    else:
        claim = page.reading.cache.claim(page.block_key, wait=wait, rank=int(missing[0].rows[0]))
    with claim as mine:
        for wanted, kept in zip(missing if mine else (), worth, strict=False):
            if kept:
                wanted.through_cache(session, keep, batch_rows)
            else:
                count(MISSES)
                wanted.straight(session)
    return mine


def whole_block(column: Encoded, block: Block, reading: Reading, session: Session) -> Array:
    """For a column whose layout only decoding shows."""
    key = column._key_, block.number
    with reading.cache.claim(key, wait=True):
        if (values := reading.find(key)) is None or len(values) < block.stop - block.first:
            values = column._decoded_(block.number, np.arange(block.first, block.stop), None, session)
            note_decoded(column, key, values, reading)
            reading.latest = key, values
            reading.cache.put(key, values)
    return values


class _Wanted:
    """Some rows of one page, and their place."""

    def __init__(self, page: Page, rows: Ints, out: Array) -> None:
        self.page, self.rows, self._out = page, rows, out

    def copied(self) -> bool:
        """Copy them, if they are cached."""
        if found := self.page.copy(self.rows, self._out):
            count(HITS)
        return found

    def straight(self, session: Session) -> None:
        decode_into(self.page.column, self.page.block, self.rows, self._out, session)

    def worth_keeping(self) -> bool:
        """Large frames cost as much to convert and keep as to decode. In a shuffle, that pays only if all fit."""
        page, reading, cache = self.page, self.page.reading, self.page.reading.cache
        if page.column.unit == "block":
            return True
        if page.shared is None and 2 * page.size > cache.capacity - cache.reserved:
            return False
        if not reading.scattered or page.column._full_size_() < _LARGE_STEP:
            return True
        share = page.size * cache.capacity // max(page.capacity, 1)  # a shared cache is larger than this process's own
        if page.key not in reading.passed and cache.fits_and_recurs(page.key, share):
            return True
        reading.passed.add(page.key)
        return False

    def through_cache(self, session: Session, keep: bool, batch_rows: Ints) -> None:
        page = self.page
        if self.copied():  # by whoever had the block before
            return
        if not keep and page.shared is None and len(self.rows) == page.stop - page.first:
            self.straight(session)
            note_decoded(page.column, page.key, self._out, page.reading)
        elif page.column.unit == "block":
            page.copy_from(page.extend(self._out[:0], page.stop, session), self.rows, self._out)
        else:
            try:
                self._from_prefix(session, batch_rows)
            except DataError:  # The damage may lie outside what is wanted, and no cache may change which rows fail.
                self.straight(session)

    def _from_prefix(self, session: Session, batch_rows: Ints) -> None:
        """A page of frames is first decoded as far as it is wanted, and made whole if more is wanted later.

        Unless windows are scattered, the frames on the way are wanted soon, and are kept. So are those beyond, unless
        the decoder will wait there: few decoders of large frames can, and none for another process.
        """
        page, reading = self.page, self.page.reading
        begun, stop, most = (
            page.begun(),
            page.stop,
            page.capacity * 3 // 4 * (page.stop - page.first) // max(page.size, 1),
        )
        can_go_on = page.shared is None and page.column._full_size_() < _LARGE_STEP
        if not len(begun) and (reading.scattered or can_go_on):
            stop = int(batch_rows[batch_rows.searchsorted(page.stop) - 1]) + 1
        if not reading.scattered:
            reached = reading.cache.reach((page.block_key, reading.turn), stop) or page.block.first
            if 0 < page.first - reached <= most:
                for passed in page.through(reached, page.first):
                    passed.extend(passed.begun(), passed.stop, session)
        page.copy_from(page.extend(begun, stop, session), self.rows, self._out)
        if not reading.scattered and not can_go_on and page.block.stop - page.stop <= most // 4:
            for later in page.through(page.stop, page.block.stop):
                later.extend(later.begun(), later.stop, session)
