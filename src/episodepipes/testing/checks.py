"""Running named checks, and reporting all that fail."""

import gc
import multiprocessing
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")


class Broken(Exception):
    """A check's own finding, as opposed to an error of what it checks."""


def hold_to(checks: Mapping[str, Callable[[T], None]], trial: T, title: str) -> None:
    broken = []
    for name, check in checks.items():
        try:
            check(trial)
        except Exception as error:
            broken.append((f"{name}: {error if isinstance(error, Broken) else repr(error)}", error))
    if broken:
        raise AssertionError("\n  ".join([title, *(text for text, _ in broken)])) from broken[0][1]


@contextmanager
def nothing_left_open(what: str) -> Iterator[None]:
    gc.collect()
    before = _held()
    yield
    if grown := [f"{new.total()} {name}" for name, held in _held().items() if (new := held - before[name])]:
        raise Broken(f"{what} left {' and '.join(grown)} open")


def _held() -> dict[str, Counter[object]]:
    """Each by its identity, or one that ends meanwhile, whoever's it is, would hide one that is left."""
    files: Counter[object] = Counter()
    for number in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):  # the listing's own
            status = os.fstat(int(number))
            files[status.st_dev, status.st_ino] += 1
    processes = (child.pid for child in multiprocessing.active_children())
    return {"threads": Counter(threading.enumerate()), "processes": Counter(processes), "files": files}
