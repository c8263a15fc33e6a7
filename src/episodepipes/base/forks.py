"""Keeping objects alive on behalf of forked children, for as long as those run."""

import os
import select
import threading
from typing import NamedTuple


class _Hold(NamedTuple):
    descriptor: int
    """The reading end of a pipe that only the child can write to, and so reaches its end when the child does."""
    objects: list[object]


class ChildHolds:
    """Objects kept for children. Call `before_fork` and `after_fork` around a fork, and `release_ended` often."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holds: list[_Hold] = []
        self._writing_ends: dict[int, int] = {}
        """The other end of each new hold's pipe, by the thread that is forking."""

    def before_fork(self, objects: list[object]) -> None:
        if not objects:
            return
        reading, self._writing_ends[threading.get_ident()] = os.pipe()
        with self._lock:
            self._holds.append(_Hold(reading, objects))

    def after_fork(self) -> None:
        if (writing := self._writing_ends.pop(threading.get_ident(), None)) is not None:
            os.close(writing)

    def release_ended(self) -> None:
        if not self._holds:
            return
        with self._lock:
            poll = select.poll()
            for hold in self._holds:
                poll.register(hold.descriptor, select.POLLIN)
            ended = {descriptor for descriptor, _ in poll.poll(0)}
            self._holds = [hold for hold in self._holds if hold.descriptor not in ended]
            for descriptor in ended:
                os.close(descriptor)
