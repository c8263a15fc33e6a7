"""Jobs on an executor that the user owns, whose workers may be on other machines."""

import io
import os
import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import cloudpickle

from episodepipes.core.errors import WorkerError
from episodepipes.core.transport import Failure, pack_job
from episodepipes.core.visitors import Order, perform

_LARGE = 2**20  # bytes from which an object, such as a model, is no longer sent along with every job
_SENDER = uuid.uuid4().hex


class Borrowed:
    """Neither started nor shut down here. Retrying the work of a lost worker is the executor's own business.

    The `known` objects (stages, episodes) are pickled once, and unpickled once in each worker process, so that their
    caches serve all jobs of an iteration.
    """

    bundle = 1

    def __init__(self, executor: Executor, count: int, known: list[Any], stage: int) -> None:
        self.count, self._executor, self._known = count, executor, known
        self._numbers = {id(value): number for number, value in enumerate(known)}
        self._names = f"{_SENDER} {os.getpid()} {stage}", uuid.uuid4().hex
        self._large: dict[int, bytes] = {}
        self._small: dict[int, bytes] = {}
        self._sent: Counter[int] = Counter()
        self._again: dict[Future[Any], Order] = {}

    def submit(self, jobs: list[Any]) -> Future[Any]:
        used: set[int] = set()
        packed = pack_job(jobs[0], self._numbers, used)
        objects = {number: self._pickled(number) for number in used}
        whole = Order(*self._names, uuid.uuid4().hex, packed, objects)
        self._sent.update(used & self._large.keys())
        along = {n: data if self._sent[n] <= 2 * self.count else b"" for n, data in objects.items()}
        future: Future[Any] = self._asked(self._executor.submit, perform, whole._replace(objects=along))
        self._again[future] = whole
        return future

    def _pickled(self, number: int) -> bytes:
        if (data := self._large.get(number) or self._small.get(number)) is None:
            _WithoutExecutors(file := io.BytesIO()).dump(self._known[number])
            if len(self._small) > 4096:
                self._small.clear()
            (self._large if file.tell() >= _LARGE else self._small)[number] = data = file.getvalue()
        return data

    def outcomes(self, future: Future[Any]) -> Iterator[Any]:
        whole = self._again.pop(future)
        if (result := self._asked(future.result)) is None:  # a worker that came late lacks a large object
            result = self._asked(self._asked(self._executor.submit, perform, whole).result)
        if isinstance(outcome := pickle.loads(result), Failure):
            raise outcome.rebuilt()
        yield outcome

    def _asked(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """A job's own errors come as results, so whatever is raised is the executor's."""
        try:
            return call(*arguments)
        except Exception as error:
            raise WorkerError(f"The {type(self._executor).__name__} could not run a job: {error!r}.") from error

    def interrupt(self) -> None:
        """An executor offers no way to."""

    def close(self) -> None:
        self._again.clear()


class _WithoutExecutors(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return (str, ("threads",)) if isinstance(value, Executor) else super().reducer_override(value)
