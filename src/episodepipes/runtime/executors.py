"""Jobs on an executor that the user owns, whose workers may be on other machines."""

import io
import os
import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import cloudpickle

from episodepipes.base.errors import WorkerError
from episodepipes.runtime.job import Submitted
from episodepipes.runtime.transport import Failure, Known, Name, packed
from episodepipes.runtime.visitors import Request, perform

_LARGE = 2**20  # bytes from which an object, such as a model, is no longer sent along with every job
_SENDER = uuid.uuid4().hex


class Borrowed:
    """Neither started nor shut down here. Retrying the work of a lost worker is the executor's own business.

    The `known` objects (stages, episodes) are pickled once, and unpickled once in each worker process, so that their
    caches serve all jobs of an iteration.
    """

    def __init__(self, executor: Executor, count: int, known: list[Any], stage: int) -> None:
        self.ahead, self._count, self._executor, self._known = (3 * count + 1) // 2, count, executor, Known(known)
        self._names = f"{_SENDER} {os.getpid()} {stage}", uuid.uuid4().hex
        self._large: dict[int, bytes] = {}
        self._small: dict[int, bytes] = {}
        self._sent: Counter[int] = Counter()

    def bundle(self, first: Any) -> int:
        return 1

    def submit(self, jobs: list[Any]) -> Submitted:
        objects: dict[int, bytes] = {}

        def name(value: Any) -> Name | None:
            if (found := self._known.name(value)) is not None:
                number = int(str(found).split()[0])
                objects[number] = self._pickled(number)
            return found

        whole = Request(*self._names, uuid.uuid4().hex, packed(jobs, name), objects)
        self._sent.update(objects.keys() & self._large.keys())
        along = {n: data if self._sent[n] <= 2 * self._count else b"" for n, data in objects.items()}
        future: Future[Any] = self._asked(self._executor.submit, perform, whole._replace(objects=along))
        return Submitted(partial(self._outcomes, future, whole), future.cancel)

    def _pickled(self, number: int) -> bytes:
        if (data := self._large.get(number) or self._small.get(number)) is None:
            _WithoutExecutors(file := io.BytesIO()).dump(self._known.objects[number])
            if len(self._small) > 4096:
                self._small.clear()
            (self._large if file.tell() >= _LARGE else self._small)[number] = data = file.getvalue()
        return data

    def _outcomes(self, future: Future[Any], whole: Request) -> Iterator[Any]:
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
        """It is the user's."""


class _WithoutExecutors(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        return (str, ("threads",)) if isinstance(value, Executor) else super().reducer_override(value)
