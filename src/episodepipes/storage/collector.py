"""Keeping the cycle collector off the threads that download.

h5py holds one lock both while it reads and while it frees an object. If it waits for a download, and the thread that
downloads collects some h5py object meanwhile, each waits for the other for ever.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_BACKLOG = 100_000  # objects


class _Pause:
    def __init__(self) -> None:
        self.lock, self.holders, self.was_on = threading.Lock(), 0, False

    def in_child(self) -> None:
        if self.holders and self.was_on:
            gc.enable()
        self.lock, self.holders = threading.Lock(), 0


_pause = _Pause()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pause.in_child)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the garbage collector from running meanwhile, in any thread."""
    with _pause.lock:
        _pause.was_on = _pause.was_on if _pause.holders else gc.isenabled()
        _pause.holders += 1
        gc.disable()
    try:
        yield
    finally:
        with _pause.lock:
            _pause.holders -= 1
            if _pause.was_on and not _pause.holders:
                gc.enable()
        if _pause.was_on and gc.get_count()[0] > _BACKLOG:  # pauses may overlap without end, and this thread may wait
            gc.collect(1)
