"""The memory of a buffer: one array for each key, in which all keys of a step have the same slot.

So one `take` copies a whole batch. A loop over its rows would need the GIL back after each copy, and stall whenever
another thread runs Python. A slot is not written again while anything refers to it, so reading takes no lock.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout

_SPARE_BYTES = 16 * 2**20  # that are worth having free, for the sake of fewer sweeps


class SlotPool:
    """The arrays of a buffer's keys. Slot 0 holds zeros. A sweep finds free slots when there are too few."""

    def __init__(self, layouts: Mapping[str, Layout], capacity: int) -> None:
        self.arrays: dict[str, Array] = {key: np.zeros((1, *shape), dtype) for key, (shape, dtype) in layouts.items()}
        self.size = self.room = 1
        """How many slots were ever offered. Those beyond take no memory, as nothing has touched them."""
        self._full, self._slot_bytes = capacity * 5 // 4 + 64, sum(layout.nbytes for layout in layouts.values())
        self._free, self._taken = np.empty(0, np.int64), 0

    def make_room(self, count: int, in_use: Callable[[], Iterable[Ints]]) -> None:
        if self._taken + count <= len(self._free):
            return
        unused = np.ones(self.size, bool)
        unused[0] = False
        for slots in in_use():
            unused[slots] = False
        free = np.flatnonzero(unused)
        spare = max(self.size // 32, min(self.size // 2, _SPARE_BYTES // self._slot_bytes))
        size = self.size + max(count + spare - len(free), 0)
        if size > self.room:
            self._grow(size)
        self._free, self._taken, self.size = np.append(free, np.arange(self.size, size)), 0, size

    def _grow(self, least: int) -> None:
        """Enlarge the arrays in large strides, so that little is copied and the old arrays are small beside the new."""
        room = next((room for room in (self._full // 64, self._full // 8, self._full) if room >= least), least * 3 // 2)
        try:
            self._move(room)
        except MemoryError:  # a capacity may be far more than will ever be used
            self._move(least * 9 // 8)

    def _move(self, room: int) -> None:
        for key, old in list(self.arrays.items()):
            larger = np.empty((room, *old.shape[1:]), old.dtype)
            larger[: self.size] = old[: self.size]
            self.arrays[key] = larger
        self.room = room

    def take(self, count: int | None) -> Ints:
        """Take slots for which room was made. A count of None gives one slot, with no axis."""
        first = self._taken
        self._taken += 1 if count is None else count
        return self._free[first if count is None else slice(first, self._taken)]
