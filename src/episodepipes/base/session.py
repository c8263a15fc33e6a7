"""What the job on this thread has open, and what it shares with the other jobs of its worker."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeVar

from episodepipes.base.errors import WorkerError
from episodepipes.base.memory import Memory
from episodepipes.base.meter import READ, Meter, Totals

T = TypeVar("T")
Note = tuple[int, Any]
"""The token of a stage's link, and a message to its listener. Notes arrive in order, whatever the workers."""


class Handles:
    """Things that are costly to open, kept open until `close`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # opening one thing may need another
        self._open: dict[Hashable, Any] = {}
        self._stack: ExitStack | None = None  # most jobs open nothing

    def get(self, key: Hashable, opener: Callable[[], AbstractContextManager[T]]) -> T:
        if key not in self._open:
            with self._lock:
                if key not in self._open:
                    self._stack = self._stack or ExitStack()
                    self._open[key] = self._stack.enter_context(opener())
        handle: T = self._open[key]
        return handle

    def close(self) -> None:
        self._open.clear()
        if self._stack is not None:
            self._stack.close()


class Workspace:
    """What the jobs of one iteration share within one process."""

    def __init__(self, memory: Memory, processes: int = 0, shared: int | None = None) -> None:
        self.memory, self.handles, self.meter = memory, Handles(), Meter()
        self.processes = processes
        """How many workers have a workspace each; 0 in the consumer's process."""
        self.shared = shared
        """The descriptor of a file in memory that those workers share."""
        self.tables: dict[int, int] = {}
        """By its id, the number that all those workers have for each table that they inherited."""
        self.stopping = False
        """Set when no result is wanted any more, so that jobs give up waiting."""

    def close(self) -> None:
        self.stopping = True
        self.handles.close()
        self.memory = Memory()


class Session:
    """Where a format keeps what is costly to open or parse, since a column holds no handles.

    A job is the making of one batch, or the opening of one file. Outside a pipe, a session lasts for one read.
    """

    def __init__(self, workspace: Workspace | None = None) -> None:
        self._workspace, self._held = workspace, Handles()
        self._totals: Totals = defaultdict(float)

    @staticmethod
    def current() -> "AbstractContextManager[Session]":
        """The session of the job on this thread, or else a new one, for code that is not given any."""
        return Session() if (job := _current.get()) is None else nullcontext(job.session)

    @property
    def in_pipe(self) -> bool:
        return self._workspace is not None

    def keep(self, key: Hashable, open: Callable[[], AbstractContextManager[T]]) -> T:
        """`with open()`, entered once and left when the iteration ends. All threads of this process share it."""
        return (self._held if self._workspace is None else self._workspace.handles).get(key, open)

    def hold(self, key: Hashable, open: Callable[[], AbstractContextManager[T]]) -> T:
        """`with open()`, entered once and left when this job ends. No other thread sees it."""
        return self._held.get(key, open)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, remembered until this job ends: a parsed file, say, of which several keys are wanted."""
        return self._held.get(key, lambda: nullcontext(make()))

    def count_read(self, size: int) -> None:
        """Add to the pipe's profile the bytes that were read other than through `File.open`."""
        self._totals[READ] += size

    def __enter__(self) -> Self:
        self._outer = _current.set(_Current(self, self._workspace, self._totals, []))
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._outer)
        self._held.close()
        if self._workspace is not None:
            self._workspace.meter.add(self._totals)


class _Current(NamedTuple):
    """What the library keeps beside the session that a thread has entered."""

    session: Session
    workspace: Workspace | None
    totals: Totals
    notes: list[Note]


_current: ContextVar[_Current | None] = ContextVar("session", default=None)


def current_session() -> Session:
    """The session that this thread has entered. It must have one."""
    job = _current.get()
    assert job is not None
    return job.session


def current_workspace() -> Workspace | None:
    """The workspace of the job on this thread, or None outside a pipe."""
    return None if (job := _current.get()) is None else job.workspace


def count(name: Hashable, amount: float = 1) -> None:
    """Add to the profile of the pipe whose job this thread performs."""
    if (job := _current.get()) is not None:
        job.totals[name] += amount


def current_totals() -> Totals:
    """The totals of the job on this thread, for code that has many to add to."""
    return defaultdict(float) if (job := _current.get()) is None else job.totals


def leave_note(token: int, message: Any) -> None:
    """Have the listener of a stage's link get a message when this thread's job is delivered."""
    if (job := _current.get()) is not None:
        job.notes.append((token, message))


def current_notes() -> list[Note]:
    """The notes that the job on this thread has left."""
    return [] if (job := _current.get()) is None else job.notes


def check_stopping() -> None:
    """Raise if the pipe was closed. Call this during a long wait, since a thread cannot be interrupted."""
    if (workspace := current_workspace()) is not None and workspace.stopping:
        raise WorkerError("The job was stopped, as its pipe was closed.")
