"""Sharing the work on an index among the ranks of a machine, and among the cores of each."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from episodepipes.base.errors import PipeError
from episodepipes.libraries import import_lock
from episodepipes.storage.disk_cache import disk_cache
from episodepipes.tensors.ranks import cpu_share

Tasks = Mapping[Hashable, Callable[[], object]]

_ALONE = 1.0  # seconds of work before helpers are worth their start
_LEAST_WAIT = 10.0  # seconds; a helper that takes longer over its last task may be stuck on a lock that it inherited


def work_together(tasks: Tasks) -> None:
    """Do each task that no other process is at. A task leaves its result in the disk cache, and is then quick.

    This only speeds things up. The caller must still go through the tasks that it has no result of, and then meets any
    error in its turn.
    """
    helpers: list[Any] = []
    began = latest = time.perf_counter()
    slowest, wait = 0.0, 0.0
    try:
        for done, _ in enumerate(_do_free_tasks(tasks), 1):
            now = time.perf_counter()
            slowest, latest = max(slowest, now - latest), now
            if not helpers and now - began > _ALONE and _may_fork():
                for _ in range(min(cpu_share(), len(tasks) - done) - 1):
                    helpers.append(_start_helper(tasks))
        wait = max(_LEAST_WAIT, 2 * slowest)
    except (PipeError, OSError):  # of a file or of the cache
        return
    finally:
        until = time.perf_counter() + wait
        for helper in helpers:
            helper.join(max(until - time.perf_counter(), 0))
            helper.kill()
            helper.join()


def _do_free_tasks(tasks: Tasks) -> Iterator[None]:
    cache = disk_cache()
    for key, task in tasks.items():
        with cache.writing(cache.path("index", ("task", key)), wait=False) as mine:
            if mine:
                task()
        yield


def _may_fork() -> bool:
    chosen = multiprocessing.get_start_method(allow_none=True)
    return sys.platform == "linux" and chosen in (None, "fork") and not multiprocessing.current_process().daemon


def _start_helper(tasks: Tasks) -> Any:
    helper = multiprocessing.get_context("fork").Process(target=_help, args=(tasks, os.getpid()), daemon=True)
    with import_lock.get():
        helper.start()
    return helper


def _help(tasks: Tasks, parent: int) -> None:
    """Whatever a helper has to say, its parent will find out for itself."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with suppress(Exception):
        for _ in _do_free_tasks(tasks):
            if os.getppid() != parent:
                break
    os._exit(0)
