"""A video's frames and their times, as columns."""

import math
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from episodepipes.core import job
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column, Needs
from episodepipes.core.errors import DataError
from episodepipes.core.meter import MISSES
from episodepipes.core.shared_blocks import SharedBlocks, key_of
from episodepipes.formats.video.index import Video
from episodepipes.formats.video.pool import active_pool, kept_decoder
from episodepipes.formats.video.shared import Wanted, read_shared
from episodepipes.formats.video.times import frame_times
from episodepipes.storage.blocks import BlockColumn, Reading, active_reading

_LARGEST_BLOCK = 64 * 2**20  # a group of large frames is cached in parts, as the whole could fill the cache
_HUGE = 2**20
_READ_ON = 32 * 1024  # bytes by which FFmpeg reads past a packet
_COSTLY = 16  # frames in a block, from which decoding it again and again is worth a warning


class _Block:
    """Room for a group's frames, of which the first `filled` are decoded."""

    def __init__(self, first: int, frames: Array) -> None:
        self.first, self.filled = first, 0
        self.frames, self.nbytes = frames, frames.nbytes
        self.lock = threading.Lock()


class FramesColumn(Column):
    def __init__(self, video: Video) -> None:
        super().__init__(video.length, *video.layout)
        self._video = video
        self._key_ = f"{video.file._stamp}\0{video.stream}\0{video.pixels}"
        self._frame_bytes = video.layout.nbytes
        most = max(_LARGEST_BLOCK // self._frame_bytes, 1)
        groups = np.append(video.firsts, video.length)
        long = np.flatnonzero(np.diff(groups) > most)
        self._bounds = np.unique(np.concatenate([groups, *(np.arange(groups[g], groups[g + 1], most) for g in long)]))
        self._largest = int(np.diff(self._bounds).max()) * self._frame_bytes

    def read(self, steps: Ints, out: Array) -> None:
        reading = active_reading()
        if 2 * self._largest > (reading.shared or reading.cache).capacity:
            job.count(MISSES)
            with kept_decoder(self._video, int(steps[0])) as decoder:
                decoder.read(steps, out)
        elif reading.shared is not None:
            wanted = [Wanted(key_of(self._key_, part[0]), *part) for part in self._by_block(steps, out)]
            for block in read_shared(self._video, reading.shared, wanted, whole=not reading.scattered):
                self._count(reading, block.first, block.stop)
        else:
            for first, stop, some, rows in self._by_block(steps, out):
                own = reading.cache.get((self._key_, first), partial(self._new_block, reading, first, stop))
                if own.filled <= (last := int(some[-1]) - first):
                    self._fill(own, last + 1)
                own.frames.take(some - first, 0, rows, "clip")

    def _needs_(self, start: int, stop: int) -> Needs:
        video = self._video
        first, last = video.firsts.searchsorted([start, stop - 1], "right").tolist()
        begin = int(video.places[first - 1])
        end = int(video.places[last]) + _READ_ON if last < len(video.places) else video.file.size
        spans = video.file._spans(begin, end - begin)
        return spans, not spans

    def _shared_frame(self, shared: SharedBlocks, step: int) -> memoryview | None:
        """Its bytes, if they are there."""
        bounds = self._bounds.data  # whose items are plain ints
        first = bounds[bisect_right(bounds, step) - 1]
        block, start = shared.find(key_of(self._key_, first)), (step - first) * self._frame_bytes
        return None if block is None or start >= len(block) else block[start : start + self._frame_bytes]

    def _by_block(self, steps: Ints, out: Array) -> Iterator[tuple[int, int, Ints, Array]]:
        """Each block's first step and stop, with the steps that lie in it and their part of `out`."""
        after = self._bounds.searchsorted(steps, "right")
        firsts, stops, begin = self._bounds[after - 1].tolist(), self._bounds[after].tolist(), 0
        while begin < len(firsts):
            end = bisect_right(firsts, firsts[begin], begin)
            yield firsts[begin], stops[begin], steps[begin:end], out[begin:end]
            begin = end

    def _count(self, reading: Reading, first: int, stop: int) -> None:
        if stop - first >= _COSTLY:
            reading.decoded.append((self._key_, first))

    def _new_block(self, reading: Reading, first: int, stop: int) -> _Block:
        self._count(reading, first, stop)
        shape, cache = (stop - first, *self.step_shape), reading.cache
        # The arena's huge pages cost far less to touch than the heap's small ones.
        room = cache.arena.room(shape, self.dtype, cache.capacity) if math.prod(shape) >= _HUGE else None
        return _Block(first, np.empty(shape, self.dtype) if room is None else room.steps)

    def _fill(self, block: _Block, count: int) -> None:
        with block.lock:
            if block.filled >= count:
                return
            pool, step = active_pool(), block.first + block.filled
            decoder = pool.take(self._video, step)
            # If its decoder has gone, starting over should happen only once.
            again = block.filled and not decoder.leads_to(step)
            decoder.read(np.arange(step, block.first + count), block.frames[block.filled : count])
            block.filled = count
            if again and count < len(block.frames):
                with suppress(DataError):  # in frames that nobody has asked for yet
                    decoder.read(block.first + np.arange(count, len(block.frames)), block.frames[count:])
                    block.filled = len(block.frames)
            pool.put(decoder, unfinished=block.filled < len(block.frames))

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        some = max(2**20 // self._frame_bytes, 1)
        for first in range(start, stop, some):
            yield from self[first : min(first + some, stop)]


class TimesColumn(BlockColumn):
    def __init__(self, video: Video) -> None:
        super().__init__(video.length, (), np.float64)
        self._video = video
        self._key_ = f"{video.file._stamp}\0{video.stream}\0times"

    def _needs_(self, start: int, stop: int) -> Needs:
        return self._video.file._spans(0, self._video.file.size), True

    def _decode(self) -> Array:
        return frame_times(self._video)
