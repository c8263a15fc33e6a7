"""A remote file in the disk cache. It is fetched in blocks, and kept and evicted in chunks of 64 blocks:

    a chunk's entry:   (place, checksum) for each block, 0 if absent | the blocks, in the order in which they came

A block is named after it is written, and checked when it is read, so neither a kill nor a power cut can have a
wrong one served, and readers need no lock.
"""

import os
import struct
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import IO

from episodepipes.libraries import deflate
from episodepipes.storage.disk_cache import disk_cache, open_for_update
from episodepipes.storage.remote.store import Store, StoreEntry

BLOCK = 64 * 1024
PER_CHUNK = 64
_SLOT = struct.Struct("<II")
_TABLE = PER_CHUNK * _SLOT.size

Blocks = dict[int, bytes]


def blocks_of(start: int, stop: int) -> range:
    return range(start // BLOCK, -(-stop // BLOCK))


def _group_by_chunk(blocks: Iterable[int]) -> list[tuple[int, list[int]]]:
    return [(chunk, list(some)) for chunk, some in groupby(blocks, lambda block: block // PER_CHUNK)]


class CachedBlocks:
    """One version of one remote file in the disk cache. Blocks are asked for by number, in ascending order."""

    def __init__(self, store: Store, file: StoreEntry, stamp: str) -> None:
        self._store, self._file, self._stamp, self._cache = store, file, stamp, disk_cache()

    def _path(self, chunk: int) -> str:
        return self._cache.path("blocks", (self._stamp, chunk))

    def _size(self, block: int) -> int:
        return min(BLOCK, self._file.size - block * BLOCK)

    def find(self, blocks: Iterable[int], *, load: bool = True) -> Blocks:
        """The blocks that are in the cache. Without `load`, they are neither read nor checked, and come empty."""
        found = {}
        for chunk, some in _group_by_chunk(blocks):
            if (entry := self._cache.open(self._path(chunk))) is not None:
                with entry:
                    table = entry.read(_TABLE).ljust(_TABLE, b"\0")
                    for block in some:
                        place, checksum = _SLOT.unpack_from(table, block % PER_CHUNK * _SLOT.size)
                        if place and not load:
                            found[block] = b""
                        elif place:
                            entry.seek(place)
                            if deflate.crc32(data := entry.read(self._size(block))) == checksum:
                                found[block] = data
        return found

    def fetch(self, blocks: Sequence[int], *, load: bool = True) -> Blocks:
        """All the blocks, cached or not. Of the threads and processes that want a block, one downloads it.

        With `load`, a cache that cannot be written only costs a warning. Without, it raises its OSError.
        """
        found: Blocks = {}
        try:
            with ExitStack() as locks:
                for chunk, _ in _group_by_chunk(blocks):
                    locks.enter_context(self._cache.writing(self._path(chunk)))
                found = self.find(blocks, load=load)
                found |= (new := self._download([block for block in blocks if block not in found]))
                for chunk, some in _group_by_chunk(new):
                    with open_for_update(self._path(chunk)) as entry:
                        self._append(entry, {block: new[block] for block in some})
        except OSError as error:
            if not load:
                raise
            self._cache.unusable(error, "files are downloaded again for each use")
        return found | self._download([block for block in blocks if block not in found])

    def _download(self, blocks: list[int]) -> Blocks:
        """Download blocks, with one request for each run of neighbours in a chunk."""
        runs: list[list[int]] = []
        for block in blocks:
            if runs and block == runs[-1][-1] + 1 and block % PER_CHUNK:
                runs[-1].append(block)
            else:
                runs.append([block])
        ranges = [(run[0] * BLOCK, run[-1] * BLOCK + self._size(run[-1])) for run in runs]
        parts = self._store.fetch(self._file, ranges) if ranges else []
        pairs = zip(runs, parts, strict=True)
        return {block: part[n * BLOCK : (n + 1) * BLOCK] for run, part in pairs for n, block in enumerate(run)}

    def _append(self, entry: IO[bytes], blocks: Blocks) -> None:
        size = os.fstat(entry.fileno()).st_size
        table, place = bytearray(entry.read(_TABLE).ljust(_TABLE, b"\0")), max(size, _TABLE)
        self._cache.grow(entry, place - size + sum(map(len, blocks.values())))
        entry.seek(place)
        for block, data in blocks.items():
            _SLOT.pack_into(table, block % PER_CHUNK * _SLOT.size, place, deflate.crc32(data))
            place += entry.write(data)
        entry.seek(0)
        entry.write(table)
