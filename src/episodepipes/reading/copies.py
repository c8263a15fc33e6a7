"""The large copies of one batch, made together and on several threads.

A live pipe reads no batch ahead, so its only parallelism is within one. Keys such as an observation and the next have
most of their rows in common, so the copies advance side by side, and the later ones find those in the CPU's cache.
"""

from abc import abstractmethod
from functools import partial
from time import perf_counter
from typing import NamedTuple

from episodepipes.base.session import Session, count
from episodepipes.base.thread_pool import ThreadPool
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column
from episodepipes.tensors.ranks import default_workers

_PIECE = 2 * 2**20  # bytes of one copy in one turn
_A_THREAD = 4 * 2**20  # bytes that are worth waking one
_MOST_THREADS = 4


class Located(Column):
    """A column whose steps are scattered over an array in memory."""

    @abstractmethod
    def locate(self, steps: Ints) -> tuple[Array, Ints]:
        """The array, and each step's row in it; or a further axis of rows, which together make the step."""


class _Copy(NamedTuple):
    key: str
    whole: Array
    places: Ints
    out: Array
    zeros: Array | None

    def make(self, turn: int = 0, turns: int = 1) -> None:
        part = slice(len(self.places) * turn // turns, len(self.places) * (turn + 1) // turns)
        self.whole.take(self.places[part], 0, self.out[part], "clip")
        if self.zeros is not None:
            self.out[part][self.zeros[part]] = 0


class Copies:
    def __init__(self) -> None:
        self._waiting: list[_Copy] = []

    def add(self, key: str, whole: Array, places: Ints, out: Array, zeros: Array | None) -> None:
        """Fill `out` with `whole[places]`, and with 0 where `zeros` says: now if it is small, or else in `finish`."""
        copy = _Copy(key, whole, places, out.reshape(len(places), *whole.shape[1:]), zeros)
        if out.nbytes > _PIECE:
            self._waiting.append(copy)
        else:
            copy.make()

    def finish(self, session: Session) -> None:
        if not (copies := self._waiting):
            return
        began, sizes = perf_counter(), [copy.out.nbytes for copy in copies]
        turns, workers = -(-max(sizes) // _PIECE), min(default_workers(), _MOST_THREADS)
        left = iter(range(turns))  # each thread takes the next

        def work() -> None:
            for turn in left:
                for copy in copies:
                    copy.make(turn, turns)

        helping = []
        for _ in range(min(workers, sum(sizes) // _A_THREAD) - 1):
            helpers = session.keep("copiers", partial(ThreadPool, workers - 1, "episodepipes-copy"))
            helping.append(helpers.submit(work))
        work()
        for helper in helping:
            helper.result()
        seconds_a_byte = (perf_counter() - began) / sum(sizes)
        for copy, size in zip(copies, sizes, strict=True):
            count(("key", copy.key), seconds_a_byte * size)
