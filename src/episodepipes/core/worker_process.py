"""The inside of a worker process."""

import gc
import multiprocessing
import os
import random
import signal
import threading
import time
from multiprocessing.connection import wait
from typing import Any

import numpy as np
import torch

from episodepipes.core.errors import WorkerError
from episodepipes.core.job import Job, Workspace
from episodepipes.core.memory import Memory
from episodepipes.core.shared_blocks import SharedBlocks
from episodepipes.core.transport import Failure, Parcel, Sender, unpack_job

_PATIENCE = 0.5  # seconds; an interruption can land anywhere, so an ordinary job is left to finish


class _Stopped(BaseException):
    """Not an Exception, so that nothing in a job takes it for an error to skip."""


class Worker:
    def __init__(self, known: list[Any], count: int, seed: int, stop: Any, shared: SharedBlocks | None) -> None:
        gc.freeze()  # or a collection would touch, and so copy, every page that was inherited
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        self._known, self._seed = known, seed
        self._workspace = Workspace(Memory(shared=True), count, shared)
        self._sender = Sender(self._workspace.memory)
        self._busy = self._stopping = self._overdue = False
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a trainer's inherited handler would keep a broken pool alive
        threading.Thread(target=self._watch, args=(stop, os.getppid()), daemon=True).start()

    def _on_interrupt(self, *_: object) -> None:
        if self._busy and self._overdue:  # Ctrl-C alone is the consumer's to handle
            raise _Stopped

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

    def perform(self, packed: bytes) -> list[Parcel]:
        """A parcel for each job of a bundle, up to the first that fails."""
        parcels = []
        try:
            for job in unpack_job(packed, self._known):
                began = time.perf_counter()
                parcels.append(self._sender.pack(self._outcome(job), time.perf_counter() - began))
        except _Stopped:
            parcels.append(self._sender.pack(Failure(WorkerError("The job was stopped, as its pipe was closed."))))
        except BaseException as error:
            parcels.append(self._sender.pack(Failure(error)))
        return parcels

    def _outcome(self, job: Any) -> Any:
        if isinstance(job, Job):
            seeds = np.random.SeedSequence([self._seed, job.seed]).generate_state(3).tolist()
            random.seed(seeds[0])
            np.random.seed(seeds[1])
            torch.default_generator.manual_seed(seeds[2])
        try:
            self._busy = True
            if self._stopping:
                raise _Stopped
            return self._workspace.perform_away(job)
        finally:
            self._busy = False
