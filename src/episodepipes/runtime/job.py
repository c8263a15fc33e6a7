"""Work that a `Map` has promised and nobody has done yet."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from episodepipes.base.session import Note, Session, Workspace, current_notes

METER = -1  # in place of the token of a link

JobResult = tuple[Any, Sequence[Note]]
"""A job's value, and the notes that its stages left."""


class Merger(Protocol):
    """Does several jobs of one stage in one go."""

    def room(self) -> int:
        """How many jobs are worth doing at once, at present."""

    def merge(self, jobs: list[Any]) -> Iterator[Any]:
        """Do one or more of the jobs, from the first on. Their values are then had for little, and cannot fail."""


class Job(NamedTuple):
    """`function(item, *arguments)`, where the item may be a job in its turn.

    Jobs pass through stages that only move positions, so skipped items cost nothing and workers get whole chains.
    """

    function: Callable[..., Any]
    item: Any
    arguments: tuple[Any, ...] = ()
    seed: int = 0
    """Seeds the global generators of a worker process, which would otherwise all start from the parent's state."""
    merger: Merger | None = None


class Submitted(NamedTuple):
    """A bundle of jobs that workers have been given."""

    outcomes: Callable[[], Iterator[JobResult]]
    """Waits for the jobs, and raises a job's error in its turn."""
    cancel: Callable[[], bool]
    """Says whether the jobs will be left undone. Otherwise `outcomes` must still be called."""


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


def perform(item: Any, workspace: Workspace) -> JobResult:
    """Work out an item's value, in a session of its own."""
    with Session(workspace):
        return force(item), current_notes()


def perform_in_worker(item: Any, workspace: Workspace) -> JobResult:
    """`perform`, in another process than the consumer's, to which the meter's totals go as a note."""
    value, notes = perform(item, workspace)
    return value, [(METER, dict(workspace.meter.totals(clear=True))), *notes]


def innermost_job(item: Any) -> Any:
    """The job of a chain that comes first."""
    while type(item) is Job and type(item.item) is Job:
        item = item.item
    return item


def count_mergeable(item: Any) -> int:
    """How many items, from this one on, are worth doing together."""
    merger = innermost_job(item).merger if type(item) is Job else None
    return 1 if merger is None else merger.room()


def perform_bundle(
    bundle: list[Any], perform: Callable[[Any], JobResult], count: Callable[[Any], int] = count_mergeable
) -> Generator[JobResult, None, None]:
    """Give the outcomes of consecutive items. Up to `count` that can be merged are done at once, the others in turn."""
    left = deque(bundle)
    while left:
        firsts = list(map(innermost_job, islice(left, count(left[0]))))
        if len(firsts) == 1:
            yield perform(left.popleft())
            continue
        try:
            values, notes = perform(Job(firsts[0].merger.merge, firsts))
        except Exception:  # one by one, it comes again from the job that is at fault
            break
        for value in values:
            if type((job := left.popleft()).item) is Job:
                yield _add_notes(notes, *perform(_replace_innermost(job, value)))
            else:
                yield value, notes
            notes = ()
        del values, value  # so that their memory serves the next
    while left:
        yield perform(left.popleft())


def _replace_innermost(job: Job, value: Any) -> Any:
    """The chain with a value in place of its first job."""
    return job._replace(item=_replace_innermost(job.item, value)) if type(job.item) is Job else value


def _add_notes(earlier: Sequence[Note], value: Any, notes: Sequence[Note]) -> JobResult:
    return value, [*earlier, *notes]
