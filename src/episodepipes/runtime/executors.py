"""Jobs on an executor that the user owns, whose workers may be on other machines."""

import io
import os
import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from functools import partial
from typing import Any

import cloudpickle

from episodepipes.base.errors import WorkerError
from episodepipes.runtime.job import Submitted
from episodepipes.runtime.orders import KnownObjects, ObjectName, number_in, pack_with_names
from episodepipes.runtime.transport import PackedError
from episodepipes.runtime.visitors import ExecutorRequest, perform

_LARGE = 2**20  # bytes from which an object, such as a model, is no longer sent along with every job
_SENDER = uuid.uuid4().hex


class BorrowedExecutor:
    """A `WorkerPool` over an executor, which the user starts and shuts down, and which retries lost work itself.

    The `known` objects (stages, episodes) are pickled once, and unpickled once in each worker process, so that their
    caches serve all jobs of an iteration.
    """

    def __init__(self, executor: Executor, count: int, known: list[Any], stage: int) -> None:
        self.ahead = (3 * count + 1) // 2
        self._count, self._executor, self._known = count, executor, KnownObjects(known)
        self._sender, self._iteration = f"{_SENDER} {os.getpid()} {stage}", uuid.uuid4().hex
        self._large: dict[int, bytes] = {}
        self._small: dict[int, bytes] = {}
        self._sent: Counter[int] = Counter()
        if isinstance(executor, ProcessPoolExecutor):
            # Its first job forks its workers, and that must not be on the thread of `prefetch`: a child frees what
            # the other threads held, and PyAV's converter of colours then waits for ever for threads of its own.
            self._call_executor(executor.submit, int)

    def size_bundle(self, first: Any) -> int:
        return 1

    def submit(self, jobs: list[Any]) -> Submitted:
        objects: dict[int, bytes] = {}

        def name(value: Any) -> ObjectName | None:
            if (found := self._known.name(value)) is not None:
                number = number_in(found)
                objects[number] = self._pickle_object(number)
            return found

        whole = ExecutorRequest(self._sender, self._iteration, uuid.uuid4().hex, pack_with_names(jobs, name), objects)
        self._sent.update(objects.keys() & self._large.keys())
        along = {n: data if self._sent[n] <= 2 * self._count else b"" for n, data in objects.items()}
        future: Future[Any] = self._call_executor(self._executor.submit, perform, whole._replace(objects=along))
        return Submitted(partial(self._await_outcomes, future, whole), future.cancel)

    def _pickle_object(self, number: int) -> bytes:
        if (data := self._large.get(number) or self._small.get(number)) is None:
            _WithoutExecutors(file := io.BytesIO()).dump(self._known.objects[number])
            if len(self._small) > 4096:
                self._small.clear()
            (self._large if file.tell() >= _LARGE else self._small)[number] = data = file.getvalue()
        return data

    def _await_outcomes(self, future: Future[Any], whole: ExecutorRequest) -> Iterator[Any]:
        if (result := self._call_executor(future.result)) is None:  # a worker that came late lacks a large object
            result = self._call_executor(self._call_executor(self._executor.submit, perform, whole).result)
        if isinstance(outcome := pickle.loads(result), PackedError):
            raise outcome.unpack()
        yield outcome

    def _call_executor(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call the executor. A job's own errors come as results, so whatever is raised is the executor's."""
        try:
            return call(*arguments)
        except Exception as error:
            raise WorkerError(f"The {type(self._executor).__name__} could not run a job: {error!r}.") from error

    def interrupt(self) -> None:
        """An executor offers no way to interrupt a job."""

    def close(self) -> None:
        """The executor is the user's to shut down."""


class _WithoutExecutors(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return (str, ("threads",)) if isinstance(value, Executor) else super().reducer_override(value)
