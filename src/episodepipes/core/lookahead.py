"""Looking at jobs before their turn, so that waiting on a store overlaps with all else."""

from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from episodepipes.core.job import Job


class Lead(NamedTuple):
    """What a scout made of a job."""

    item: Callable[[], Any]
    """Gives the job, or one with the same value, when its turn comes."""
    load: float = 0.0
    """The share that it takes of all that may be under way. With none, nothing further is looked at."""
    pace: int = 1
    """How many more may be looked at for each that is passed on."""


Scout = Callable[[list[Job]], Lead | None]
"""Is shown the jobs that make one item, innermost first. The innermost is its stage's, and has its input."""


def looked_ahead(items: Generator[Any, None, None], scouts: Mapping[int, Scout]) -> Generator[Any, None, None]:
    """The items, in order. `scouts` are by the id of their stage. An error waits its turn."""
    leads: deque[Lead] = deque()
    load, failure = 0.0, None
    with closing(items):
        try:
            while True:
                pulled = 0
                while failure is None and (not leads or (pulled < leads[0].pace and load < 1)):
                    try:
                        leads.append(_lead(next(items), scouts))
                    except Exception as error:
                        failure = error
                    else:
                        load, pulled = load + leads[-1].load, pulled + 1
                if not leads:
                    break
                load -= leads[0].load
                yield leads.popleft().item()
            if not isinstance(failure, StopIteration):
                assert failure is not None
                raise failure
        finally:
            failure = None  # its traceback holds this frame


def _lead(item: Any, scouts: Mapping[int, Scout]) -> Lead:
    chain: list[Job] = []
    while type(inner := chain[0].item if chain else item) is Job:
        chain.insert(0, inner)
    scout = scouts.get(id(chain[0].arguments[0])) if chain and chain[0].arguments else None
    return (scout and scout(chain)) or Lead(lambda: item, pace=0)
