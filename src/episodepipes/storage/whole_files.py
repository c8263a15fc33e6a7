"""Local copies of remote files, for a library that needs a path."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO

from episodepipes.base.errors import PipeError, StorageError
from episodepipes.base.progress import SlowProgress
from episodepipes.libraries import deflate
from episodepipes.storage.disk_cache import BYTES, FOLDER, disk_cache
from episodepipes.storage.file import File, entry_of, find_successor, storage_errors, store_of
from episodepipes.storage.locks import pin
from episodepipes.storage.remote.store import Store, changed

_PART, _AT_ONCE = 8 * 2**20, 8
_CHECKSUM = "checksum of the whole"
_STILL = 25  # seconds without a write, after which a download counts as stuck


@contextmanager
def local_copy(file: File) -> Iterator[str]:
    """A path to the whole file: its own, or one in the disk cache, which is not evicted meanwhile."""
    if (store := store_of(file)) is None:
        with storage_errors(file.url):
            if find_successor(file, os.stat(file)) is not None:
                raise changed(file.url)
        yield os.fspath(file)
        return
    cache = disk_cache()
    path, passed = cache.path("files", file.identity), 0
    while True:
        seen = _inode_of(path)
        if (entry := cache.open(path)) is not None:
            with entry:
                pin(entry)
                if _is_whole(entry, path, file.size) and _is_sound(entry, path, store, file):
                    yield path
                    return
        try:
            with cache.writing(path):
                if _inode_of(path) in (None, seen):  # or another has just downloaded it
                    cache.store(path, file.size, partial(_download, store, file, path))
        except PipeError:
            raise
        except TimeoutError:
            if not _is_growing(f"{path}.tmp"):  # so another copy is made beside it
                path = cache.path("files", (file.identity, passed := passed + 1))
            time.sleep(0.1)
        except OSError as error:
            raise StorageError(
                f"{file}: its {file.size:,} bytes must be downloaded whole, and the cache in {cache.folder} cannot "
                f"take them ({error.strerror}); set {FOLDER} or {BYTES}."
            ) from error


def _is_growing(draft: str) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - os.stat(draft).st_mtime < _STILL
    return False


def _is_whole(entry: IO[bytes], path: str, size: int) -> bool:
    """Whether a copy is whole and in place. It may have been evicted between being opened and being pinned."""
    status = os.fstat(entry.fileno())
    return status.st_size == size and os.path.exists(path) and os.path.samestat(status, os.stat(path))


def _inode_of(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_ino
    return None


def _is_sound(entry: IO[bytes], path: str, store: Store, file: File) -> bool:
    """Whether the copy has the checksum of its download. It is read through once for each listing of the store."""
    if (copy := (path, os.fstat(entry.fileno()).st_ino)) in store.checked_copies:
        return True
    if (expected := file.recall(_CHECKSUM)) is None:
        return False
    checksum = 0
    with SlowProgress(f"Checking {file.name}", file.size, "B") as progress, suppress(OSError):
        while True:
            with progress.waiting():
                part = entry.read(_PART)
            if not part:
                break
            checksum = deflate.crc32(part, checksum)
            progress.advance(len(part))
    if checksum.to_bytes(4) != expected:
        return False
    store.checked_copies.add(copy)
    return True


def _download(store: Store, file: File, path: str, copy: IO[bytes]) -> None:
    spans, checksum = [(start, min(start + _PART, file.size)) for start in range(0, file.size, _PART)], 0
    with SlowProgress(f"Downloading {file.name}", file.size, "B") as progress:
        for first in range(0, len(spans), _AT_ONCE):
            with progress.waiting():
                parts = store.fetch(entry_of(file), spans[first : first + _AT_ONCE])
            for part in parts:
                checksum = deflate.crc32(part, checksum)
                progress.advance(copy.write(part))
    file.remember(_CHECKSUM, checksum.to_bytes(4))
    store.checked_copies.add((path, os.fstat(copy.fileno()).st_ino))
