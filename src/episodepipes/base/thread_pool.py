"""Threads that Ctrl-C cannot wedge.

`ThreadPoolExecutor` and its futures take their locks in Python code. A `KeyboardInterrupt` in the middle of that leaves
one held, so that a worker waits for ever, or comes out as a `RuntimeError`. Here each step is one call into C.
"""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from episodepipes.base.errors import WorkerError
from episodepipes.base.per_process import PerProcess

T = TypeVar("T")

_under_way = PerProcess[set[int]](set)  # the ids of all calls that have not ended


class PendingCall(Generic[T]):
    """A call that is made once, unless it is cancelled first. It is used as a `Future` is."""

    _value: T

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call
        self._error: BaseException | None = None
        self._claim, self._unfinished = threading.Lock(), threading.Lock()
        self._unfinished.acquire()
        _under_way.get().add(id(self))

    def run(self) -> None:
        if self._claim.acquire(blocking=False):
            try:
                self._value = self._call()
            except BaseException as error:
                self._error = error
            del self._call
            _under_way.get().discard(id(self))
            self._unfinished.release()
            del self  # an error's traceback holds this frame, and the cycle would keep the call's batches alive

    def cancel(self) -> bool:
        """Cancel the call, and say whether that came before its start. The result is then an error."""
        if cancelled := self._claim.acquire(blocking=False):
            self._error = WorkerError("The job was stopped, as its pipe was closed.")
            _under_way.get().discard(id(self))
            self._unfinished.release()
        return cancelled

    def exception(self) -> BaseException | None:
        """Wait for the call to end, and give its error, if any."""
        with self._unfinished:
            return self._error

    def result(self) -> T:
        """Wait for the call's value, or raise its error. Ask only once."""
        if self.exception() is None:
            return self._value
        assert self._error is not None
        try:
            raise self._error
        finally:
            self._error = None  # its traceback holds this task


def wait_until_idle(seconds: float) -> None:
    """Wait until no pool of this process has work, but no longer than this."""
    deadline = time.monotonic() + seconds
    while _under_way.get() and time.monotonic() < deadline:
        time.sleep(0.002)


def on_pool_thread() -> bool:
    """Whether this thread is one of the library's."""
    return type(threading.current_thread()) is _PoolThread


class _PoolThread(threading.Thread):
    pass


class ThreadPool(AbstractContextManager["ThreadPool"]):
    """Up to `count` threads, of which one starts with each of the first tasks."""

    def __init__(self, count: int, name: str) -> None:
        self._count, self._name = count, name
        self._tasks: SimpleQueue[PendingCall[Any] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock, self._closed = threading.Lock(), False

    def submit(self, function: Callable[..., T], *arguments: Any) -> PendingCall[T]:
        task = PendingCall(partial(function, *arguments))
        with self._lock:
            if self._closed:
                task.cancel()
                return task
            self._tasks.put(task)
            if len(self._threads) < self._count:
                self._threads.append(_PoolThread(target=self._serve, name=self._name, daemon=True))
                self._threads[-1].start()
        return task

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            if self._closed:
                task.cancel()
            else:
                task.run()
            del task  # or it would keep its batch alive
        self._tasks.put(None)  # for the next thread

    def close(self) -> None:
        """Cancel the tasks that have not begun, and wait for the others."""
        with self._lock:
            self._closed = True
        self._tasks.put(None)
        for thread in self._threads:
            if thread.is_alive():  # Ctrl-C may have come before its start
                thread.join()

    def __exit__(self, *_: object) -> None:
        self.close()
