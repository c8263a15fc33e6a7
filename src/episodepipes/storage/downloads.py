"""Downloads that run ahead of the reads that need them."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from episodepipes.base.session import Session, Workspace, current_workspace
from episodepipes.base.thread_pool import PendingCall, ThreadPool
from episodepipes.storage.disk_cache import disk_cache
from episodepipes.storage.file import File, blocks_on_disk
from episodepipes.storage.remote.chunks import BLOCK, PER_CHUNK, blocks_of

AT_ONCE = 32
_MOST_REMEMBERED = 2**16  # chunks or functions that were asked for
_GAP = 1  # blocks between two ranges that cost less than a request does

Range = tuple[File, int, int]
Download = Range | Callable[[], Iterable[Any]]
"""Some bytes of a file, or a function that finds such ranges by downloads of its own. Equal ones count as one."""
_Chunk = tuple[File, int]


class Downloader(AbstractContextManager["Downloader"]):
    """Threads that wait on a store. They only fill the disk cache, so what fails here is left to the read itself."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._lock = workspace, threading.Lock()
        self._threads = ThreadPool(AT_ONCE, "episodepipes-fetch")
        self._planning = ThreadPool(1, "episodepipes-plan")  # a plan may wait for the threads above
        self._queued: dict[_Chunk, int] = {}  # the blocks of each chunk, as bits
        self._asked: dict[_Chunk, int] = {}
        self._asked_bytes = 0
        self._found: set[Hashable] = set()
        self._failures = 0
        self.room = disk_cache().capacity // 4
        """The bytes that can be fetched ahead without evicting each other."""
        self.generation = 0
        """Rises whenever what was asked for earlier may have been evicted."""

    @classmethod
    def of(cls, workspace: Workspace) -> "Downloader":
        return workspace.handles.get("fetcher", lambda: cls(workspace))

    def submit(self, function: Callable[[Any], Any], item: Any) -> PendingCall[Any]:
        """Start any work that waits on a store."""
        return self._threads.submit(self._call, function, item)

    def plan(self, function: Callable[[Any], Any], item: Any) -> PendingCall[Any]:
        """`submit`, for work that requests downloads, and may wait for some of them."""
        return self._planning.submit(self._call, function, item)

    def _call(self, function: Callable[[Any], Any], item: Any) -> Any:
        with Session(self._workspace):
            return function(item)

    def request(self, downloads: Iterable[Download], *, waiting: bool = False) -> int:
        """Start the downloads that were not asked for lately, and give their size. Those of one chunk are merged."""
        if self._failures >= AT_ONCE:
            return 0
        ranges = []
        for wanted in downloads:
            if callable(wanted):
                self._find(wanted)
            else:
                ranges.append(wanted)
        with self._lock:
            size, chunks = self._queue_ranges(ranges)
        tasks = [self.submit(self._fetch, chunk) for chunk in chunks]
        if waiting:
            for task in tasks:
                task.exception()  # the read that follows meets any error itself
        return size

    def _queue_ranges(self, ranges: list[Range]) -> tuple[int, list[_Chunk]]:
        """Queue the blocks that are new. Gives their bytes, and the chunks that no task is yet to fetch."""
        if self._asked_bytes > 2 * self.room or len(self._asked) > _MOST_REMEMBERED:
            self._asked, self._asked_bytes, self.generation = {}, 0, self.generation + 1
        size, chunks = 0, []
        for file, start, stop in ranges:
            for number, bits in _split_into_chunks(blocks_of(max(start, 0), min(stop, file.size))):
                asked = self._asked.get(chunk := (file, number), 0)
                if (new := bits & ~asked) and size < self.room:
                    self._asked[chunk] = asked | new
                    size += new.bit_count() * BLOCK
                    if chunk not in self._queued:
                        chunks.append(chunk)
                    self._queued[chunk] = self._queued.get(chunk, 0) | new
        self._asked_bytes += size
        return size, chunks

    def _find(self, find: Callable[[], Iterable[Any]]) -> None:
        """Request the ranges that a function finds, unless it was called lately."""
        with self._lock:
            if len(self._found) > _MOST_REMEMBERED:
                self._found.clear()
            if find in self._found:
                return
            self._found.add(find)
        self.submit(lambda _: self.request(find()), None)

    def _fetch(self, chunk: _Chunk) -> None:
        with self._lock:
            bits = self._queued.pop(chunk)
        bits |= bits << _GAP & bits >> _GAP
        file, number = chunk
        cached, blocks = blocks_on_disk(file), [number * PER_CHUNK + bit for bit in range(PER_CHUNK) if bits >> bit & 1]
        try:
            if len(cached.find(blocks, load=False)) < len(blocks):
                cached.fetch(blocks, load=False)
            self._failures = 0
        except OSError:
            self._failures += 1  # with a full disk, going on would download everything twice

    def __exit__(self, *_: object) -> None:
        self._planning.close()
        self._threads.close()


def _split_into_chunks(blocks: range) -> Iterator[tuple[int, int]]:
    """Give the number of each chunk that has some of these blocks, and those blocks as bits."""
    if not blocks:
        return
    for number in range(blocks.start // PER_CHUNK, -(-blocks.stop // PER_CHUNK)):
        base = number * PER_CHUNK
        yield number, (1 << min(blocks.stop - base, PER_CHUNK)) - (1 << max(blocks.start - base, 0))


def download(ranges: Iterable[Range]) -> None:
    """Bring `(file, start, stop)` ranges into the disk cache side by side, to read them one by one afterwards."""
    if (workspace := current_workspace()) is not None:
        Downloader.of(workspace).request(ranges, waiting=True)
