"""The large copies of one batch, made together and on several threads.

A live pipe reads no batch ahead, so its only parallelism is within one. Keys such as an observation and the next have
most of their rows in common, so the copies advance side by side, and the later ones find those in the CPU's cache.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import NamedTuple

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.cpus import default_workers
from episodepipes.core.job import Task

PIECE = 2 * 2**20  # bytes of one copy in one turn
_A_THREAD = 4 * 2**20  # bytes that are worth waking one
_MOST_THREADS = 4


class Copy(NamedTuple):
    """`out[:] = whole[places]`, for a key, with padding in the rows that `zeros` marks."""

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


def make_together(copies: Sequence[Copy], task: Task) -> None:
    began, sizes = perf_counter(), [copy.out.nbytes for copy in copies]
    turns, workers = -(-max(sizes) // PIECE), min(default_workers(), _MOST_THREADS)
    left = iter(range(turns))  # each thread takes the next

    def work() -> None:
        for turn in left:
            for copy in copies:
                copy.make(turn, turns)

    helping = []
    for _ in range(min(workers, sum(sizes) // _A_THREAD) - 1):
        helpers = task.workspace.handles.get("copiers", partial(ThreadPoolExecutor, workers - 1, "episodepipes-copy"))
        helping.append(helpers.submit(work))
    work()
    for helper in helping:
        helper.result()
    seconds_a_byte = (perf_counter() - began) / sum(sizes)
    for copy, size in zip(copies, sizes, strict=True):
        task.totals["key", copy.key] += seconds_a_byte * size
