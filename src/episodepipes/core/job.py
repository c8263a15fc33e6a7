"""Work that a `Map` has promised and nobody has done yet, and the place where it gets done."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from episodepipes.core.errors import WorkerError
from episodepipes.core.memory import Memory
from episodepipes.core.meter import Meter, Totals
from episodepipes.core.shared_blocks import SharedBlocks

T = TypeVar("T")
METER = -1  # in place of the token of a link


class Job(NamedTuple):
    """`function(item, *arguments)`, where the item may be a job in its turn.

    Jobs pass through stages that only move positions, so skipped items cost nothing and workers get whole chains.
    """

    function: Callable[..., Any]
    item: Any
    arguments: tuple[Any, ...] = ()
    seed: int = 0
    """For the global generators of a worker process, which would otherwise all start from the parent's state."""


def force(item: Any) -> Any:
    """The value of an item that may be a job."""
    return item.function(force(item.item), *item.arguments) if type(item) is Job else item


def later(function: Callable[[Any], Any], item: Any) -> Any:
    """`function(item)`, left as a job if the item is one."""
    return Job(function, item, (), item.seed) if type(item) is Job else function(item)


def together(items: list[Any]) -> Any:
    """A list of items, as one job if any of them is one."""
    if Job not in map(type, items):
        return items
    return Job(_force_each, items, (), next(item.seed for item in items if type(item) is Job))


def _force_each(items: list[Any]) -> list[Any]:
    return [force(item) for item in items]


class Handles:
    """Things that are costly to open, kept open until `close`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # opening one thing may need another
        self._open: dict[Hashable, Any] = {}
        self._stack = ExitStack()

    def get(self, key: Hashable, opener: Callable[[], AbstractContextManager[T]]) -> T:
        if key not in self._open:
            with self._lock:
                if key not in self._open:
                    self._open[key] = self._stack.enter_context(opener())
        handle: T = self._open[key]
        return handle

    def __len__(self) -> int:
        return len(self._open)

    def close(self) -> None:
        self._open.clear()
        self._stack.close()


class Workspace:
    """What the jobs of one iteration share within one process."""

    def __init__(self, memory: Memory, processes: int = 0, shared: SharedBlocks | None = None) -> None:
        self.processes = processes  # how many workers have a workspace each; 0 in the consumer's process
        self.memory = memory
        self.shared = shared
        self.handles, self.meter = Handles(), Meter()
        self.stopping = False
        """Set when no result is wanted any more, so that jobs give up waiting."""

    def perform(self, item: Any) -> tuple[Any, list[tuple[int, Any]]]:
        """An item's value, and the notes that its stages left."""
        task = Task(self, Handles(), [], defaultdict(float))
        token = current_task.set(task)
        try:
            return force(item), task.notes
        finally:
            current_task.reset(token)
            task.handles.close()
            self.meter.add(task.totals)

    def perform_away(self, item: Any) -> tuple[Any, list[tuple[int, Any]]]:
        """`perform`, in another process than the consumer's, to which the meter's totals go as a note."""
        value, notes = self.perform(item)
        return value, [(METER, dict(self.meter.totals(clear=True))), *notes]

    def close(self) -> None:
        self.stopping = True
        self.handles.close()
        self.memory = Memory()


class Task(NamedTuple):
    """The job being performed on this thread."""

    workspace: Workspace
    handles: Handles
    notes: list[tuple[int, Any]]
    """(The token of a stage's link, a message to its listener.) Listeners hear them in order, whatever the workers."""
    totals: Totals


current_task: ContextVar[Task | None] = ContextVar("current_task", default=None)


def count(name: Hashable, amount: float = 1) -> None:
    """Add to the profile of the pipe whose job this thread performs."""
    if (task := current_task.get()) is not None:
        task.totals[name] += amount


def check_stopping() -> None:
    """To be called while waiting for long, since a thread cannot be interrupted."""
    if (task := current_task.get()) is not None and task.workspace.stopping:
        raise WorkerError("The job was stopped, as its pipe was closed.")


def once_a_job(key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, kept until the job on this thread ends: a parsed file, say, of which several keys are wanted."""
    task = current_task.get()
    return make() if task is None else task.handles.get(key, lambda: nullcontext(make()))
