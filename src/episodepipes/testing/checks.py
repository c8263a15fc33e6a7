"""Running named checks, and reporting all that fail."""

import gc
import multiprocessing
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


class Broken(Exception):
    """A check's own finding, as opposed to an error of what it checks."""


def hold_to(checks: Mapping[str, Callable[[T], None]], trial: T, title: str) -> None:
    """Run every check on the trial, and raise one `AssertionError` for all that fail."""
    lines, errors = [title], []
    for name, check in checks.items():
        try:
            check(trial)
        except Exception as error:
            lines.append(f"{name}: {error if isinstance(error, Broken) else repr(error)}")
            errors.append(error)
    if errors:
        raise AssertionError("\n  ".join(lines)) from errors[0]


@contextmanager
def nothing_left_open(what: str) -> Iterator[None]:
    gc.collect()
    before = _list_open()
    yield
    if grown := [f"{new.total()} {name}" for name, held in _list_open().items() if (new := held - before[name])]:
        raise Broken(f"{what} left {' and '.join(grown)} open")


def _list_open() -> dict[str, Counter[object]]:
    """List threads, processes and files by identity: in a mere count, one that ends would hide one that is left."""
    files: Counter[object] = Counter()
    for descriptor in Path("/dev/fd").glob("*"):  # Windows has no such list
        with suppress(OSError):  # the listing's own
            status = os.fstat(int(descriptor.name))
            files[status.st_dev, status.st_ino] += 1
    processes = (child.pid for child in multiprocessing.active_children())
    return {"threads": Counter(threading.enumerate()), "processes": Counter(processes), "files": files}
