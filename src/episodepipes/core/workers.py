"""Threads and processes that perform jobs."""

import multiprocessing
import os
import pickle
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import cloudpickle
import torch

from episodepipes.core.errors import WorkerError
from episodepipes.core.job import Workspace
from episodepipes.core.transport import Failure, Parcel, Receiver, pack_job
from episodepipes.core.worker_process import Worker

_DIED = (
    "A worker process died, so its batches are lost. The usual causes are too little memory, a crash in a decoder, "
    'and, where processes are spawned, a script without `if __name__ == "__main__":`.'
)


def default_workers() -> int:
    """This rank's share of the CPUs at hand, up to 8."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(8, cpus // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


class Threads:
    def __init__(self, count: int, workspace: Workspace) -> None:
        self.count = count
        self._workspace = workspace
        self._executor = ThreadPoolExecutor(count, "episodepipes")

    def submit(self, job: Any) -> Future[Any]:
        return self._executor.submit(self._workspace.perform, job)

    def result(self, future: Future[Any]) -> Any:
        return future.result()

    def interrupt(self) -> None:
        """A thread cannot be interrupted, so its job is waited for."""

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class Processes:
    """Started by multiprocessing's default method, as a DataLoader's are.

    Each worker gets the `known` objects (stages, episodes) once, at its start, so a job is a few numbers.
    """

    def __init__(self, count: int, known: list[Any]) -> None:
        self.count = count
        self._known = _Inherited(known)  # kept, so that no other object takes one of their ids
        self._numbers = {id(value): number for number, value in enumerate(known)}
        self._receiver = Receiver()
        self._stop_signal, self._stop = multiprocessing.Pipe(duplex=False)
        arguments = self._known, count, torch.initial_seed(), self._stop_signal
        self._executor = ProcessPoolExecutor(count, initializer=_start, initargs=arguments)
        self.submit(None)  # fork now, on the caller's thread, before any other is started

    def submit(self, job: Any) -> Future[Any]:
        try:
            return self._executor.submit(_perform, pack_job(job, self._numbers))
        except BrokenProcessPool as error:
            raise WorkerError(_DIED) from error

    def result(self, future: Future[Any]) -> Any:
        try:
            outcome = self._receiver.unpack(future.result())
        except BrokenProcessPool as error:
            raise WorkerError(_DIED) from error
        if isinstance(outcome, Failure):
            raise outcome.rebuilt()
        return outcome

    def interrupt(self) -> None:
        """Make the jobs to come fail, and soon the running ones. A kill could leave half a result in the pipe."""
        self._stop.send_bytes(b"")

    def close(self) -> None:
        self._receiver = Receiver()  # unmapped here first, the slabs are freed by the workers, side by side
        self._executor.shutdown(cancel_futures=True)
        self._stop.close()
        self._stop_signal.close()


class _Inherited(list[Any]):
    """Passed as it is to a forked worker, and through cloudpickle, which takes lambdas, to a spawned one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(list(self)),)


_worker: Worker


def _start(known: list[Any], count: int, seed: int, stop: Any) -> None:
    global _worker
    _worker = Worker(known, count, seed, stop)


def _perform(packed: bytes) -> Parcel:
    return _worker.perform(packed)
