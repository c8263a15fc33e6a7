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
_LONGEST_GAP = 0.5  # seconds that count between two looks at the clock; in the rest, this job was suspended


def timeout() -> float:
    """The seconds that a store has for an answer."""
    try:
        seconds = float(text := os.environ.get(TIMEOUT) or _DEFAULT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{TIMEOUT} must be a number of seconds above 0, not {text!r}.")
    return seconds


class Deadline:
    """When a store's next answer is due. Work of many requests renews it with each, so it may take any time."""

    def __init__(self, extra: float = 0.0) -> None:
        self.seconds = timeout() + extra
        self.renew()

    def renew(self) -> None:
        self.waited = 0.0


def await_answer(future: "Future[T]", url: str, deadline: Deadline, *, stoppable: bool = True) -> T:
    """Wait for a request's result. If the request is `stoppable`, stopping the pipe cancels it."""
    limit, warned = f"{round(deadline.seconds, 1):g} s", False
    waited, now = 0.0, time.monotonic()
    try:
        while not wait([future], 0.1).done:
            before, now = now, time.monotonic()
            gap = min(now - before, _LONGEST_GAP)
            waited += gap
            deadline.waited += gap
            if stoppable:
                check_stopping()
            if deadline.waited > deadline.seconds:
                raise StorageError(f"{url}: the store gave no whole answer in {limit}; to wait longer, set {TIMEOUT}.")
            if waited > _QUIET and not warned:
                warned = True
                message = f"Still waiting for {url}, which is given up after {limit} without an answer."
                warnings.warn(message, DataWarning, stacklevel=1)
        return future.result()
    finally:
        future.cancel()


def start_in_background(call: Callable[[], T]) -> "Future[T]":
    """Start a driver's call that cannot be interrupted, on a thread that does not hold up the end of the process."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="episodepipes-store", daemon=True).start()
    return future
