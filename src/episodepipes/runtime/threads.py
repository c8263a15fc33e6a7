"""Threads that perform jobs."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter, thread_time
from typing import Any

from episodepipes.base.meter import CPU, JOBS
from episodepipes.base.session import Workspace
from episodepipes.base.thread_pool import PendingCall, ThreadPool
from episodepipes.runtime.job import Job, JobResult, Submitted, count_mergeable, perform, perform_bundle

_LIGHT = 16  # jobs that merge into one, from which each costs less than the GIL does in handing it over


def is_light(jobs: list[Any]) -> bool:
    """Whether a bundle is best done by the thread that wants it."""
    return len(jobs) >= _LIGHT and type(jobs[0].item) is not Job


class Threads:
    """A `WorkerPool` of threads. If there are threads only `by_default`, light jobs stay on the consumer's."""

    def __init__(
        self, count: int, workspace: Workspace, borrowed: ThreadPoolExecutor | None = None, *, by_default: bool = False
    ) -> None:
        self.count, self.ahead = count, (3 * count + 1) // 2
        self._workspace, self._by_default = workspace, by_default
        self._pool = borrowed or ThreadPool(count, "episodepipes")

    def size_bundle(self, first: Any) -> int:
        return count_mergeable(first)

    def submit(self, jobs: list[Any]) -> Submitted:
        outcomes = perform_bundle(jobs, partial(perform, workspace=self._workspace))
        if self._by_default and is_light(jobs):
            return Submitted(lambda: outcomes, lambda: True)
        done: deque[JobResult] = deque()
        task = self._pool.submit(self._perform, outcomes, done)
        return Submitted(partial(_await_outcomes, task, done), task.cancel)

    def _perform(self, outcomes: Iterator[JobResult], done: deque[JobResult]) -> None:
        """Perform a bundle. Of its time, most that is not spent on a CPU is spent waiting for the GIL."""
        began, used = perf_counter(), thread_time()
        done.extend(outcomes)
        self._workspace.meter.add({JOBS: perf_counter() - began, CPU: thread_time() - used})

    def interrupt(self) -> None:
        """A thread cannot be interrupted, so its job is waited for."""

    def close(self) -> None:
        if isinstance(self._pool, ThreadPool):
            self._pool.close()


def _await_outcomes(task: PendingCall[None] | Future[None], done: deque[JobResult]) -> Iterator[JobResult]:
    task.exception()
    while done:
        yield done.popleft()
    task.result()
