"""The consumer's end of one worker process."""

import multiprocessing
import pickle
import threading
import time
from contextlib import suppress
from functools import cached_property
from multiprocessing import reduction
from typing import Any

import cloudpickle

from episodepipes.base.errors import WorkerError
from episodepipes.libraries import import_lock
from episodepipes.runtime.descriptors import descriptor_errors
from episodepipes.runtime.orders import WorkOrder
from episodepipes.runtime.transport import PackedResult, Receiver
from episodepipes.runtime.worker_process import WorkerSetup, serve

_DIED = (
    "A worker process died, so its batches are lost. The usual causes are too little memory, a crash in a decoder, "
    'and, where processes are spawned, a script without `if __name__ == "__main__":`.'
)
_STUCK = (
    "A worker process gave no answer for {:.0f} s. A fork can hang on what another thread holds, such as PyAV's "
    'converter of colours; use executor="threads", or multiprocessing.set_start_method("spawn").'
)


class WorkerHandle:
    """A worker at the other end of a pipe of its own. Threads may share it, as those of two `prefetch` stages do."""

    def __init__(self, context: Any, setup: "InheritedSetup", stop: Any) -> None:
        self.receiver, self.load = Receiver(), 1  # its first answer says that it has started
        self.patience: float | None = None
        """The seconds of waiting after which the worker counts as stuck."""
        self.sending, self._receiving = threading.RLock(), threading.Lock()
        self._answers: dict[int, list[PackedResult]] = {}
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs, import_lock.get():
            self.process = context.Process(target=_serve, args=(setup, theirs, stop), daemon=True)
            self.process.start()

    def send(self, serial: int, order: WorkOrder | None) -> None:
        """Give the worker a bundle. None has it close its files, and answer with no results."""
        with self.sending:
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
        began = time.monotonic()
        while not self._pipe.poll(0.5):
            if not self.process.is_alive():  # a child of its own may keep the pipe open
                raise WorkerError(_DIED)
            if self.patience is not None and time.monotonic() - began > self.patience:
                self.process.kill()
                raise WorkerError(_STUCK.format(self.patience))
        try:
            with descriptor_errors():
                return self._pipe.recv()
        except BaseException as error:
            self.process.kill()  # half an answer may be left in the pipe
            if isinstance(error, EOFError | ConnectionError | FileNotFoundError) or type(error) is OSError:
                raise WorkerError(_DIED) from error
            raise

    def dismiss(self) -> None:
        self.receiver = Receiver()  # unmapped here first, the shared memory is freed by the workers, side by side
        with suppress(OSError):
            self._pipe.send(None)

    def join(self, dismissed: float) -> None:
        """Wait for the worker's end. Its patience counts from the moment at which it was `dismissed`."""
        self.process.join(None if self.patience is None else max(dismissed + self.patience - time.monotonic(), 0))
        self.process.kill()
        self.process.join()
        with self.sending, self._receiving:
            self.process.close()
            self._pipe.close()


class InheritedSetup:
    """A setup that forked workers inherit. For spawned ones it is pickled once, by cloudpickle, for its lambdas."""

    def __init__(self, setup: WorkerSetup) -> None:
        self.setup = setup

    @cached_property
    def _pickled(self) -> bytes:
        return bytes(cloudpickle.dumps(self.setup._replace(inherited=[])))

    def __reduce__(self) -> tuple[Any, ...]:
        shared = self.setup.shared
        return _unpickle_setup, (self._pickled, None if shared is None else reduction.DupFd(shared))


def _unpickle_setup(pickled: bytes, shared: Any) -> InheritedSetup:
    return InheritedSetup(pickle.loads(pickled)._replace(shared=None if shared is None else shared.detach()))


def _serve(inherited: InheritedSetup, pipe: Any, stop: Any) -> None:
    serve(inherited.setup, pipe, stop)
