"""One LMDB environment for each database in a process, open only while something reads it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from episodepipes.extending import (
    DataError,
    File,
    Session,
    StorageError,
    local_copy,
)
from episodepipes.libraries import lmdb

_MOST_KEPT = 64  # databases that stay open between jobs; each takes a descriptor


@dataclass
class _Handle:
    environment: Any  # Python 3.15 would import lmdb to look its type up
    size: int
    """The bytes that its pages take up."""
    users: int = 0


class _Registry:
    """The open environments, by device and inode, as lmdb refuses to open one file twice under any name.

    A forked child may not use its parent's environments, and cannot open its own until they are closed. Closing
    waits for calls into lmdb that are under way, which in the child never end. So every call is made `with` the
    registry, and a fork waits until there is none. Meanwhile no other thread begins one, or it could wait for ever.
    """

    def __init__(self) -> None:
        self.handles: dict[tuple[int, int], _Handle] = {}
        self.lock = threading.RLock()
        self._idle = threading.Condition(self.lock)
        self._calls: list[int] = []  # the thread of each
        self._forks: list[int] = []

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self.lock:
            while self._forks and thread not in self._calls and thread not in self._forks:
                self._idle.wait()
            self._calls.append(thread)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self._calls.remove(threading.get_ident())
            self._idle.notify_all()

    def before_fork(self) -> None:
        self.lock.acquire()
        self._forks.append(threading.get_ident())
        self._idle.wait_for(lambda: not self._calls)

    def in_parent(self) -> None:
        self._forks.remove(threading.get_ident())
        self._idle.notify_all()
        self.lock.release()

    def in_child(self) -> None:
        self._forks.clear()
        while self.handles:
            self.handles.popitem()[1].environment.close()
        self.lock.release()


_registry = _Registry()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registry.before_fork, after_in_parent=_registry.in_parent, after_in_child=_registry.in_child
    )


@contextmanager
def transaction(file: File) -> Iterator[lmdb.Transaction]:
    """A read of a data file."""
    try:
        with _begin(file) as reader, _registry:
            yield reader
    except lmdb.Error as error:
        raise _describe_damage(file, error) from error


def get_values(file: File, keys: list[bytes]) -> list[Any]:
    """Each key's bytes, or None. A job's calls share a transaction, and an iteration's share the environment."""
    try:
        with Session.current() as session:
            reader = session.hold(file, lambda: _begin(file, session))
            with _registry:
                values = list(map(reader.get, keys))
            session.count_read(sum(map(len, filter(None, values))))
    except lmdb.Error as error:
        raise _describe_damage(file, error) from error
    return values


def _describe_damage(file: File, error: lmdb.Error) -> DataError:
    return DataError(f"{file}: the LMDB is damaged: {error}")


@contextmanager
def _begin(file: File, session: Session | None = None) -> Iterator[lmdb.Transaction]:
    with _open_environment(file) as environment:
        if session is not None and len(kept := session.keep("lmdb", lambda: nullcontext(set[File]()))) < _MOST_KEPT:
            kept.add(file)
            session.keep(file, lambda: _open_environment(file))
        with _registry:
            reader = environment.begin()
        try:
            yield reader
        finally:
            with _registry:
                reader.abort()


@contextmanager
def _open_environment(file: File) -> Iterator[lmdb.Environment]:
    with local_copy(file) as path, _share_environment(file, path) as opened:
        yield opened


@contextmanager
def _share_environment(file: File, path: str) -> Iterator[lmdb.Environment]:
    status = os.stat(path)
    identity, handles = (status.st_dev, status.st_ino), _registry.handles
    with _registry.lock:
        if identity not in handles:
            handles[identity] = _open(file, path, status.st_size)
        handle = handles[identity]
        handle.users += 1
    try:
        if status.st_size < handle.size:  # touching a mapped page past the end kills the process with a bus error
            raise DataError(f"{file}: the file is truncated: it has {status.st_size:,} bytes of {handle.size:,}.")
        yield handle.environment
    finally:
        with _registry.lock:
            handle.users -= 1
            if not handle.users and handles.get(identity) is handle:
                handles.pop(identity).environment.close()


def _open(file: File, path: str, size: int) -> _Handle:
    if size == 0:
        raise DataError(f"{file}: the file is empty.")
    try:
        # No lock file, as reading never writes beside the data. No read-ahead, as reads are random.
        environment = lmdb.open(path, subdir=False, readonly=True, create=False, lock=False, readahead=False)
    except (lmdb.InvalidError, lmdb.VersionMismatchError, lmdb.CorruptedError) as error:
        raise DataError(f"{file}: not an LMDB data file, or truncated within its header: {error}") from error
    except lmdb.Error as error:
        raise StorageError(f"{file}: cannot be opened: {error}") from error
    return _Handle(environment, (environment.info()["last_pgno"] + 1) * environment.stat()["psize"])
