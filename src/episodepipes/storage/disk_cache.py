"""The one cache on disk, which all processes of a user on a machine share.

    1/ledger            the bytes that all entries take, or more
    1/KIND/ab/abcd...   an entry, named by a digest

An entry grows only through `grow`, which first makes room, so the bound holds at every moment. A kill can leave the
ledger too high, never too low, and making room counts the files again.
"""

import errno
import hashlib
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from glob import escape, iglob
from typing import IO, Literal

import platformdirs

from episodepipes.base.errors import DataWarning, PipeError, StorageError
from episodepipes.base.per_process import PerProcess
from episodepipes.storage.locks import lock, remove_unpinned

FOLDER, BYTES = "EPISODEPIPES_CACHE", "EPISODEPIPES_CACHE_BYTES"
_VERSION = "1"
_DEFAULT_BYTES = 32 * 2**30
_FULL_AFTER_EVICTION = 0.9  # evicting lists every entry, so it makes room for many at once
_KEPT_OF_A_FULL_DISK = 0.75  # the rest is given back, since other programs need the disk too
_PATIENCE = 20.0  # seconds

Kind = Literal["blocks", "files", "columns", "index"]

_EDITIONS: dict[Kind, int] = {"columns": 3, "index": 3}
"""The editions of entries that readers work out. Raise one when its form or any reader's result changes:
the older entries then have other names, so they are never served, and are evicted in time."""


def disk_cache() -> "DiskCache":
    """The cache that the environment names."""
    return _configure_cache(os.environ.get(FOLDER), os.environ.get(BYTES))


@lru_cache(maxsize=8)
def _configure_cache(folder: str | None, capacity: str | None) -> "DiskCache":
    try:
        count = int(float(capacity or _DEFAULT_BYTES))
    except (ValueError, OverflowError):
        count = -1
    if count < 0:
        raise ValueError(f"{BYTES} must be a number of bytes, such as 50e9, not {capacity!r}.")
    return DiskCache(os.path.abspath(os.path.expanduser(folder or platformdirs.user_cache_dir("episodepipes"))), count)


class DiskCache:
    """A folder of at most `capacity` bytes. When it is full, the entries used longest ago go, the index last."""

    def __init__(self, folder: str, capacity: int) -> None:
        self.folder, self.capacity = folder, capacity
        self._root = os.path.join(folder, _VERSION)
        self._stuck: set[str] = set()
        self._ledger_turn = PerProcess(threading.Lock)  # many threads that poll a file's lock starve its holder

    def path(self, kind: Kind, key: object) -> str:
        if kind in _EDITIONS:
            key = _EDITIONS[kind], key
        name = hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()
        return os.path.join(self._root, kind, name[:2], name)

    def open(self, path: str) -> IO[bytes] | None:
        """Open an entry, if it is there. That counts as using it."""
        try:
            entry = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        return entry

    @contextmanager
    def writing(self, path: str, *, wait: bool = True) -> Iterator[bool]:
        """The sole right to make or extend an entry. Whoever had it before may have done the work.

        Gives False if another has it and `wait` is not set. Waiting too long is a `TimeoutError`.
        """
        if not self.capacity:
            raise OSError(errno.ENOSPC, f"{BYTES} is 0")
        if not os.path.isdir(os.path.dirname(path)):
            os.makedirs(self._root, 0o700, exist_ok=True)  # what credentials guard is not for other users
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with self._hold_lock(path) if wait else lock(f"{path}.lck") as mine:
            try:
                yield mine
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT) and error.filename != BYTES:
                    with suppress(OSError):  # the disk is smaller than the bound
                        self._evict(lambda used: int(used * _KEPT_OF_A_FULL_DISK))
                raise

    @contextmanager
    def _hold_lock(self, path: str) -> Iterator[bool]:
        """Hold an entry's lock. Another holder may be suspended, and so is waited for only once."""
        with lock(f"{path}.lck", wait=path not in self._stuck, seconds=_PATIENCE) as mine:
            if not mine:
                self._stuck.add(path)
                raise TimeoutError(errno.ETIMEDOUT, "whoever is writing a part of it takes too long")
            self._stuck.discard(path)
            yield True

    def store(
        self, path: str, size: int, fill: Callable[[IO[bytes]], object], *, sync: bool = True, spare: float = math.inf
    ) -> None:
        """Make an entry of `size` bytes, which is there whole or not at all. Call it while `writing`."""
        draft = f"{path}.tmp"
        try:
            with open(draft, "wb") as entry:
                self.grow(entry, size, spare)
                fill(entry)
                entry.flush()
                if sync:
                    os.fsync(entry.fileno())
            os.replace(draft, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def grow(self, entry: IO[bytes], count: int, spare: float = math.inf) -> None:
        """Lengthen an entry by `count` bytes, which are then the caller's to fill.

        No entry that was used after the time `spare` is evicted for them.
        """
        ledger_path = os.path.join(self._root, "ledger")
        with self._ledger_turn.get(), self._hold_lock(ledger_path), open_for_update(ledger_path) as ledger:
            stored = ledger.read(8)
            used = int.from_bytes(stored, "little")
            if count <= self.capacity and (len(stored) < 8 or used + count > self.capacity):
                used = self._evict(lambda _: int(self.capacity * _FULL_AFTER_EVICTION) - count, spare)
            if used + count > self.capacity:
                raise OSError(errno.ENOSPC, f"{count:,} more bytes do not fit its bound of {self.capacity:,}", BYTES)
            ledger.seek(0)
            ledger.write((used + count).to_bytes(8, "little"))
            ledger.flush()
            entry.truncate(os.fstat(entry.fileno()).st_size + count)

    def _evict(self, target: Callable[[int], int], spare: float = math.inf) -> int:
        """Remove entries until `target(bytes in use)` is met, if it can be. Gives the bytes that are left."""
        found = []
        for path in iglob(os.path.join(escape(self._root), "*", "??", "?" * 32 + "*")):
            with suppress(FileNotFoundError):
                if not path.endswith(".lck"):
                    status, kind = os.stat(path), os.path.basename(os.path.dirname(os.path.dirname(path)))
                    found.append((kind == "index", status.st_mtime, status.st_size, path))
        used = sum(size for _, _, size, _ in found)
        wanted = target(used)
        for _, last_use, size, path in sorted(found):
            if used <= wanted or last_use > spare:
                break
            with lock(f"{path.removesuffix('.tmp')}.lck") as idle:
                if idle and remove_unpinned(path):
                    used -= size
        return used

    def unusable(self, error: OSError, consequence: str) -> None:
        """Warn of a failure to write to the cache. Any other error is raised again."""
        if isinstance(error, PipeError):
            raise error
        if self.capacity:
            message = f"{self._describe_failure(error)}, so {consequence}; see {FOLDER} and {BYTES}."
            warnings.warn(message, DataWarning, stacklevel=1)

    @contextmanager
    def required(self) -> Iterator[None]:
        """Raise a failure to write to the cache as a `StorageError`, around work that has no use without it."""
        try:
            yield
        except PipeError:
            raise
        except OSError as error:
            cure = f"Raise {BYTES}" if error.filename == BYTES else f"Make room, or set {FOLDER} to another folder"
            raise StorageError(f"{self._describe_failure(error)}. {cure}, and run again.") from error

    def _describe_failure(self, error: OSError) -> str:
        cause = "it is full" if error.filename == BYTES else error.strerror
        return f"The cache in {self.folder} cannot be written ({cause})"

    def too_small(self, consequence: str) -> None:
        self.unusable(OSError(errno.ENOSPC, "", BYTES), consequence)


def open_for_update(path: str) -> IO[bytes]:
    """Open a file for reading and writing anywhere in it, and make it if it is absent."""
    return open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))
