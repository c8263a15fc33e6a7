"""The values that `update` has written to a buffer and that its folder still lacks."""

from collections import deque
from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints, grouped, ranges
from episodepipes.replay.store import SERIAL, StepStore


class Patch(NamedTuple):
    """The writable keys of some steps of one episode."""

    number: int
    steps: Ints
    values: dict[str, Array]


class _Copied(NamedTuple):
    """The writable keys of steps of any episodes."""

    numbers: Ints
    steps: Ints
    values: dict[str, Array]


class Updates:
    """Turns updates into a queue of patches. The buffer's lock guards all but the front of the queue.

    A learner soon touches every episode, and a file is written whole. So in each period only about as many steps are
    saved again as were added, those that have waited longest first, and their files are written one at a time.
    """

    def __init__(self, store: StepStore, every: int) -> None:
        self._store, self._every = store, every
        self._clock = self._period_began = 1  # counts steps and calls of `update`
        self._left: list[_Copied] = []
        self.queue: deque[Patch] = deque()
        self._queued = self._written = self._overdue = 0  # counts of patches

    def note(self, slots: Ints) -> None:
        store = self._store
        own, _ = store.places(store.pool.arrays[SERIAL][slots])
        store.runs.updated[own[store.runs.updated[own] == 0]] = self._clock

    def keep_leaving(self, own: Ints, steps: Ints) -> None:
        """Copy the values of the updated runs' steps, which are about to leave the buffer."""
        if self._store.rules.writable and (updated := self._store.runs.updated[own] > 0).any():
            self._left.append(self._copy(own[updated], steps[updated]))

    def advance(self, ticks: int) -> None:
        self._clock += ticks
        if self._clock - self._period_began >= (period := max(self._every, self._store.size // 8)):
            self._overdue, self._period_began = self._queued, self._clock
            self._queue_oldest(period)

    def queue_all(self) -> None:
        self._queue_oldest(self._store.size)
        self._overdue = self._queued

    def count_due(self) -> int:
        """How many patches to write now: one, or all that are left from an earlier period."""
        return min(max(self._overdue - self._written, 1), len(self.queue))

    def drop_first(self) -> None:
        self.queue.popleft()
        self._written += 1

    def _queue_oldest(self, least: int) -> None:
        """Queue the steps that have left, and whole runs until they have `least` steps."""
        runs = self._store.runs
        own = runs.here()
        own = own[runs.updated[own] > 0]
        own = own[runs.updated[own].argsort(kind="stable")]
        lengths = runs.stop[own] - runs.start[own]
        chosen = lengths.cumsum() - lengths < least
        own, lengths = own[chosen], lengths[chosen]
        if not len(own) and not self._left:
            return
        parts = [*self._left, self._copy(own.repeat(lengths), ranges(runs.start[own], lengths))]
        steps = np.concatenate([part.steps for part in parts])
        values = {key: np.concatenate([part.values[key] for part in parts]) for key in self._store.rules.writable}
        for number, some in grouped(np.concatenate([part.numbers for part in parts])):
            self.queue.append(Patch(number, steps[some], {key: array[some] for key, array in values.items()}))
            self._queued += 1
        self._left, runs.updated[own] = [], 0

    def _copy(self, own: Ints, steps: Ints) -> _Copied:
        store = self._store
        slots = store.lanes.index.slots[store.runs.row[own] + steps]
        values = {key: store.pool.arrays[key][slots] for key in store.rules.writable}
        return _Copied(store.runs.number[own], steps, values)
