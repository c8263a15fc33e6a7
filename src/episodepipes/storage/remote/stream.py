"""A remote file as a stream."""

import io
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from episodepipes.base.meter import READ, STORE
from episodepipes.base.session import count
from episodepipes.storage.remote.chunks import BLOCK, PER_CHUNK, Blocks, CachedBlocks, blocks_of

_AT_ONCE = 8 * PER_CHUNK  # blocks
_SMALL = 4  # blocks in a file that is fetched whole, as that costs less than a second request

on_miss: ContextVar[Callable[[], object] | None] = ContextVar("on_miss", default=None)
"""Called before the first download on this thread, by whoever knows what else will be wanted.

It must not read or wait: this thread is in the middle of a read, perhaps inside a C library or a block's decoding.
"""

Reads = dict[tuple[int, int], bytes]


class RemoteStream(io.RawIOBase):
    """A remote file's bytes. Reads that are in `known`, by offset and size, come from there; others are added."""

    def __init__(self, cached: CachedBlocks, size: int, known: Reads | None) -> None:
        self._cached, self._size, self._known = cached, size, known
        self._position = 0
        self._held: Blocks = {}
        self._next, self._ahead = -1, 0  # where a reader that goes straight on will miss, and what it then gets extra
        self.failure: BaseException | None = None
        """The latest failure to read, which zipfile and others would report as a damaged file."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("negative seek")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        data = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(data)
        return bytes(data)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        start = self._position
        out = memoryview(buffer).cast("B")[: max(self._size - start, 0)]
        if self._known is not None and (start, len(out)) in self._known:
            out[:] = self._known[start, len(out)]
        elif len(out):
            try:
                self._fill(start, out)
            except BaseException as error:
                self.failure = error
                raise
            if self._known is not None:
                self._known[start, len(out)] = bytes(out)
        self._position += len(out)
        count(READ, len(out))
        return len(out)

    def _fill(self, start: int, out: memoryview) -> None:
        blocks, done = blocks_of(start, start + len(out)), 0
        for first in range(0, len(blocks), _AT_ONCE):
            self._hold(some := blocks[first : first + _AT_ONCE])
            for block in some:
                skip = start + done - block * BLOCK
                part = memoryview(self._held[block])[skip : skip + len(out) - done]
                out[done : done + len(part)] = part
                done += len(part)

    def _hold(self, blocks: range) -> None:
        if not (absent := [block for block in blocks if block not in self._held]):
            return
        if len(self._held) > 2 * PER_CHUNK:
            self._held = {block: self._held[block] for block in blocks if block in self._held}
        self._held |= self._cached.find(absent)
        if absent := [block for block in absent if block not in self._held]:
            began = perf_counter()
            if (announce := on_miss.get()) is not None:
                on_miss.set(None)
                announce()
            self._held |= self._cached.fetch(self._add_neighbours(absent))
            count(STORE, perf_counter() - began)

    def _add_neighbours(self, absent: list[int]) -> list[int]:
        """The absent blocks, and those that are likely to be wanted next."""
        total = len(blocks_of(0, self._size))
        if total <= _SMALL:
            return list(range(total))
        self._ahead = min(2 * self._ahead or 1, PER_CHUNK) if absent[0] == self._next else 0
        self._next = min(absent[-1] + 1 + self._ahead, total)
        before = [total - 2] if absent[0] == total - 1 else []  # a directory or a footer is read backwards
        return [*before, *absent, *range(absent[-1] + 1, self._next)]
