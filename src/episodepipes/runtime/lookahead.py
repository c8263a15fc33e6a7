"""Looking at jobs before their turn, so that waiting on a store overlaps with all else."""

from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from episodepipes.runtime.job import Job


class Upcoming(NamedTuple):
    """What a lookahead made of a job."""

    item: Callable[[], Any]
    """Gives the job, or one with the same value, when its turn comes."""
    load: float = 0.0
    """The job's share of all that may be under way. With none, nothing further is looked at."""
    pace: int = 1
    """How many more jobs may be looked at for each that is passed on."""


Lookahead = Callable[[list[Job]], Upcoming | None]
"""A function that is shown the jobs that make one item. The first is its own stage's, and has that stage's input."""


def look_ahead(items: Generator[Any, None, None], lookaheads: Mapping[int, Lookahead]) -> Generator[Any, None, None]:
    """Give the items in order. `lookaheads` are by the id of their stage. An error waits its turn."""
    coming: deque[Upcoming] = deque()
    load, failure = 0.0, None
    with closing(items):
        try:
            while True:
                pulled = 0
                while failure is None and (not coming or (pulled < coming[0].pace and load < 1)):
                    try:
                        coming.append(_look_at(next(items), lookaheads))
                    except Exception as error:
                        failure = error
                    else:
                        load, pulled = load + coming[-1].load, pulled + 1
                if not coming:
                    break
                load -= coming[0].load
                yield coming.popleft().item()
            if not isinstance(failure, StopIteration):
                assert failure is not None
                raise failure
        finally:
            failure = None  # its traceback holds this frame


def _look_at(item: Any, lookaheads: Mapping[int, Lookahead]) -> Upcoming:
    chain: list[Job] = []
    while type(inner := chain[0].item if chain else item) is Job:
        chain.insert(0, inner)
    lookahead = lookaheads.get(id(chain[0].arguments[0])) if chain and chain[0].arguments else None
    return (lookahead and lookahead(chain)) or Upcoming(lambda: item, pace=0)
