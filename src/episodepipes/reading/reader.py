"""Going through whole episodes, one after another, as statistics and writers do."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array
from episodepipes.core.blocks.batch import BatchCache
from episodepipes.core.blocks.cache import MemoryCache
from episodepipes.core.column import Column

_CAPACITY = 2 * 2**30  # bytes
_LEAST_SPARE, _MOST_SPARE = 16 * 2**20, _CAPACITY // 2  # bytes of blocks that no episode in hand has used
_MOST_SEEN = 2**16  # blocks of which it is remembered that they were decoded
_PART = 16 * 2**20  # bytes


class StepReader:
    """The cache of one job that goes through episodes. It serves all threads, and each process has its own.

    Within `episode()`, columns decode nothing twice. A block is then kept for the next episode, which may lie in the
    same array, and is dropped if that one does not use it.

    >>> import episodepipes as ep
    >>> reader, episode = StepReader(), ep.Episode.from_arrays({"x": [1, 2, 3]})
    >>> with reader.episode():
    ...     list(reader.parts(episode["x"], 2))
    [(0, array([1, 2]))]
    """

    def __init__(self) -> None:
        self._kept = PerProcess(_KeptBlocks)

    @contextmanager
    def episode(self, *, once: bool = False) -> Iterator[None]:
        """Serve every column that this thread reads meanwhile. Frames that are read only `once` are not cached."""
        kept = self._kept.get()
        cache, mark = BatchCache(kept.memory, keeps_frames=not once), kept.begin_episode()
        try:
            with cache:
                yield
        finally:
            kept.end_episode(mark, cache.decoded)

    @staticmethod
    def parts(column: Column, length: int) -> Iterator[tuple[int, Array]]:
        """The first `length` steps, few enough at a time to bound memory, each part with the number of its first."""
        some = part_length(column) if length else 1
        for first in range(0, length, some):
            yield first, column[first : min(first + some, length)]


def keep_reader() -> StepReader:
    """Give the reader that the jobs of this iteration share. Its blocks are let go when the iteration ends."""
    with Session.current() as session:
        return session.keep(StepReader, lambda: nullcontext(StepReader()))


def part_length(column: Column) -> int:
    """How many of a column's steps are read at once."""
    return max(_PART // max(column._layout_().nbytes, 1), 1)


class _KeptBlocks:
    """Each episode in hand has put a mark in the cache, so the blocks after that mark were used since it began."""

    def __init__(self) -> None:
        self.memory, self._lock = MemoryCache(_CAPACITY), threading.Lock()
        self._marks: set[Hashable] = set()
        self._seen: set[int] = set()
        self._spare = _LEAST_SPARE

    def begin_episode(self) -> Hashable:
        with self._lock:
            self._marks.add(mark := object())
            self.memory.put(mark, np.zeros(1024, np.uint8))  # about what an entry costs, so that old marks are dropped
        return mark

    def end_episode(self, mark: Hashable, decoded: list[Hashable]) -> None:
        """A block that had to be decoded again shows that episodes come back to their files, so more is then kept."""
        with self._lock:
            if len(self._seen) > _MOST_SEEN:
                self._seen.clear()
            for key in decoded:
                if hash(key) in self._seen and (block := self.memory.find(key)) is not None:
                    self._spare = min(self._spare + block.nbytes, _MOST_SPARE)
                self._seen.add(hash(key))
            self.memory.shrink(self._spare, keep_from=self._marks)
            self._marks.remove(mark)
