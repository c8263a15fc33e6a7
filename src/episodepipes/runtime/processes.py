"""Processes that perform jobs, each at the other end of a pipe of its own."""

import itertools
import multiprocessing
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from multiprocessing import reduction
from multiprocessing.context import BaseContext
from typing import Any

import cloudpickle

from episodepipes.base.errors import WorkerError
from episodepipes.base.memory import leases
from episodepipes.core.blocks.shared import file_in_memory
from episodepipes.libraries import import_lock
from episodepipes.runtime.job import JobResult, Submitted
from episodepipes.runtime.orders import KnownObjects, SentObjects
from episodepipes.runtime.transport import PackedError, PackedResult, Receiver
from episodepipes.runtime.worker_process import WorkerSetup, serve
from episodepipes.tensors.values import import_torch
from episodepipes.tensors.workers import descriptor_errors, read_seed

_LARGEST_BUNDLE, _BUNDLE_SECONDS = 32, 0.03
_BUNDLED_BYTES = 36 * 2**20  # in all bundles under way; Docker's /dev/shm holds 64 MiB
_SLABS_PER_RESULT = 1.5  # a worker fills new slabs while the consumer still holds some

_DIED = (
    "A worker process died, so its batches are lost. The usual causes are too little memory, a crash in a decoder, "
    'and, where processes are spawned, a script without `if __name__ == "__main__":`.'
)


def _context() -> BaseContext:
    """The way to start workers: multiprocessing's default, unless that is Python 3.14's fork server on Linux.

    Each epoch would then wait for every worker to import torch and unpickle the index, so forking stays the default.
    """
    context = multiprocessing.get_context()
    by_default = sys.version_info >= (3, 14) and sys.platform == "linux" and context.get_start_method() == "forkserver"
    return multiprocessing.get_context("fork") if by_default else context


class Processes:
    """A `WorkerPool` of processes.

    Each gets the `known` objects (stages, tables, episodes) once, at its start, so that a job is a few numbers.
    """

    def __init__(self, count: int, known: list[Any]) -> None:
        import_torch()  # once for all forked workers, whose shared memory is torch's
        self.ahead, self._bundle = 2 * count, 1
        self._workers: list[_WorkerHandle] = []
        self._serials = itertools.count()
        with descriptor_errors(), ExitStack() as opened:
            stop_signal, self._stop = map(opened.enter_context, multiprocessing.Pipe(duplex=False))
            if (shared := file_in_memory()) is not None:
                opened.callback(os.close, shared)
            opened.callback(self._end_workers)
            setup = _InheritedSetup(WorkerSetup(known, count, read_seed(), shared))
            numbered = KnownObjects(known)
            for _ in range(count):
                self._workers.append(_WorkerHandle(setup, stop_signal, numbered))
            self._opened = opened.pop_all()

    def size_bundle(self, first: Any) -> int:
        return self._bundle

    def submit(self, jobs: list[Any]) -> Submitted:
        worker, serial = min(self._workers, key=lambda worker: worker.load), next(self._serials)
        leases.get().settle()  # so that the worker finds free what the consumer has let go
        worker.send(serial, jobs)
        return Submitted(partial(self._await_outcomes, worker, serial), lambda: False)

    def _await_outcomes(self, worker: "_WorkerHandle", serial: int) -> Iterator[JobResult]:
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
        seconds = sum(message.seconds for message in messages) / len(messages)
        size = max(message.size for message in messages)
        fitting = min(_BUNDLE_SECONDS / max(seconds, 1e-6), _BUNDLED_BYTES / (_SLABS_PER_RESULT * self.ahead * size))
        self._bundle = max(min(int(fitting), 2 * self._bundle, _LARGEST_BUNDLE), 1)

    def interrupt(self) -> None:
        """Make the jobs to come fail, and soon the running ones, which may have files to clean up."""
        self._stop.send_bytes(b"")

    def close(self) -> None:
        self._opened.close()

    def _end_workers(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        while self._workers:
            self._workers.pop().join()
        leases.get().settle()  # lets go of the earlier batches that they inherited


class _WorkerHandle:
    """The consumer's end of one worker. Threads may share it, as those of two `prefetch` stages do."""

    def __init__(self, setup: "_InheritedSetup", stop: Any, known: KnownObjects) -> None:
        self.receiver, self.load, self._sent = Receiver(), 0, SentObjects(known)
        self._answers: dict[int, list[PackedResult]] = {}
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs, import_lock.get():
            context: Any = _context()
            self._process = context.Process(target=_serve, args=(setup, theirs, stop), daemon=True)
            self._process.start()

    def send(self, serial: int, jobs: list[Any]) -> None:
        with self._sending:
            order = self._sent.order(jobs)
            try:
                self._pipe.send((serial, order))
            except OSError as error:
                raise WorkerError(_DIED) from error
            self.load += 1

    def answer(self, serial: int) -> list[PackedResult]:
        with self._receiving:
            while serial not in self._answers:
                number, messages = self._receive_answer()
                self.receiver.register(messages)
                self._answers[number] = messages
            self.load -= 1
            return self._answers.pop(serial)

    def _receive_answer(self) -> Any:
        while not self._pipe.poll(0.5):
            if not self._process.is_alive():  # a child of its own may keep the pipe open
                raise WorkerError(_DIED)
        try:
            with descriptor_errors():
                return self._pipe.recv()
        except BaseException as error:
            self._process.kill()  # half an answer may be left in the pipe
            if isinstance(error, EOFError | ConnectionError | FileNotFoundError) or type(error) is OSError:
                raise WorkerError(_DIED) from error
            raise

    def dismiss(self) -> None:
        self.receiver = Receiver()  # unmapped here first, the shared memory is freed by the workers, side by side
        with suppress(OSError):
            self._pipe.send(None)

    def join(self) -> None:
        self._process.join()
        self._process.close()
        self._pipe.close()


def _raise_if_failed(outcome: Any) -> Any:
    if isinstance(outcome, PackedError):
        raise outcome.unpack()
    return outcome


class _InheritedSetup:
    """A setup that forked workers inherit. For spawned ones it is pickled once, by cloudpickle, for its lambdas."""

    def __init__(self, setup: WorkerSetup) -> None:
        self.setup = setup

    @cached_property
    def _pickled(self) -> bytes:
        return bytes(cloudpickle.dumps(self.setup))

    def __reduce__(self) -> tuple[Any, ...]:
        shared = self.setup.shared
        return _unpickle_setup, (self._pickled, None if shared is None else reduction.DupFd(shared))


def _unpickle_setup(pickled: bytes, shared: Any) -> _InheritedSetup:
    return _InheritedSetup(pickle.loads(pickled)._replace(shared=None if shared is None else shared.detach()))


def _serve(inherited: _InheritedSetup, pipe: Any, stop: Any) -> None:
    serve(inherited.setup, pipe, stop)
