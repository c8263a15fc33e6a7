"""One iteration of a pipe: its workers, and the delivery of finished items in order."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, NamedTuple, Self

from episodepipes.core.cpus import default_workers
from episodepipes.core.errors import DataError, DataWarning
from episodepipes.core.executors import Borrowed
from episodepipes.core.job import METER, Job, Workspace
from episodepipes.core.lookahead import Scout, looked_ahead
from episodepipes.core.memory import Memory
from episodepipes.core.meter import Meter
from episodepipes.core.workers import Processes, Threads


class Crew(NamedTuple):
    """The workers that a stage asks for."""

    link: int  # the token of the stage's link, which the link fills in
    asked: int | None
    executor: str | Executor

    @property
    def workers(self) -> int:
        """The default is not fixed when the pipe is built, as a trainer may start the other ranks after that."""
        return self.asked or default_workers()


Pool = Threads | Processes | Borrowed


class Run:
    """Owns all that one iteration starts, until `close`."""

    def __init__(
        self,
        memory: Memory | None = None,
        meter: Meter | None = None,
        *,
        inline: bool = False,
        legacy: bool = False,
        gpu: int | None = None,
    ) -> None:
        self.workspace = Workspace(memory or Memory())
        self.meter = self.workspace.meter = meter or self.workspace.meter
        self.listeners: dict[int, Callable[[Any], None]] = {METER: self.meter.add}
        """By the token of a stage's link: what hears the notes of its jobs."""
        self.scouts: dict[int, Scout] = {}
        """By a stage's id: what looks at its jobs before their turn."""
        self.at_end: list[Callable[[], None]] = []
        """Checks to make when the epoch is exhausted."""
        self.skipped: dict[str, DataError] = {}
        self.legacy = legacy
        """Whether a `mix` is to give the order of release 0.1, for the sake of a state that was saved by it."""
        self.gpu = gpu
        """The consumer's current device, which a bare "cuda" means on whatever thread."""
        self._inline = inline
        self._known: dict[Any, Iterable[Any]] = {}
        self._pools: dict[Crew, Pool] = {}

    def share(self, key: Any, values: Iterable[Any]) -> None:
        """Have worker processes inherit these objects, rather than get them again with every job."""
        self._known[key] = values

    def skip(self, error: DataError) -> None:
        """Report data that was left out on request, once for each message."""
        if str(error) not in self.skipped:
            self.skipped[str(error)] = error
            warnings.warn(f"Skipped {error}", DataWarning, stacklevel=1)

    def deliver(
        self, items: Generator[Any, None, None], crew: Crew | None, *, live: bool, blocking: bool = False
    ) -> Generator[Any, None, None]:
        """The values of `items`, in order. Closes `items`.

        Those that are `live` go to workers singly, and no scout looks ahead at those that may be `blocking`.
        """
        if self.scouts and not (self._inline or blocking or (crew and isinstance(crew.executor, Executor))):
            items = looked_ahead(items, self.scouts)
        with closing(items):
            pool = self.pool(crew)
            if pool is None:
                for item in items:
                    yield self.perform(item)
                return
            with closing(_ahead(items, pool, live, self.interrupt)) as outcomes:
                while (outcome := self.meter.timed(None, next, outcomes, None)) is not None:
                    yield self._heard(*outcome)

    def perform(self, item: Any) -> Any:
        """One item's value, on this thread."""
        return self._heard(*self.meter.timed(None, self.workspace.perform, item)) if type(item) is Job else item

    def pool(self, crew: Crew | None) -> Pool | None:
        """Start the workers, if there are to be any. They serve every pass of the run."""
        if crew is None or self._inline:
            return None
        if crew not in self._pools:
            self._pools[crew] = self._started(crew)
        return self._pools[crew]

    def _started(self, crew: Crew) -> Pool:
        executor = crew.executor
        if isinstance(executor, ThreadPoolExecutor):
            return Threads(crew.workers, self.workspace, executor)
        if executor == "threads":
            return Threads(crew.workers, self.workspace)
        known = [value for values in self._known.values() for value in values]
        return (
            Processes(crew.workers, known)
            if isinstance(executor, str)
            else Borrowed(executor, crew.workers, known, crew.link)
        )

    def _heard(self, value: Any, notes: list[tuple[int, Any]]) -> Any:
        for token, note in notes:
            self.listeners[token](note)
        return value

    def interrupt(self) -> None:
        """Give up the jobs that are under way."""
        self.workspace.stopping = True
        for pool in list(self._pools.values()):
            pool.interrupt()

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()
        self.workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _ahead(jobs: Iterable[Any], pool: Pool, live: bool, interrupt: Callable[[], None]) -> Generator[Any, None, None]:
    """Each job's outcome, with enough bundles of jobs under way that a slow one does not idle the other workers."""
    pending: deque[Future[Any]] = deque()
    remaining = iter(jobs)
    failure: Exception | None = None
    try:
        while True:
            while failure is None and len(pending) < (3 * pool.count + 1) // 2:
                bundle, failure = _some(remaining, 1 if live else pool.bundle)
                try:
                    pending += [pool.submit(bundle)] if bundle else []
                except Exception as error:
                    failure = error
            if not pending:
                break
            yield from pool.outcomes(pending.popleft())
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure
    except KeyboardInterrupt:
        interrupt()  # or the jobs would be waited for
        raise
    finally:
        failure = None  # its traceback holds this frame
        for future in [future for future in pending if not future.cancel()]:
            with suppress(Exception):
                deque(pool.outcomes(future), 0)  # frees its shared memory


def _some(jobs: Iterator[Any], count: int) -> tuple[list[Any], Exception | None]:
    """Up to `count` jobs, and the end or the error that came first, which waits its turn as with no workers."""
    some = []
    try:
        for _ in range(count):
            some.append(next(jobs))
    except Exception as error:
        return some, error
    return some, None
