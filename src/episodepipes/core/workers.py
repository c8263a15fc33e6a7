"""Threads and processes that perform jobs."""

import multiprocessing
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.context import BaseContext
from time import perf_counter, thread_time
from typing import Any

import cloudpickle
import torch

from episodepipes.core.errors import WorkerError
from episodepipes.core.job import Workspace
from episodepipes.core.meter import CPU, JOBS
from episodepipes.core.shared_blocks import SharedBlocks
from episodepipes.core.transport import Failure, Parcel, Receiver, pack_job
from episodepipes.core.worker_process import Worker

_LARGEST_BUNDLE, _BUNDLE_SECONDS = 8, 0.03
_BUNDLED_BYTES = 40 * 2**20  # in all bundles under way; Docker's /dev/shm holds 64 MiB

_DIED = (
    "A worker process died, so its batches are lost. The usual causes are too little memory, a crash in a decoder, "
    'and, where processes are spawned, a script without `if __name__ == "__main__":`.'
)


def _context() -> BaseContext:
    """multiprocessing's own, but for Linux from Python 3.14 on, where that is a fork server.

    Each epoch would then wait for every worker to import torch and unpickle the index, so forking stays the default.
    """
    context = multiprocessing.get_context()
    by_default = sys.version_info >= (3, 14) and sys.platform == "linux" and context.get_start_method() == "forkserver"
    return multiprocessing.get_context("fork") if by_default else context


class Threads:
    bundle = 1

    def __init__(self, count: int, workspace: Workspace, borrowed: ThreadPoolExecutor | None = None) -> None:
        self.count = count
        self._workspace, self._borrowed = workspace, borrowed
        self._executor = borrowed or ThreadPoolExecutor(count, "episodepipes")

    def submit(self, jobs: list[Any]) -> Future[Any]:
        return self._executor.submit(self._perform, *jobs)

    def _perform(self, job: Any) -> Any:
        """Time that is not spent on a CPU is, for the most part, spent waiting for the GIL."""
        began, used = perf_counter(), thread_time()
        outcome = self._workspace.perform(job)
        self._workspace.meter.add({JOBS: perf_counter() - began, CPU: thread_time() - used})
        return outcome

    def outcomes(self, future: Future[Any]) -> Iterator[Any]:
        yield future.result()

    def interrupt(self) -> None:
        """A thread cannot be interrupted, so its job is waited for."""

    def close(self) -> None:
        if self._borrowed is None:
            self._executor.shutdown(cancel_futures=True)


class Processes:
    """Each worker gets the `known` objects (stages, episodes) once, at its start, so a job is a few numbers."""

    def __init__(self, count: int, known: list[Any]) -> None:
        self.count = count
        self.bundle = 1
        """How many jobs to submit at once."""
        self._known = _Inherited(known)  # kept, so that no other object takes one of their ids
        self._numbers = {id(value): number for number, value in enumerate(known)}
        self._receiver = Receiver()
        self._stop_signal, self._stop = multiprocessing.Pipe(duplex=False)
        self._shared = SharedBlocks.create()
        arguments = self._known, count, torch.initial_seed(), self._stop_signal, self._shared
        self._executor = ProcessPoolExecutor(count, _context(), initializer=_start, initargs=arguments)
        self.submit([])  # fork now, on the caller's thread, before any other is started

    def submit(self, jobs: list[Any]) -> Future[Any]:
        try:
            return self._executor.submit(_perform, pack_job(jobs, self._numbers, set()))
        except BrokenProcessPool as error:
            raise WorkerError(_DIED) from error

    def outcomes(self, future: Future[Any]) -> Iterator[Any]:
        self._wait(future)
        try:
            parcels: deque[Parcel] = deque(future.result())
        except BrokenProcessPool as error:
            raise WorkerError(_DIED) from error
        del future  # which holds the parcels
        self._fit_bundle(parcels)
        try:
            while parcels:
                yield _raised(self._receiver.unpack(parcels.popleft()))
        finally:
            for parcel in parcels:
                self._receiver.unpack(parcel)  # frees its shared memory

    def _wait(self, future: Future[Any]) -> None:
        """If a worker dies with half a result written, the executor waits for ever for the rest. Zeros end that."""
        while not future.done() and wait([future], 0.5).not_done:
            workers = list(self._executor._processes.values())
            if all(worker.is_alive() for worker in workers):
                continue
            for worker in workers:
                worker.kill()
            os.set_blocking(results := self._executor._result_queue._writer.fileno(), False)  # type: ignore[attr-defined]
            while wait([future], 0.001).not_done:
                with suppress(BlockingIOError):
                    os.write(results, bytes(2**16))

    def _fit_bundle(self, parcels: Sequence[Parcel]) -> None:
        """A trip to a worker and back costs about a millisecond, so quick jobs with small results share one."""
        seconds, size = min(parcel.seconds for parcel in parcels), max(parcel.size for parcel in parcels)
        fitting = min(_BUNDLE_SECONDS / max(seconds, 1e-6), _BUNDLED_BYTES / (3 * self.count * size))
        self.bundle = max(min(int(fitting), 2 * self.bundle, _LARGEST_BUNDLE), 1)

    def interrupt(self) -> None:
        """Make the jobs to come fail, and soon the running ones. A kill could leave half a result in the pipe."""
        self._stop.send_bytes(b"")

    def close(self) -> None:
        self._receiver = Receiver()  # unmapped here first, the slabs are freed by the workers, side by side
        self._shut_down()
        self._stop.close()
        self._stop_signal.close()
        if self._shared is not None:
            self._shared.close()

    def _shut_down(self) -> None:
        """A worker that dies idle may hold the lock of the queue on which the others wait to be told to end."""
        executor: Any = self._executor
        workers, manager, results = (
            list(executor._processes.values()),
            executor._executor_manager_thread,
            executor._result_queue,
        )
        executor.shutdown(wait=False, cancel_futures=True)
        while manager.is_alive():
            manager.join(0.5)
            if any(worker.exitcode for worker in workers):
                for worker in workers:
                    worker.kill()
        results.close()


def _raised(outcome: Any) -> Any:
    if isinstance(outcome, Failure):
        raise outcome.rebuilt()
    return outcome


class _Inherited(list[Any]):
    """Passed as it is to a forked worker, and through cloudpickle, which takes lambdas, to a spawned one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(list(self)),)


_worker: Worker


def _start(known: list[Any], count: int, seed: int, stop: Any, shared: SharedBlocks | None) -> None:
    global _worker
    _worker = Worker(known, count, seed, stop, shared)


def _perform(packed: bytes) -> list[Parcel]:
    return _worker.perform(packed)
