"""Waiting for a store, never for ever and never in silence."""

import math
import os
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from episodepipes.base.errors import DataWarning, StorageError
from episodepipes.base.session import check_stopping

T = TypeVar("T")

TIMEOUT = "EPISODEPIPES_TIMEOUT"
_DEFAULT = 360.0  # seconds; the Hub's rate limits last for 300
_QUIET = 30.0  # seconds


def timeout() -> float:
    try:
        seconds = float(text := os.environ.get(TIMEOUT) or _DEFAULT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{TIMEOUT} must be a number of seconds above 0, not {text!r}.")
    return seconds


def awaited(future: "Future[T]", url: str, *, bounded: bool = True) -> T:
    """Its result. Stopping the pipe cancels it. A listing is not `bounded`, as a long one is many requests."""
    began, most, warned = time.monotonic(), timeout() if bounded else math.inf, False
    try:
        while not wait([future], 0.1).done:
            check_stopping()
            if (waited := time.monotonic() - began) > most:
                raise StorageError(
                    f"{url}: the store gave no whole answer in {most:g} s; to wait longer, set {TIMEOUT}."
                )
            if waited > _QUIET and not warned:
                warned, end = True, f", which is given up after {most:g} s" if bounded else " to be listed"
                warnings.warn(f"Still waiting for {url}{end}.", DataWarning, stacklevel=1)
        return future.result()
    finally:
        future.cancel()


def in_background(call: Callable[[], T]) -> "Future[T]":
    """For a driver's call that cannot be interrupted. Its thread does not hold up the end of the process."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="episodepipes-store", daemon=True).start()
    return future
