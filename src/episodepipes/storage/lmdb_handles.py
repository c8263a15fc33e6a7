"""One LMDB environment for each database in a process, open only while something reads it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import lmdb

from episodepipes.core.errors import DataError, StorageError
from episodepipes.core.job import Workspace, current_task
from episodepipes.storage.file import storage_errors


@dataclass
class _Handle:
    environment: lmdb.Environment
    size: int
    """The bytes that its pages take up."""
    users: int = 0


# By device and inode, as lmdb refuses to open one file twice, under any name.
_handles: dict[tuple[int, int], _Handle] = {}
_lock = threading.RLock()


def _forget_inherited() -> None:
    """A forked child may not use its parent's environments, and cannot open its own until they are closed."""
    global _lock
    _lock = threading.RLock()
    while _handles:
        _handles.popitem()[1].environment.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_forget_inherited
    )


@contextmanager
def transaction(path: str, workspace: Workspace | None = None) -> Iterator[lmdb.Transaction]:
    """A read of the data file at `path`. Given a workspace, the environment stays open until that closes."""
    try:
        with _environment(path) as environment, environment.begin() as reader:
            if workspace is not None:
                workspace.handles.get(path, lambda: _environment(path))
            yield reader
    except lmdb.Error as error:
        raise _damaged(path, error) from error


def get_values(path: str, keys: list[bytes]) -> list[Any]:
    """Each key's bytes, or None. All calls within one job share a transaction."""
    if (task := current_task.get()) is None:
        with transaction(path) as reader:
            return list(map(reader.get, keys))
    try:
        return list(map(task.handles.get(path, lambda: transaction(path, task.workspace)).get, keys))
    except lmdb.Error as error:
        raise _damaged(path, error) from error


def _damaged(path: str, error: lmdb.Error) -> DataError:
    return DataError(f"{path}: the LMDB is damaged: {error}")


@contextmanager
def _environment(path: str) -> Iterator[lmdb.Environment]:
    with storage_errors(path):
        status = os.stat(path)
    identity = status.st_dev, status.st_ino
    with _lock:
        if identity not in _handles:
            _handles[identity] = _open(path, status.st_size)
        handle = _handles[identity]
        handle.users += 1
    try:
        if status.st_size < handle.size:  # touching a mapped page past the end kills the process with a bus error
            raise DataError(f"{path}: the file is truncated: it has {status.st_size:,} bytes of {handle.size:,}.")
        yield handle.environment
    finally:
        with _lock:
            handle.users -= 1
            if not handle.users and _handles.get(identity) is handle:
                _handles.pop(identity).environment.close()


def _open(path: str, size: int) -> _Handle:
    if size == 0:
        raise DataError(f"{path}: the file is empty.")
    try:
        # No lock file, as reading never writes beside the data. No read-ahead, as reads are random.
        environment = lmdb.open(path, subdir=False, readonly=True, create=False, lock=False, readahead=False)
    except (lmdb.InvalidError, lmdb.VersionMismatchError, lmdb.CorruptedError) as error:
        raise DataError(f"{path}: not an LMDB data file, or truncated within its header: {error}") from error
    except lmdb.Error as error:
        raise StorageError(f"{path}: cannot be opened: {error}") from error
    return _Handle(environment, (environment.info()["last_pgno"] + 1) * environment.stat()["psize"])
