"""A video's frames and their times, as columns."""

import math
import threading
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column
from episodepipes.formats.video.index import Video, frame_times
from episodepipes.formats.video.pool import active_pool, kept_decoder
from episodepipes.storage.blocks import BlockColumn, Reading, active_reading

_LARGEST_BLOCK = 64 * 2**20  # a group of large frames is cached in parts, as the whole could fill the cache
_HUGE = 2**20
_COSTLY = 16  # frames in a block, from which decoding it again and again is worth a warning


class _Block:
    """Room for a group's frames, of which the first `filled` are decoded."""

    def __init__(self, first: int, frames: Array) -> None:
        self.first, self.filled = first, 0
        self.frames, self.nbytes = frames, frames.nbytes
        self.lock = threading.Lock()


class FramesColumn(Column):
    def __init__(self, video: Video) -> None:
        super().__init__(video.length, video.shape, np.uint8)
        self._video = video
        self._key = f"{video.file._stamp}\0{video.stream}"
        self._frame_bytes = math.prod(video.shape)
        most = max(_LARGEST_BLOCK // self._frame_bytes, 1)
        groups = np.append(video.firsts, video.length)
        long = np.flatnonzero(np.diff(groups) > most)
        self._bounds = np.unique(np.concatenate([groups, *(np.arange(groups[g], groups[g + 1], most) for g in long)]))
        self._largest = int(np.diff(self._bounds).max()) * self._frame_bytes

    def read(self, steps: Ints, out: Array) -> None:
        reading, wanted = active_reading(), steps.tolist()
        if 2 * self._largest > reading.cache.capacity:
            with kept_decoder(self._video, wanted[0]) as decoder:
                decoder.read(steps, out)
            return
        stops = self._bounds.searchsorted(steps, "right").tolist()
        begin = 0
        while begin < len(wanted):
            first, stop = self._bounds[stops[begin] - 1 : stops[begin] + 1].tolist()
            end = bisect_left(wanted, stop, begin)
            block = reading.cache.get((self._key, first), partial(self._new_block, reading, first, stop))
            if block.filled <= wanted[end - 1] - first:
                self._fill(block, wanted[end - 1] - first + 1)
            block.frames.take(steps[begin:end] - first, 0, out[begin:end], "clip")
            begin = end

    def _new_block(self, reading: Reading, first: int, stop: int) -> _Block:
        if stop - first >= _COSTLY:
            reading.decoded.append((self._key, first))
        shape, cache = (stop - first, *self.step_shape), reading.cache
        # The arena's huge pages cost far less to touch than the heap's small ones.
        room = cache.arena.room(shape, self.dtype, cache.capacity) if math.prod(shape) >= _HUGE else None
        return _Block(first, np.empty(shape, np.uint8) if room is None else room.steps)

    def _fill(self, block: _Block, count: int) -> None:
        with block.lock:
            if block.filled >= count:
                return
            pool, step = active_pool(), block.first + block.filled
            decoder = pool.take(self._video, step)
            if block.filled and not decoder.leads_to(step):
                count = len(block.frames)  # its decoder has gone, and starting over should happen only once
            decoder.read(np.arange(step, block.first + count), block.frames[block.filled : count])
            block.filled = count
            pool.put(decoder, unfinished=count < len(block.frames))

    def _walk(self, start: int, stop: int) -> Iterator[Any]:
        some = max(2**20 // self._frame_bytes, 1)
        for first in range(start, stop, some):
            yield from self[first : min(first + some, stop)]


class TimesColumn(BlockColumn):
    def __init__(self, video: Video) -> None:
        super().__init__(video.length, (), np.float64)
        self._video = video
        self._key = f"{video.file._stamp}\0{video.stream}\0times"

    def _decode(self) -> Array:
        return frame_times(self._video)
