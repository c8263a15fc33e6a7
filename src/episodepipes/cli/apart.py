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
    """Give each file with its result, or with None if it ended its process. After a loss, one file goes alone."""
    left, suspect = deque(files), False
    while left:
        files_now = [left[0]] if suspect else list(left)
        count = 1 if len(files_now) == 1 or workers == 0 else workers
        try:
            with source(files_now) | map(
                partial(_work_with_timer, work), workers=count, executor="processes"
            ) as results:
                for result in results:
                    yield left.popleft(), result
        except WorkerError:
            if not (suspect := len(files_now) > 1):
                yield left.popleft(), None


def _work_with_timer(work: Callable[[File], T], file: File) -> T:
    """Do the work, and end the process if a library's call never returns.

    Python handles signals only between calls, so such a call keeps the first timer from setting back the second.
    """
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
