"""How far to decode a group of frames, and which of its frames to keep. It serves every column of the unit "prefix".

A long group could fill the cache, so it is cached in pages. A page may hold only its first frames.
"""

import threading
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.meter import HITS, MISSES, VIDEO
from episodepipes.base.session import count
from episodepipes.core.arrays import Array, Ints, copy_steps
from episodepipes.core.blocks.batch import BatchCache
from episodepipes.core.blocks.cache import MemoryCache
from episodepipes.core.blocks.cuts import Block, Blocks

_LARGEST_PAGE = 64 * 2**20  # bytes
_LEAST_PAGES = 8  # that a cache has room for
_LARGE_FRAME = 128 * 1024  # bytes from which a frame costs as much to convert and keep as to decode
_ON_THE_WAY = 3 / 4  # the share of the cache that frames before the wanted ones may take
_BEYOND = 3 / 16  # and frames after them
_FRAMES_AN_ASK = 64  # a page is asked for once more, for each so many frames, before keeping all of them pays
_MOST_REACHED = 4096  # groups of which it is remembered how far they were decoded


class _History:
    """What the batches that share a cache have asked for so far."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked: dict[Hashable, int] = {}
        self._asked_size = 0
        self._reached: OrderedDict[Hashable, int] = OrderedDict()

    def fits_and_recurs(self, key: Hashable, size: int, capacity: int, times: int) -> bool:
        """Whether a page was asked about so many `times` before, and all that were would fit `capacity` together."""
        with self._lock:
            if self._asked_size > capacity:
                self._asked.clear()
                return False
            before = self._asked.get(key, 0)
            self._asked[key] = before + 1
            if not before:
                self._asked_size += size
        return before >= times

    def reach(self, key: Hashable, row: int) -> int | None:
        """Note that a group is about to be decoded up to `row`. Gives the furthest that was noted before."""
        with self._lock:
            before = self._reached.pop(key, None)
            self._reached[key] = max(row, before or 0)
            if len(self._reached) > _MOST_REACHED:
                self._reached.popitem(last=False)
        return before


_histories: WeakKeyDictionary[MemoryCache, _History] = WeakKeyDictionary()


class _PageRows(NamedTuple):
    """Some rows of one page, and the array for them."""

    page: range
    rows: Ints
    out: Array
    keep: bool = False
    """Whether the page is worth keeping."""


def fetch_frames(blocks: Blocks, rows: Ints, out: Array, cache: BatchCache, wait: bool, batch_rows: Ints) -> bool:
    """`fetch` for groups of frames. The rows of neighbouring groups that are not to be kept go to one `decode`."""
    done, put_off = True, 0
    for block, part in blocks.split(rows):
        group = _Group(blocks, block, out, cache, batch_rows)
        missing = group.copy_cached(rows[part], out[part])
        whole = sum(len(wanted.rows) for wanted in missing) == part.stop - part.start
        if not (blocks.spans and whole and group.is_private(missing)):
            _decode_unkept(blocks, rows[put_off : part.start], out[put_off : part.start])
            done &= not missing or group.decode(missing, wait)
            put_off = part.stop
    _decode_unkept(blocks, rows[put_off:], out[put_off:])
    return done


def _decode_unkept(blocks: Blocks, rows: Ints, out: Array) -> None:
    if len(rows):
        began = perf_counter()
        blocks.decode_into(blocks.at(rows.item(0)), rows, out)
        count(MISSES)
        count(VIDEO, perf_counter() - began)


class _Group:
    """One group of frames, while a batch reads from it. `batch_rows` are all that it wants of the column."""

    def __init__(self, blocks: Blocks, block: Block, like: Array, cache: BatchCache, batch_rows: Ints) -> None:
        self._blocks, self._block, self._cache, self._batch_rows = blocks, block, cache, batch_rows
        self._none = like[:0]
        self._key, self._frame_size = (blocks.key, block.number), max(like[:1].nbytes, 1)
        self._backing = cache.backing(like, 1)
        self._shared = None if self._backing is cache.memory else cache.shared
        self._large = (blocks.decoded_size or self._frame_size) >= _LARGE_FRAME
        self._page_length = max(min(_LARGEST_PAGE, self._backing.capacity // _LEAST_PAGES) // self._frame_size, 1)

    def copy_cached(self, rows: Ints, out: Array) -> list[_PageRows]:
        """Fill `out` with those of these ascending rows that are cached, and give the others."""
        missing = (wanted for wanted in self._split_by_page(rows, out) if not self._copy_page(wanted))
        return [_PageRows(page, rows, out, self._is_worth_keeping(page)) for page, rows, out, _ in missing]

    def is_private(self, missing: list[_PageRows]) -> bool:
        """Whether no other worker would gain from this one's decoding, so that it needs no claim."""
        return (self._cache.scattered or self._shared is not None) and not any(wanted.keep for wanted in missing)

    def decode(self, missing: list[_PageRows], wait: bool) -> bool:
        """False if another worker is decoding the group, and `wait` is unset.

        Of the threads that wait, the one with the earliest rows goes first, so that a decoder only goes forwards.
        """
        began, rank = perf_counter(), int(missing[0].rows[0])
        claim = nullcontext(True) if self.is_private(missing) else self._backing.claim(self._key, wait=wait, rank=rank)
        with claim as claimed:
            if not claimed:
                return False
            for wanted in missing:
                if wanted.keep:
                    self._decode_and_keep(wanted)
                else:
                    count(MISSES)
                    self._blocks.decode_into(self._block, wanted.rows, wanted.out)
        count(VIDEO, perf_counter() - began)
        return True

    # Pages.

    def _page_at(self, row: int) -> range:
        first = row - (row - self._block.first) % self._page_length
        return range(first, min(first + self._page_length, self._block.stop))

    def _page_key(self, page: range) -> Hashable:
        return self._key if page.start == self._block.first else (*self._key, page.start)

    def _split_by_page(self, rows: Ints, out: Array) -> Iterator[_PageRows]:
        while rows.item(-1) >= (page := self._page_at(rows.item(0))).stop:
            end = bisect_left(rows, page.stop)
            yield _PageRows(page, rows[:end], out[:end])
            rows, out = rows[end:], out[end:]
        yield _PageRows(page, rows, out)

    def _copy_page(self, wanted: _PageRows) -> bool:
        page = wanted.page
        if found := self._cache.get(self._page_key(page), wanted.rows - page.start, wanted.out, self._backing):
            count(HITS)
        return found

    def _find_begun(self, page: range) -> Array:
        """A page's first frames, as far as they are cached."""
        key = self._page_key(page)
        frames = self._cache.find(key) if self._shared is None else self._shared.copy_whole(key, self._none)
        return self._none if frames is None else frames

    def _extend(self, page: range, begun: Array, stop: int) -> Array:
        """Decode and cache a page, from the end of the frames that it has `begun` with up to row `stop`."""
        if page.start + len(begun) >= stop:
            return begun
        frames, key = np.empty((stop - page.start, *begun.shape[1:]), begun.dtype), self._page_key(page)
        frames[: len(begun)] = begun
        self._blocks.decode_into(self._block, np.arange(page.start + len(begun), stop), frames[len(begun) :])
        if not len(begun):
            self._cache.note_decoded(key, frames, self._blocks.cheap_below)
        self._cache.hold(key, frames)
        self._backing.put(key, frames)
        return frames

    def _complete_pages(self, start: int, stop: int) -> None:
        """Decode and cache all of each page that holds any of these rows."""
        while start < stop:
            page = self._page_at(start)
            self._extend(page, self._find_begun(page), page.stop)
            start = page.stop

    # What to decode, and what to keep.

    @property
    def _history(self) -> _History:
        memory = self._cache.memory
        return _histories.get(memory) or _histories.setdefault(memory, _History())

    def _is_worth_keeping(self, page: range) -> bool:
        """In a shuffle, keeping large frames pays only if all of them fit."""
        cache, key, size = self._cache, self._page_key(page), len(page) * self._frame_size
        if not cache.keeps_frames:
            return False
        if self._shared is None and 2 * size > cache.memory.capacity - cache.memory.reserved:
            return False
        if not (cache.scattered and self._large):
            return True
        times = 1 + len(page) // _FRAMES_AN_ASK
        if key not in cache.passed and self._history.fits_and_recurs(key, size, self._backing.capacity, times):
            return True
        cache.passed.add(key)
        return False

    def _decode_and_keep(self, wanted: _PageRows) -> None:
        if self._copy_page(wanted):  # whoever had the claim before has decoded it
            return
        try:
            self._decode_pages(wanted)
        except DataError:  # The damage may lie outside what is wanted, and no cache may change which rows fail.
            self._blocks.decode_into(self._block, wanted.rows, wanted.out)

    def _decode_pages(self, wanted: _PageRows) -> None:
        """Decode a page as far as it is wanted the first time, and whole if more is wanted later.

        Unless windows are scattered, the frames on the way are wanted soon, and are kept. So are the frames beyond,
        unless the decoder will wait where it stops: few decoders of large frames can, and none for another process.
        """
        page, scattered = wanted.page, self._cache.scattered
        room = self._backing.capacity / self._frame_size  # in frames
        decoder_waits = self._shared is None and not self._large
        begun, stop = self._find_begun(page), page.stop
        if not len(begun) and (scattered or decoder_waits):
            stop = int(self._batch_rows[self._batch_rows < page.stop].max()) + 1
        if not scattered:
            reached = self._history.reach((self._key, self._cache.turn), stop) or self._block.first
            if page.start - reached <= _ON_THE_WAY * room:
                self._complete_pages(reached, page.start)
        copy_steps(self._extend(page, begun, stop), wanted.rows - page.start, wanted.out)
        if not scattered and not decoder_waits and self._block.stop - page.stop <= _BEYOND * room:
            self._complete_pages(page.stop, self._block.stop)
