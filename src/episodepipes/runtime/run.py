"""One iteration of a pipe: its workers, and the delivery of finished items in order."""

import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

from episodepipes.base.errors import DataError, DataWarning
from episodepipes.base.memory import Memory
from episodepipes.base.meter import Meter
from episodepipes.base.session import Note, Workspace
from episodepipes.runtime.bundles import WorkerPool, map_in_order, take_bundle
from episodepipes.runtime.choice import Choice, ChosenWorkers
from episodepipes.runtime.executors import BorrowedExecutor
from episodepipes.runtime.job import METER, Job, JobResult, count_mergeable, innermost_job, perform, perform_bundle
from episodepipes.runtime.lookahead import Lookahead, look_ahead
from episodepipes.runtime.processes import Processes
from episodepipes.runtime.threads import Threads
from episodepipes.tensors.ranks import default_workers


class Workers(NamedTuple):
    """The workers that a stage asks for."""

    link: int  # the token of the stage's link, which the link fills in
    asked: int | None
    executor: str | Executor
    chosen: bool = False
    """Whether the stage named neither, so that the pipe may go over from threads to processes."""

    @property
    def size(self) -> int:
        """The number of workers. The default is not fixed early, as a trainer may yet start other ranks."""
        return self.asked or default_workers()


Resting = dict[Workers, Processes]
"""What a pipe keeps of its worker processes from one epoch to the next."""


class Run:
    """The owner of all that one iteration starts, until `close`.

    It takes over the `resting` processes, and leaves its own there if it comes to its `finish`.
    """

    def __init__(
        self,
        memory: Memory | None = None,
        meter: Meter | None = None,
        *,
        inline: bool = False,
        gpu: int | None = None,
        resting: Resting | None = None,
    ) -> None:
        self.workspace = Workspace(memory or Memory())
        self.meter = self.workspace.meter = meter or self.workspace.meter
        self.listeners: dict[int, Callable[[Any], None]] = {METER: self.meter.add}
        """By the token of a stage's link: what takes the notes of its jobs."""
        self.lookaheads: dict[int, Lookahead] = {}
        """By a stage's id: what looks at its jobs before their turn."""
        self.at_end: list[Callable[[], None]] = []
        """Checks to make when the epoch is exhausted."""
        self.skipped: dict[str, DataError] = {}
        self.gpu = gpu
        """The consumer's current device, which a bare "cuda" means on whatever thread."""
        self.inline = inline
        """Whether the run only peeks, with no workers."""
        self.choices: dict[int, Choice] = {}
        """By the token of a link that leaves its workers to the pipe."""
        self.release_caches: Callable[[], None] = lambda: None
        self._known: dict[Any, Iterable[Any]] = {}
        self._pools: dict[Workers, WorkerPool] = {}
        self._chosen: list[ChosenWorkers] = []
        self._resting, self._finished = resting, False
        self._processes: Resting = {}
        while resting:
            self._processes.update([resting.popitem()])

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
        """Give the values of `items` in order, and close `items`.

        Items that are `live` go to workers singly, and no lookahead sees items that may be `blocking`.
        """
        if self.lookaheads and not (self.inline or blocking or (workers and isinstance(workers.executor, Executor))):
            items = look_ahead(items, self.lookaheads)
        with closing(items):
            if (pool := self.pool(workers)) is not None:
                size_bundle = (lambda _: 1) if live else pool.size_bundle
                yield from self._unwrap_outcomes(map_in_order(items, pool, size_bundle, self.interrupt))
                return
            for item in items:
                if live or count_mergeable(item) == 1:
                    yield self.perform(item)
                    continue
                bundle, failure = take_bundle(chain([item], items), count_mergeable)
                yield from self._unwrap_outcomes(perform_bundle(bundle, partial(perform, workspace=self.workspace)))
                if failure is not None and not isinstance(failure, StopIteration):
                    raise failure

    def _unwrap_outcomes(self, outcomes: Generator[JobResult, None, None]) -> Generator[Any, None, None]:
        with closing(outcomes):
            while (outcome := self.meter.timed(None, next, outcomes, None)) is not None:
                yield self._report_notes(*outcome)

    def perform(self, item: Any) -> Any:
        """Work out one item's value on this thread."""
        return self._report_notes(*self.meter.timed(None, perform, item, self.workspace)) if type(item) is Job else item

    def perform_together(self, items: list[Any]) -> list[Any]:
        """Work out the items' values on this thread, in one go if their stage can merge them."""

        def count(item: Any) -> int:
            return len(items) if type(item) is Job and innermost_job(item).merger else 1

        return list(self._unwrap_outcomes(perform_bundle(items, partial(perform, workspace=self.workspace), count)))

    def pool(self, workers: Workers | None) -> WorkerPool | None:
        """Start the workers, if there are to be any. They serve every pass of the run."""
        if workers is None or self.inline:
            return None
        if workers not in self._pools:
            self._pools[workers] = self._start_pool(workers)
        return self._pools[workers]

    def _start_pool(self, workers: Workers) -> WorkerPool:
        executor = workers.executor
        if isinstance(executor, ThreadPoolExecutor):
            return Threads(workers.size, self.workspace, executor)
        if not isinstance(executor, str):
            return BorrowedExecutor(executor, workers.size, self._list_known(), workers.link)
        if executor == "threads" and not workers.chosen:
            return Threads(workers.size, self.workspace, by_default=workers.asked is None)
        if (processes := self._processes.get(workers)) is None:
            processes = self._processes[workers] = Processes(lasts=self._resting is not None)
        if workers.chosen:
            choice = self.choices.setdefault(workers.link, Choice())
            self._chosen.append(ChosenWorkers(choice, self.workspace, processes, self._list_known, self.release_caches))
            return self._chosen[-1]
        if not processes.resume(known := self._list_known()):
            processes.start(workers.size, known)
        return processes

    def _list_known(self) -> list[Any]:
        return [value for values in list(self._known.values()) for value in values]

    def attend(self) -> None:
        """Do what only the consumer's thread may, if this is it. For a stage that reads ahead on another."""
        for pool in self._chosen:
            pool.attend()

    def _report_notes(self, value: Any, notes: Sequence[Note]) -> Any:
        for token, note in notes:
            self.listeners[token](note)
        return value

    def interrupt(self) -> None:
        """Give up the jobs that are under way."""
        self.workspace.stopping = True
        for pool in list(self._pools.values()):
            pool.interrupt()

    def finish(self) -> None:
        """Note that all items were delivered. Jobs that were read ahead are given up, unless that ends processes."""
        self._finished = self.workspace.stopping = True
        for workers, pool in list(self._pools.items()):
            if workers not in self._processes or not self._processes[workers].reusable:
                pool.interrupt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._finished &= kind in (None, GeneratorExit)
        self.close()

    def close(self) -> None:
        resting, self._resting = self._resting, None  # a run is in cycles, and must not keep them from ending
        with ExitStack() as ending:
            ending.callback(self.workspace.close)
            while self._processes:
                workers, processes = self._processes.popitem()
                keep = self._finished and workers in self._pools
                ending.callback(_rest_or_close, processes, workers, resting if keep else None)
            while self._pools:
                if not isinstance(pool := self._pools.popitem()[1], Processes):
                    ending.callback(pool.close)
            self._chosen.clear()


def _rest_or_close(processes: Processes, workers: Workers, resting: Resting | None) -> None:
    with ExitStack() as unless_kept:
        unless_kept.callback(processes.close)
        if resting is not None and processes.rest():
            resting[workers] = processes
            unless_kept.pop_all()
