"""The workers of a stage that names none: this thread for small batches, else threads, and processes if those lag.

Processes get only jobs that are wholly the library's own. Such a job can be done twice, so after any failure of theirs
the threads do it again, and the consumer gets the batch, or the error, that it would have got from them.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from time import perf_counter, process_time
from typing import Any

from episodepipes.base.session import Workspace
from episodepipes.base.thread_pool import on_pool_thread, wait_until_idle
from episodepipes.runtime.job import JobResult, Submitted
from episodepipes.runtime.limits import bytes_under_way, find_process_limit
from episodepipes.runtime.processes import Processes
from episodepipes.runtime.threads import Threads, is_light
from episodepipes.tensors.ranks import cpu_share, default_workers

_FEW_CORES = 4  # which threads keep busy, in spite of the GIL
_FORK_SECONDS = 0.015  # that each process costs to start, and so that the consumer must have waited before it pays
_TRIAL_BUNDLES = 24  # so that what only the first batches cost does not decide
_LAGGING = 0.1  # the share of its time that the consumer waits, from which threads do not keep up
_LIGHT_SECONDS = 3e-4  # of a job that costs the consumer as much to send and receive as to do
_FIRST_AHEAD = 3  # bundles, while their size is not known
_ANSWER_SECONDS, _LAST_SECONDS = 60.0, 2.0  # from which a process counts as stuck: at work, and once dismissed
_CHECK_SECONDS = 0.1  # between two looks at whether a stage was changed


@dataclass
class Choice:
    """What a pipe has chosen for a stage, and why. It lasts from epoch to epoch."""

    kind: str = "threads"
    count: int = 0
    reason: str = ""
    final: bool = False
    """Whether processes are ruled out."""
    limit: str = ""
    """Why there are no more processes."""
    batch_bytes: int = 0

    def __str__(self) -> str:
        if not self.count:
            return "none (small batches are made inline)"
        return f"{self.count} {self.kind} ({self.reason})" if self.reason else f"{self.count} {self.kind}"


class ChosenWorkers:
    """A `WorkerPool` that goes over from threads to `processes`, and back if they fail or gain nothing.

    `list_known` gives the objects that processes inherit, and `release` frees the cache of the threads.
    """

    def __init__(
        self,
        choice: Choice,
        workspace: Workspace,
        processes: Processes,
        list_known: Callable[[], list[Any]],
        release: Callable[[], None],
    ) -> None:
        self._choice, self._workspace, self._list_known, self._release = choice, workspace, list_known, release
        self._threads = Threads(default_workers(), workspace, by_default=True)
        self._processes, self._switching = processes, threading.RLock()
        self._turn: object | None = None  # stands for the present set of processes, while there is one
        self._checked, self._heavy = 0.0, 0
        self._start_trial()
        self._due = processes.resting
        choice.kind, choice.count = "threads", self._threads.count
        if cpu_share() <= _FEW_CORES:
            choice.final, choice.reason = True, "on so few cores, they do as well as processes"
        elif not choice.final:
            choice.reason = "they keep up, or the epoch is short"
        self.attend()

    def _start_trial(self) -> None:
        self._bundles, self._waited, self._began, self._light = 0, 0.0, perf_counter(), 0

    @cached_property
    def _room(self) -> int:
        return bytes_under_way()

    @property
    def ahead(self) -> int:
        if self._turn is not None:
            wanted = self._processes.ahead
        else:
            wanted = self._threads.ahead if self._choice.batch_bytes else min(self._threads.ahead, _FIRST_AHEAD)
        return (
            wanted if self._choice.batch_bytes < 2**20 else max(min(wanted, self._room // self._choice.batch_bytes), 2)
        )

    def size_bundle(self, first: Any) -> int:
        return (self._threads if self._turn is None else self._processes).size_bundle(first)

    def submit(self, jobs: list[Any]) -> Submitted:
        self.attend()
        if self._turn is not None and (sent := self._send(jobs)) is not None:
            return sent
        submitted = self._threads.submit(jobs)
        if is_light(jobs):
            self._choice.count = self._bundles = self._heavy = 0
            return submitted
        self._heavy += 1
        if self._heavy == 2:  # one alone may be the end of an epoch of light ones
            self._choice.count = self._threads.count
        return submitted._replace(outcomes=partial(self._await_threads, submitted, jobs))

    # On threads.

    def _await_threads(self, submitted: Submitted, jobs: list[Any]) -> Iterator[JobResult]:
        began, used, outcomes = perf_counter(), process_time(), submitted.outcomes()
        value, _ = first = next(outcomes)
        self._choice.batch_bytes = max(self._choice.batch_bytes, _count_bytes(value), 1)
        if not self._bundles:
            self._start_trial()
        else:  # time in which no core was at work is spent on a disk or a store, and processes would wait alike
            self._waited += min(perf_counter() - began, process_time() - used)
        self._bundles += 1
        if not (self._choice.final or self._due or self._workspace.stopping) and self._turn is None and self._lags():
            self._processes.audit.add(jobs)
            self._due = not self._rule_out_foreign()
        return chain([first], outcomes)

    def _lags(self) -> bool:
        if self._bundles < _TRIAL_BUNDLES or self._waited < _LAGGING * (perf_counter() - self._began):
            return False
        return self._waited >= _FORK_SECONDS * cpu_share()

    def _rule_out_foreign(self) -> bool:
        if (foreign := self._processes.audit.verdict.foreign) is not None:
            self._go_back(f"processes would have only a copy of {foreign}", final=True)
        return foreign is not None

    def attend(self) -> None:
        """Start the processes if they are due. Only the consumer's thread does, as no other may fork."""
        if not self._due or on_pool_thread():
            return
        self._due, processes = False, self._processes
        try:
            if not processes.resume(known := self._list_known()):
                limit = find_process_limit(self._choice.batch_bytes)
                if limit.processes < self._threads.count:
                    self._go_back(limit.cause, final=True)
                    return
                self._fork(limit.processes, known)
                self._choice.limit = limit.cause
        except Exception as error:
            self._go_back(f"processes failed: {error}", final=True)
            return
        processes.set_patience(_ANSWER_SECONDS)
        self._choice.kind, self._choice.count = "processes", processes.count
        self._choice.reason = f"threads did not keep up; {self._choice.limit}"
        self._turn, self._light = object(), 0

    def _fork(self, count: int, known: list[Any]) -> None:
        # A lock that another thread holds during a fork stays held in the child.
        wait_until_idle(1 + 4 * self._threads.count * self._waited / max(self._bundles, 1))
        self._release()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork")  # Python's and JAX's, about threads that no job needs
            self._processes.start(count, known)
        self._processes.set_patience(_ANSWER_SECONDS)
        self._processes.close_files()

    # On processes.

    def _send(self, jobs: list[Any]) -> Submitted | None:
        """None if the jobs must go to threads after all."""
        processes, turn = self._processes, self._turn
        current = processes.admit(jobs)
        if (now := perf_counter()) - self._checked > _CHECK_SECONDS:
            self._checked, current = now, current and not processes.audit.has_changed()
        if self._rule_out_foreign():
            return None
        if not current:
            self._go_back("a stage was changed", final=False)
            return None
        try:
            sent = processes.send(jobs)
        except Exception as error:
            self._go_back(f"processes failed: {error}", final=True)
            return None
        return Submitted(partial(self._await_processes, turn, sent, jobs), partial(_cancel, jobs))

    def _await_processes(self, turn: object, sent: Submitted, jobs: list[Any]) -> Iterator[JobResult]:
        done = 0
        try:
            outcomes = sent.outcomes() if turn is self._turn else ()
            for outcome in outcomes:
                done += 1
                self._choice.batch_bytes = max(self._choice.batch_bytes, _count_bytes(outcome[0]))
                yield outcome
                del outcome
        except Exception as error:
            if self._workspace.stopping:
                raise
            if turn is self._turn:
                self._go_back(f"processes failed: {error}", final=True)
        if jobs[done:]:
            yield from self._threads.submit(jobs[done:]).outcomes()
        elif turn is self._turn:
            self._light = self._light + 1 if self._processes.job_seconds < _LIGHT_SECONDS else 0
            if self._light > self._processes.ahead:
                self._go_back("batches are too small for processes", final=True)

    def _go_back(self, reason: str, *, final: bool) -> None:
        """End any processes, and use threads from now on, or if it is not `final` until they lag again."""
        with self._switching:
            self._turn, self._choice.final = None, final
            self._choice.kind, self._choice.count, self._choice.reason = "threads", self._threads.count, reason
            self._start_trial()
            self.interrupt()
            self._processes.close()

    def interrupt(self) -> None:
        with self._switching:
            self._processes.set_patience(_LAST_SECONDS)
            self._processes.interrupt()

    def close(self) -> None:
        """The processes are the run's to close or keep."""
        self._threads.close()


def _cancel(jobs: list[Any]) -> bool:
    """A bundle that processes have is still received, which frees its memory, but it is not done again."""
    jobs.clear()
    return False


def _count_bytes(value: Any) -> int:
    if isinstance(value, dict | tuple):
        return sum(map(_count_bytes, value.values() if isinstance(value, dict) else value))
    return size if isinstance(size := getattr(value, "nbytes", 0), int) else 0
