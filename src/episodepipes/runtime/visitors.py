"""The inside of a worker that belongs to someone else: what it keeps for each pipe that sends it jobs."""

import io
import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from episodepipes.base.memory import Memory
from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import Workspace
from episodepipes.core.origins import read_note
from episodepipes.runtime.job import perform_in_worker
from episodepipes.runtime.orders import unpack_with_names
from episodepipes.runtime.transport import PackedError, restore_entry
from episodepipes.tensors.values import view_as_array

_IDLE = 60.0  # seconds after which a pipe's caches and handles are let go, since no word comes of its end


class ExecutorRequest(NamedTuple):
    """One job, as an executor is given it."""

    sender: str
    iteration: str
    serial: str
    """Dask would take two equal requests for one."""
    job: bytes
    objects: dict[int, bytes]
    """The objects that the job names, pickled. An empty one was sent before, though perhaps to another worker."""


class _Visit:
    """One iteration of one pipe."""

    def __init__(self, iteration: str) -> None:
        self.iteration, self.workspace = iteration, Workspace(Memory())
        self.objects: dict[int, Any] = {}
        self.loading = threading.Lock()
        self.users, self.left = 0, time.monotonic()
        self.over = threading.Event()


class _Host:
    """The visits in this process, by their senders."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._visits: dict[str, _Visit] = {}

    @contextmanager
    def visit(self, request: ExecutorRequest) -> Iterator[_Visit]:
        with self._lock:
            visit = self._visits.get(request.sender)
            if visit is None or visit.iteration != request.iteration:
                if visit is not None:
                    visit.over.set()
                visit = self._visits[request.sender] = _Visit(request.iteration)
                threading.Thread(target=self._close_when_idle, args=(request.sender, visit), daemon=True).start()
            visit.users += 1
        try:
            yield visit
        finally:
            with self._lock:
                visit.users, visit.left = visit.users - 1, time.monotonic()

    def _close_when_idle(self, sender: str, visit: _Visit) -> None:
        while True:
            if (over := visit.over.wait(_IDLE / 4)) and visit.users:
                time.sleep(0.1)
            with self._lock:
                if not visit.users and (over or time.monotonic() - visit.left > _IDLE):
                    if self._visits.get(sender) is visit:
                        del self._visits[sender]
                    break
        visit.workspace.close()


_host = PerProcess(_Host)


def perform(request: ExecutorRequest) -> bytes | None:
    """Give a job's outcome or error, pickled. None if an object that it names must be sent again."""
    try:
        with _host.get().visit(request) as visit:
            with visit.loading:
                absent = {number: data for number, data in request.objects.items() if number not in visit.objects}
                if not all(absent.values()):
                    return None
                visit.objects |= {number: pickle.loads(data) for number, data in absent.items()}
            (job,) = unpack_with_names(request.job, visit.objects)
            return _pickle_outcome(perform_in_worker(job, visit.workspace))
    except Exception as error:
        return _pickle_outcome(PackedError(error))


def _pickle_outcome(outcome: Any) -> bytes:
    _TensorsAsArrays(file := io.BytesIO()).dump(outcome)
    return file.getvalue()


class _TensorsAsArrays(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles tensors as arrays. torch's own way is slow, sends a view's whole storage, and fails on uint16."""

    def reducer_override(self, value: Any) -> Any:
        if (array := view_as_array(value)) is not None:
            return restore_entry, (array, True, read_note(value))
        if type(value) is np.ndarray and (note := read_note(value)) is not None:
            return restore_entry, (value.view(), False, note)
        return super().reducer_override(value)
