"""Tables in the disk cache, each of which is worked out once among all processes of a machine."""

import errno
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from episodepipes.storage.disk_cache import disk_cache
from episodepipes.storage.locks import lock
from episodepipes.storage.saved_table import SavedTable, map_table, pack_table

_HEARTBEAT, _PATIENCE = 1.0, 10.0  # seconds
_NOTICEABLE = 3.0  # seconds

_lost = 0.0
"""The seconds of work that this process could not keep."""


def recall(key: object) -> SavedTable | None:
    """The table that was kept under a key, if it is still there and sound."""
    cache = disk_cache()
    if (entry := cache.open(cache.path("index", key))) is None:
        return None
    with entry, suppress(OSError):
        return map_table(entry)
    return None


def keep(key: object, table: SavedTable, cost: float = math.inf) -> None:
    """Keep a table that took `cost` seconds to make. With no cache to write to, little work lost is no news."""
    global _lost
    cache, parts = disk_cache(), pack_table(table)
    try:
        with cache.writing(path := cache.path("index", key)):
            cache.store(path, sum(map(len, parts)), lambda entry: entry.writelines(parts), sync=False)
    except OSError as error:
        _lost += cost if cost < _NOTICEABLE else 0
        if error.errno == errno.ENOSPC or max(cost, _lost) >= _NOTICEABLE:
            cache.unusable(error, "files are downloaded again for each use, and indexed again for each run")


def keep_bytes(key: object, data: bytes) -> None:
    keep(("bytes", key), {"bytes": np.frombuffer(data, np.uint8)})


def recall_bytes(key: object) -> bytes | None:
    return None if (table := recall(("bytes", key))) is None else table["bytes"].tobytes()


def recall_or_make(key: object, make: Callable[[], SavedTable]) -> SavedTable:
    """`recall`, or else `make` and `keep`. Whoever wants the table meanwhile waits for it."""
    if (table := recall(key)) is not None:
        return table
    with _claim(key):
        if (table := recall(key)) is not None:
            return table
        began, table = time.perf_counter(), make()
        keep(key, table, time.perf_counter() - began)
    return recall(key) or table


@contextmanager
def _claim(key: object) -> Iterator[None]:
    """Be the one who makes a table. Another is waited for as long as it shows life, which a suspended job does not."""
    cache = disk_cache()
    work = f"{cache.path('index', key)}.work"
    path = f"{work}.lck"
    with ExitStack() as held:
        with suppress(OSError):  # where the cache cannot be written, each does the work itself
            mine = held.enter_context(cache.writing(work, wait=False))
            while not mine:
                before = _read_heartbeat(path)
                mine = held.enter_context(lock(path, wait=True, seconds=_PATIENCE))
                if _read_heartbeat(path) == before:
                    break
            if mine:
                done = threading.Event()
                beating = threading.Thread(target=_beat, args=(path, done), name="episodepipes-claim", daemon=True)
                beating.start()
                held.callback(beating.join)
                held.callback(done.set)
        yield


def _beat(path: str, done: threading.Event) -> None:
    while not done.wait(_HEARTBEAT):
        with suppress(OSError):
            os.utime(path)


def _read_heartbeat(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None
