"""What keeps the slots of a snapshot from being used again."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

import numpy as np

from episodepipes.core.arrays import Ints, ranges
from episodepipes.core.column import ArrayColumn, Column
from episodepipes.core.rows import Rows
from episodepipes.replay.lanes import HISTORY, LaneIndex


class Pins:
    """The pins of one store that are alive."""

    def __init__(self) -> None:
        self._alive: WeakSet[Pin] = WeakSet()
        self._lock = threading.Lock()

    def add(self, pin: "Pin") -> None:
        with self._lock:
            self._alive.add(pin)

    def slots(self) -> Iterator[Ints]:
        """The slots that the pins hold."""
        by_index = defaultdict(list)
        with self._lock:
            for pin in self._alive:
                by_index[id(pin.index)].append(pin)
        for pins in by_index.values():
            firsts, stops = np.hstack([pin.rows() for pin in pins])
            order = firsts.argsort()
            stops = np.maximum.accumulate(stops[order])
            firsts = np.maximum(firsts[order], np.append(0, stops[:-1]))  # as many overlap
            yield pins[0].index.slots[ranges(firsts, stops - firsts)]


class Pin:
    """Holds `lengths` steps from each of `origins` for as long as it lives. Those are rows, or places in the walk."""

    def __init__(self, pins: Pins, index: LaneIndex, walked: bool, origins: Ints, lengths: Ints) -> None:
        self.index, self.walked, self._pins, self._origins, self._lengths = index, walked, pins, origins, lengths
        pins.add(self)

    def rows(self) -> Ints:
        """Where each stretch starts and stops."""
        first, last = self._origins, self._origins + self._lengths - 1
        if self.walked:
            first, last = np.maximum(self.index.walk[first] - HISTORY, 0), self.index.walk[last]
        return np.stack([first, last + 2])


class PinnedRows(Rows):
    """Rows of a buffer that stay as they are for as long as the view lives. Another process gets a copy of them."""

    def __init__(self, base: Column, rows: range, pin: Pin) -> None:
        super().__init__(base, rows)
        self._pin = pin

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayColumn, (self[:],)
