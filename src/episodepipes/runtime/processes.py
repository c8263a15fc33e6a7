"""Processes that perform jobs, and that may serve one epoch after another."""

import itertools
import multiprocessing
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

from episodepipes.base.errors import WorkerError
from episodepipes.base.memory import leases
from episodepipes.core.blocks.shared_file import file_in_memory, forget_arrays
from episodepipes.runtime.audit import Audit
from episodepipes.runtime.descriptors import descriptor_errors, list_open_files
from episodepipes.runtime.job import JobResult, Submitted
from episodepipes.runtime.orders import KnownObjects, SentObjects, list_tables
from episodepipes.runtime.transport import PackedError, PackedResult
from episodepipes.runtime.worker_handle import InheritedSetup, WorkerHandle
from episodepipes.runtime.worker_process import STARTED, WorkerSetup
from episodepipes.tensors.workers import read_seed

_LARGEST_BUNDLE, _BUNDLE_SECONDS = 32, 0.03
_BUNDLED_BYTES = 36 * 2**20  # in all bundles under way; Docker's /dev/shm holds 64 MiB
_FORK_SECONDS = 20.0  # after which a forked worker that has not reported counts as stuck
_SLABS_PER_RESULT = 1.5  # a worker fills new slabs while the consumer still holds some


def _context() -> BaseContext:
    """The way to start workers: multiprocessing's default, unless that is Python 3.14's fork server on Linux.

    Each start would then wait for every worker to import torch and unpickle the index, so forking stays the default.
    """
    method = multiprocessing.get_start_method(allow_none=True)  # which leaves the program free to set one later
    if sys.platform == "linux" and (method is None or (method == "forkserver" and sys.version_info >= (3, 14))):
        method = "fork"
    return multiprocessing.get_context(method)


class Processes:
    """A `WorkerPool` of processes, and the cache that they share.

    Each gets the `known` objects (stages, tables, episodes) once, at its start, so that a job is a few numbers. If the
    pool `lasts`, its `audit` tells whether the workers, or else their cache, can serve the next epoch too.
    """

    def __init__(self, *, lasts: bool) -> None:
        self.audit, self.ahead, self._bundle = Audit(), 0, 1
        self._lasts, self._serials = lasts, itertools.count()
        self._workers: dict[WorkerHandle, SentObjects] = {}
        self._known = KnownObjects([])
        self._surroundings: dict[str, str] = {}
        self._shared: int | None = None
        self._from_earlier_epoch = self.resting = False
        self.job_seconds = 0.0
        """What each job of the latest bundle took."""
        self._running, self._caching = ExitStack(), ExitStack()
        self._on_drop: weakref.finalize[Any, Any] | None = None

    @property
    def count(self) -> int:
        return len(self._workers)

    def resume(self, known: list[Any]) -> bool:
        """Go on with the workers of the last epoch if nothing has changed for them, and otherwise end them."""
        self.resting = False
        if self._on_drop is not None:
            self._on_drop.detach()
        if self.audit.has_changed() or self._surroundings != _read_surroundings():
            self.close()
        if not (self._known.holds(known) and all(worker.process.is_alive() for worker in self._workers)):
            self._end_workers()
        self._from_earlier_epoch = bool(self._workers)
        return self._from_earlier_epoch

    def start(self, count: int, known: list[Any]) -> None:
        self.audit.restart()
        if self._shared is not None and list_tables(known) != list_tables(self._known.objects):
            forget_arrays(self._shared)
        self.ahead, self._known, self._surroundings = 2 * count, KnownObjects(known), _read_surroundings()
        if self._shared is None and (shared := file_in_memory()) is not None:
            self._shared = shared
            self._caching.callback(os.close, shared)
        with descriptor_errors():
            self._stop_signal, self._stop = map(self._running.enter_context, multiprocessing.Pipe(duplex=False))
            self._start_workers(count)

    def _start_workers(self, count: int) -> None:
        inherited = [
            file for file in list_open_files() if file.descriptor not in (self._shared, self._stop_signal.fileno())
        ]
        setup = InheritedSetup(WorkerSetup(self._known.objects, count, read_seed(), self._shared, inherited))
        handles: list[WorkerHandle] = []
        self._running.callback(_dismiss_and_join, handles)
        context = _context()
        try:
            for _ in range(count):
                handles.append(WorkerHandle(context, setup, self._stop_signal))
            for worker in handles:
                worker.patience = _FORK_SECONDS if context.get_start_method() == "fork" else None
                worker.answer(STARTED)
                worker.patience = None
        except BaseException:
            for worker in handles:
                worker.process.kill()
            raise
        self._workers = {worker: SentObjects(self._known) for worker in handles}

    def size_bundle(self, first: Any) -> int:
        return self._bundle

    def submit(self, jobs: list[Any]) -> Submitted:
        if self._lasts and not self.admit(jobs):
            self._from_earlier_epoch = False
            self.audit.verdict.foreign = "a second set of workers"  # the first ends with this epoch
            self._start_workers(len(self._workers))
        return self.send(jobs)

    def admit(self, jobs: list[Any]) -> bool:
        """Audit jobs. False if the workers may have an outdated copy of what they need, as of a rare pipe of a mix."""
        verdict = self.audit.verdict
        stages = len(verdict.stages)
        self.audit.add(jobs)
        return not self._from_earlier_epoch or (verdict.foreign is None and len(verdict.stages) == stages)

    def send(self, jobs: list[Any]) -> Submitted:
        worker, serial = min(self._workers, key=lambda worker: worker.load), next(self._serials)
        leases.get().settle()  # so that the worker finds free what the consumer has let go
        with worker.sending:
            worker.send(serial, self._workers[worker].order(jobs))
        return Submitted(partial(self._await_outcomes, worker, serial), lambda: False)

    def _await_outcomes(self, worker: WorkerHandle, serial: int) -> Iterator[JobResult]:
        messages = deque(worker.answer(serial))
        self._fit_bundle(messages)
        try:
            while messages:
                yield _raise_if_failed(worker.receiver.unpack(messages.popleft()))
        finally:
            for message in messages:
                worker.receiver.unpack(message)  # frees its shared memory

    def _fit_bundle(self, messages: Sequence[PackedResult]) -> None:
        """Size the next bundles. A trip to a worker costs about a millisecond, so quick, small jobs share one."""
        seconds = self.job_seconds = sum(message.seconds for message in messages) / len(messages)
        size = max(message.size for message in messages)
        fitting = min(_BUNDLE_SECONDS / max(seconds, 1e-6), _BUNDLED_BYTES / (_SLABS_PER_RESULT * self.ahead * size))
        self._bundle = max(min(int(fitting), 2 * self._bundle, _LARGEST_BUNDLE), 1)

    @property
    def reusable(self) -> bool:
        """Whether the workers have run only what lets them serve another epoch."""
        return self._lasts and bool(self._workers) and self.audit.verdict.foreign is None

    def set_patience(self, seconds: float) -> None:
        """Take a worker for stuck, and kill it, once it has been awaited for so long."""
        for worker in self._workers:
            worker.patience = seconds

    def close_files(self) -> None:
        """Have the workers close what their jobs opened and what they inherited, and wait until all have."""
        serial = next(self._serials)
        for worker in self._workers:
            worker.send(serial, None)
        for worker in self._workers:
            worker.answer(serial)

    def rest(self) -> bool:
        """After a whole epoch, end all that cannot serve another. Says whether anything is left.

        What is left ends when the pool is dropped, unless it is started again.
        """
        kept = False
        with suppress(WorkerError):
            if self.reusable:
                self.close_files()
                kept = True
        if not kept:
            self._end_workers()
            if not (self._lasts and self.audit.verdict.cacheable and self._shared and os.fstat(self._shared).st_size):
                return False
        if not self.resting:
            self._on_drop = weakref.finalize(self, _close_own, os.getpid(), self._running, self._caching)
        self.resting = True
        return True

    def interrupt(self) -> None:
        """Make the jobs to come fail, and soon the running ones, which may have files to clean up."""
        if self._workers:
            self._stop.send_bytes(b"")

    def close(self) -> None:
        with self._caching:
            self._shared = None
            self._end_workers()

    def _end_workers(self) -> None:
        self._workers = {}
        self._running.close()
        leases.get().settle()  # lets go of the earlier batches that they inherited


def _read_surroundings() -> dict[str, str]:
    """What a worker inherits beside objects. The library's settings are in the environment."""
    with suppress(OSError):
        return {**os.environ, "": os.getcwd()}
    return {}


def _dismiss_and_join(workers: list[WorkerHandle]) -> None:
    for worker in workers:
        worker.dismiss()
    dismissed = time.monotonic()
    while workers:
        workers.pop().join(dismissed)


def _close_own(pid: int, running: ExitStack, caching: ExitStack) -> None:
    if os.getpid() == pid:  # and not in a child, which has only a copy of the pool
        with caching:
            running.close()


def _raise_if_failed(outcome: Any) -> Any:
    if isinstance(outcome, PackedError):
        raise outcome.unpack()
    return outcome
