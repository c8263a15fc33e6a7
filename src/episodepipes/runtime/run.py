"""One iteration of a pipe: its workers, and the delivery of finished items in order."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

from episodepipes.base.errors import DataError, DataWarning
from episodepipes.base.memory import Memory
from episodepipes.base.meter import Meter
from episodepipes.base.session import Workspace
from episodepipes.runtime.executors import Borrowed
from episodepipes.runtime.job import METER, Job, Outcome, Submitted, outcomes_of, perform, room
from episodepipes.runtime.lookahead import Lookahead, looked_ahead
from episodepipes.runtime.processes import Processes
from episodepipes.runtime.threads import Threads
from episodepipes.tensors.ranks import default_workers


class Workers(NamedTuple):
    """The workers that a stage asks for."""

    link: int  # the token of the stage's link, which the link fills in
    asked: int | None
    executor: str | Executor

    @property
    def size(self) -> int:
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
        gpu: int | None = None,
    ) -> None:
        self.workspace = Workspace(memory or Memory())
        self.meter = self.workspace.meter = meter or self.workspace.meter
        self.listeners: dict[int, Callable[[Any], None]] = {METER: self.meter.add}
        """By the token of a stage's link: what hears the notes of its jobs."""
        self.lookaheads: dict[int, Lookahead] = {}
        """By a stage's id: what looks at its jobs before their turn."""
        self.at_end: list[Callable[[], None]] = []
        """Checks to make when the epoch is exhausted."""
        self.skipped: dict[str, DataError] = {}
        self.gpu = gpu
        """The consumer's current device, which a bare "cuda" means on whatever thread."""
        self.inline = inline
        """Whether it only peeks, with no workers."""
        self._known: dict[Any, Iterable[Any]] = {}
        self._pools: dict[Workers, Pool] = {}

    def share(self, key: Any, values: Iterable[Any]) -> None:
        """Have worker processes inherit these objects, rather than get them again with every job."""
        self._known[key] = values

    def skip(self, error: DataError) -> None:
        """Report data that was left out on request, once for each message."""
        if str(error) not in self.skipped:
            self.skipped[str(error)] = error
            warnings.warn(f"Skipped {error}", DataWarning, stacklevel=1)

    def deliver(
        self, items: Generator[Any, None, None], workers: Workers | None, *, live: bool, blocking: bool = False
    ) -> Generator[Any, None, None]:
        """The values of `items`, in order. Closes `items`.

        Those that are `live` go to workers singly, and no lookahead looks ahead at those that may be `blocking`.
        """
        if self.lookaheads and not (self.inline or blocking or (workers and isinstance(workers.executor, Executor))):
            items = looked_ahead(items, self.lookaheads)
        with closing(items):
            if (pool := self.pool(workers)) is not None:
                yield from self._all_heard(_ahead(items, pool, live, self.interrupt))
                return
            for item in items:
                if live or room(item) == 1:
                    yield self.perform(item)
                    continue
                bundle, failure = _some(chain([item], items), room)
                yield from self._all_heard(outcomes_of(bundle, partial(perform, workspace=self.workspace)))
                if failure is not None and not isinstance(failure, StopIteration):
                    raise failure

    def _all_heard(self, outcomes: Generator[Outcome, None, None]) -> Generator[Any, None, None]:
        with closing(outcomes):
            while (outcome := self.meter.timed(None, next, outcomes, None)) is not None:
                yield self._heard(*outcome)

    def perform(self, item: Any) -> Any:
        """One item's value, on this thread."""
        return self._heard(*self.meter.timed(None, perform, item, self.workspace)) if type(item) is Job else item

    def pool(self, workers: Workers | None) -> Pool | None:
        """Start the workers, if there are to be any. They serve every pass of the run."""
        if workers is None or self.inline:
            return None
        if workers not in self._pools:
            self._pools[workers] = self._started(workers)
        return self._pools[workers]

    def _started(self, workers: Workers) -> Pool:
        executor = workers.executor
        if isinstance(executor, ThreadPoolExecutor):
            return Threads(workers.size, self.workspace, executor)
        if executor == "threads":
            return Threads(workers.size, self.workspace, by_default=workers.asked is None)
        known = [value for values in self._known.values() for value in values]
        return (
            Processes(workers.size, known)
            if isinstance(executor, str)
            else Borrowed(executor, workers.size, known, workers.link)
        )

    def _heard(self, value: Any, notes: Sequence[tuple[int, Any]]) -> Any:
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
    pending: deque[Submitted] = deque()
    remaining = iter(jobs)
    failure: Exception | None = None
    try:
        while True:
            while failure is None and len(pending) < pool.ahead:
                bundle, failure = _some(remaining, (lambda _: 1) if live else pool.bundle)
                try:
                    pending += [pool.submit(bundle)] if bundle else []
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
        for submitted in [submitted for submitted in pending if not submitted.cancel()]:
            with suppress(Exception):
                deque(submitted.outcomes(), 0)  # frees its shared memory


def _some(jobs: Iterator[Any], count: Callable[[Any], int]) -> tuple[list[Any], Exception | None]:
    """Up to `count(the first)` jobs, and the end or the error that came before, which waits its turn."""
    some = []
    try:
        some.append(next(jobs))
        for _ in range(count(some[0]) - 1):
            some.append(next(jobs))
    except Exception as error:
        return some, error
    return some, None
