"""Work on files whose library can crash or spin when they are damaged, in processes that may be lost."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from episodepipes.base.errors import WorkerError
from episodepipes.pipes.map import map
from episodepipes.pipes.source import source
from episodepipes.storage.file import File

T = TypeVar("T")

_LONGEST_CALL = 20.0  # seconds of CPU within the library


def each_apart(
    work: Callable[[File], T], files: Sequence[File], workers: int | None
) -> Iterator[tuple[File, T | None]]:
    """Each file with its result, or with None if it ended its process. After a loss they go singly, to find which."""
    left, suspect = deque(files), False
    while left:
        some = [left[0]] if suspect else list(left)
        count = 1 if len(some) == 1 or workers == 0 else workers
        try:
            with source(some) | map(partial(_watched, work), workers=count, executor="processes") as results:
                for result in results:
                    yield left.popleft(), result
        except WorkerError:
            if not (suspect := len(some) > 1):
                yield left.popleft(), None


def _watched(work: Callable[[File], T], file: File) -> T:
    """Python handles a signal only between calls, so one that never returns lets the second timer end the process."""
    if not hasattr(signal, "setitimer"):
        return work(file)
    signal.signal(signal.SIGALRM, lambda *_: signal.setitimer(signal.ITIMER_PROF, _LONGEST_CALL))
    signal.setitimer(signal.ITIMER_PROF, _LONGEST_CALL)
    signal.setitimer(signal.ITIMER_REAL, _LONGEST_CALL / 20, _LONGEST_CALL / 20)
    try:
        return work(file)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
