"""Locks that exclude other processes and threads, die with their holder, and leave no file behind.

filelock and portalocker keep their files, and a lock that is merely deleted after use lets two holders in: one on the
deleted file, and one on a new file of the same name.
"""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from episodepipes.base.session import check_stopping

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01  # seconds


@contextmanager
def lock(path: str, *, wait: bool = False, seconds: float = math.inf) -> Iterator[bool]:
    """Hold the lock whose file is `path`. Gives False if another has it, after a `wait` of so many `seconds`."""
    pause, until = _FIRST_PAUSE, time.monotonic() + seconds
    while (descriptor := _acquire(path)) is None and wait and time.monotonic() < until:
        check_stopping()
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            _release(path, descriptor)


def is_open_here(path: str) -> bool:
    """Whether this process has the lock's file open, so that a wait for the lock might never end."""
    with suppress(OSError):  # Windows has no such list
        status = os.stat(path)
        for descriptor in os.listdir("/dev/fd"):
            with suppress(OSError):  # it was closed meanwhile
                if os.path.samestat(status, os.fstat(int(descriptor))):
                    return True
    return False


def pin(file: IO[bytes]) -> None:
    """Keep `remove_unpinned` off a file until it is closed, as Windows does by itself. Any number may pin one."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_SH)


def remove_unpinned(path: str) -> bool:
    """Remove a file unless it is pinned, and say whether it is gone."""
    try:
        if sys.platform == "win32":
            os.unlink(path)
            return True
        with open(path, "r+b") as file:  # as NFS needs for an exclusive lock
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _acquire(path: str) -> int | None:
    while True:
        descriptor, held = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), False
        try:
            if not _take(descriptor):
                return None
            with suppress(FileNotFoundError):  # else the last holder deleted it meanwhile, and it guards nothing
                if held := os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return descriptor
        finally:
            if not held:
                os.close(descriptor)


if sys.platform == "win32":
    import msvcrt

    def _take(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _release(path: str, descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        os.close(descriptor)
        with suppress(OSError):  # Windows deletes no file that another process has open
            os.unlink(path)

else:
    import fcntl

    def _take(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _release(path: str, descriptor: int) -> None:
        with suppress(OSError):
            os.unlink(path)  # while it is held, so that whoever locks it next finds it gone
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing alone would leave it with any child forked meanwhile
        os.close(descriptor)
