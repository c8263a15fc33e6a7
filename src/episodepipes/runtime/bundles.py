"""Handing jobs to workers in bundles, and getting their outcomes back in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any, Protocol

from episodepipes.runtime.job import JobResult, Submitted


class WorkerPool(Protocol):
    """Threads, processes, or an executor of the user's."""

    @property
    def ahead(self) -> int:
        """How many bundles to keep under way, so that a slow one does not idle the other workers."""

    def size_bundle(self, first: Any) -> int:
        """How many jobs, from this one on, should go to one worker together."""

    def submit(self, jobs: list[Any]) -> Submitted:
        """Start a bundle of jobs."""

    def interrupt(self) -> None:
        """Give up the jobs that are under way, as far as that can be done."""

    def close(self) -> None:
        """End the workers that the pool started."""


def map_in_order(
    jobs: Iterator[Any], pool: WorkerPool, size_bundle: Callable[[Any], int], interrupt: Callable[[], None]
) -> Generator[JobResult, None, None]:
    """Give each job's outcome in turn. An error in making or sending a job waits for the jobs before it."""
    pending: deque[Submitted] = deque()
    failure: Exception | None = None
    try:
        while True:
            while failure is None and len(pending) < pool.ahead:
                bundle, failure = take_bundle(jobs, size_bundle)
                try:
                    if bundle:
                        pending.append(pool.submit(bundle))
                except Exception as error:
                    failure = error
            if not pending:
                break
            yield from pending.popleft().outcomes()
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure
    except KeyboardInterrupt:
        interrupt()  # or the jobs would be waited for
        raise
    finally:
        failure = None  # its traceback holds this frame
        begun = [submitted for submitted in pending if not submitted.cancel()]
        for submitted in begun:
            with suppress(Exception):
                deque(submitted.outcomes(), 0)  # frees its shared memory


def take_bundle(jobs: Iterator[Any], size_bundle: Callable[[Any], int]) -> tuple[list[Any], Exception | None]:
    """Take up to `size_bundle(first job)` jobs. With them comes the `StopIteration` or error that cut them short."""
    bundle = []
    try:
        bundle.append(next(jobs))
        for _ in range(size_bundle(bundle[0]) - 1):
            bundle.append(next(jobs))
    except Exception as error:
        return bundle, error
    return bundle, None
