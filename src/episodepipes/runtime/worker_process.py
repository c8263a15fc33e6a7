"""The inside of a worker process."""

import gc
import multiprocessing
import os
import pickle
import random
import secrets
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import StorageError, WorkerError
from episodepipes.base.session import Workspace
from episodepipes.runtime.descriptors import OpenFile, descriptor_errors, let_go_of
from episodepipes.runtime.job import Job, perform_bundle, perform_in_worker
from episodepipes.runtime.orders import WorkOrder, list_tables
from episodepipes.runtime.regions import WorkerMemory
from episodepipes.runtime.transport import PackedError, PackedResult, Sender
from episodepipes.tensors.workers import set_seed, use_one_thread

STARTED = -1  # in place of the serial number of an order
_PATIENCE = 0.5  # seconds; an interruption can land anywhere, so an ordinary job is left to finish


class _JobStopped(BaseException):
    """Ends a job whose pipe was closed. It is no `Exception`, so that the job cannot take it for an error to skip."""


class WorkerSetup(NamedTuple):
    """What all workers of a pool start from."""

    known: list[Any]
    workers: int
    seed: int | None
    """That of torch, if the program uses it."""
    shared: int | None
    """The descriptor of the file of shared blocks."""
    inherited: list[OpenFile]


def serve(setup: WorkerSetup, pipe: Any, stop: Any) -> None:
    """Answer orders until one is None. Threads do the receiving and sending, so neither end waits for the other."""
    multiprocessing.current_process().daemon = False  # which had it ended at exit, but would forbid it children
    worker, orders, answers = _Worker(setup, stop), SimpleQueue[Any](), SimpleQueue[Any]()
    threading.Thread(target=_receive, args=(pipe, orders), daemon=True).start()
    threading.Thread(target=_send, args=(pipe, answers), daemon=True).start()
    answers.put(pickle.dumps((STARTED, [])))
    for serial, order in iter(orders.get, None):
        answers.put(worker.answer(serial, order))


def _receive(pipe: Any, orders: SimpleQueue[Any]) -> None:
    with suppress(EOFError, OSError):
        for order in iter(pipe.recv, None):
            orders.put(order)
    orders.put(None)


def _send(pipe: Any, answers: SimpleQueue[Any]) -> None:
    with suppress(OSError):
        while True:
            pipe.send_bytes(answers.get())


class _Worker:
    """The state of this worker process."""

    def __init__(self, setup: WorkerSetup, stop: Any) -> None:
        gc.freeze()  # or a collection would touch, and so copy, every page that was inherited
        use_one_thread(with_torch=setup.seed is not None)
        self._objects, self._inherited = dict(enumerate(setup.known)), setup.inherited
        self._seed = secrets.randbits(64) if setup.seed is None else setup.seed
        memory = WorkerMemory()
        self._workspace = Workspace(memory, setup.workers, setup.shared)
        self._workspace.tables = {id(table): number for number, table in enumerate(list_tables(setup.known))}
        self._sender = Sender(memory)
        self._busy = self._stopping = self._overdue = False
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a trainer's inherited handler would keep a broken pool alive
        threading.Thread(target=self._watch, args=(stop, os.getppid()), daemon=True).start()

    def _on_interrupt(self, *_: object) -> None:
        if self._busy and self._overdue:  # Ctrl-C alone is the consumer's to handle
            raise _JobStopped

    def _watch(self, stop: Any, parent_pid: int) -> None:
        """End the process if its parent has ended. Once told to stop, interrupt a job that does not end by itself."""
        parent = multiprocessing.parent_process()
        assert parent is not None
        # The sentinel stays open while any other fork of the parent lives, so also watch for being adopted.
        while os.getppid() == parent_pid:
            ready = wait([parent.sentinel] if self._stopping else [parent.sentinel, stop], _PATIENCE)
            if parent.sentinel in ready:
                break
            if ready:
                self._stopping = True
            elif self._stopping and self._busy and hasattr(signal, "pthread_kill"):
                self._overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        os._exit(1)

    def answer(self, serial: int, order: WorkOrder | None) -> bytes:
        if order is None:
            self._workspace.handles.close()
            let_go_of(self._inherited)
            self._inherited = []
            return pickle.dumps((serial, []))
        messages = self._perform_order(order)
        try:
            with descriptor_errors():  # new shared memory travels as descriptors
                return bytes(ForkingPickler.dumps((serial, messages)))
        except StorageError as error:
            return pickle.dumps((serial, [self._sender.pack(PackedError(error))]))

    def _perform_order(self, order: WorkOrder) -> list[PackedResult]:
        """Perform a bundle, and pack each job's result, up to the first that fails."""
        messages = []
        try:
            jobs, began = order.unpack(self._objects), time.perf_counter()
            for outcome in perform_bundle(jobs, self._perform_job):
                messages.append(self._sender.pack(outcome, time.perf_counter() - began))
                began = time.perf_counter()
                del outcome  # so that its memory serves the next
        except _JobStopped:
            messages.append(self._sender.pack(PackedError(WorkerError("The job was stopped, as its pipe was closed."))))
        except BaseException as error:
            messages.append(self._sender.pack(PackedError(error)))
        return messages

    def _perform_job(self, job: Any) -> Any:
        if isinstance(job, Job):
            python_seed, numpy_seed, torch_seed = (
                np.random.SeedSequence([self._seed, job.seed]).generate_state(3).tolist()
            )
            random.seed(python_seed)
            np.random.seed(numpy_seed)
            set_seed(torch_seed)
        try:
            self._busy = True
            if self._stopping:
                raise _JobStopped
            return perform_in_worker(job, self._workspace)
        finally:
            self._busy = False
