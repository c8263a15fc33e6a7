"""Threads and processes that perform jobs."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import cloudpickle
import torch

from episodepipes.core.errors import WorkerError
from episodepipes.core.job import Workspace
from episodepipes.core.memory import Memory
from episodepipes.core.transport import Failure, Parcel, Receiver, Sender, pack_job, unpack_job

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
        self._executor = ProcessPoolExecutor(count, initializer=_start, initargs=(self._known, count))
        self.result(self.submit(None))  # fork now, on the caller's thread, before any other is started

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

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class _Inherited(list[Any]):
    """Passed as it is to a forked worker, and through cloudpickle, which takes lambdas, to a spawned one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(list(self)),)


_worker: tuple[list[Any], Workspace, Sender]


def _start(known: list[Any], count: int) -> None:
    global _worker
    gc.freeze()  # or a collection would touch, and so copy, every page that was inherited
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the consumer's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a trainer's inherited handler would keep a broken pool alive
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    threading.Thread(target=_die_with_parent, daemon=True).start()
    workspace = Workspace(Memory(shared=True), count)
    _worker = known, workspace, Sender(workspace.memory)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    first = os.getppid()
    # The sentinel stays open while any other fork of the parent lives, so also watch for being adopted.
    while not multiprocessing.connection.wait([parent.sentinel], 1) and os.getppid() == first:
        pass
    os._exit(1)


def _perform(packed: bytes) -> Parcel:
    known, workspace, sender = _worker
    try:
        return sender.pack(workspace.perform(unpack_job(packed, known)))
    except BaseException as error:
        return sender.pack(Failure(error))
