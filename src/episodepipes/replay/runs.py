"""A buffer's episodes, as arrays, in the order in which they began."""

import numpy as np

from episodepipes.core.arrays import Ints
from episodepipes.replay.lanes import find_places


class EpisodeRuns:
    """Each array has an entry, a run, for each episode. Of the `count` in use, some have left the buffer."""

    number: Ints
    row: Ints
    position: Ints
    """The row and the position that the episode's step 0 has, or would have, in its lane."""
    start: Ints
    stop: Ints
    """The steps from `start` to `stop` are in the buffer."""
    open: Ints
    lane: Ints
    origin: Ints
    """The episode's first step that was ever here: 0, unless it came without its beginning."""
    saved: Ints
    """How many of the episode's steps are on disk."""
    part: Ints
    """The first step of the episode's latest file."""
    updated: Ints
    """When `update` first changed the episode since it was saved, by the saver's count, or 0."""

    def __init__(self) -> None:
        self.count = 0
        self._hold(np.zeros((11, 0), np.int64))

    def _hold(self, table: Ints) -> None:
        self._table, self.spans = table, table[:5]
        self.number, self.row, self.start, self.stop, self.open = self.spans
        self.position, self.lane, self.origin, self.saved, self.part, self.updated = table[5:]
        self._by_number: Ints = np.empty(0, np.int64)

    def begin(self, numbers: Ints, lanes: Ints, rows: Ints, positions: Ints, origin: int) -> Ints:
        """Open episodes whose next step is `origin`, at these rows and positions."""
        new = slice(self.count, self.count + len(numbers))
        self.number[new], self.lane[new], self.open[new] = numbers, lanes, True
        self.row[new], self.position[new] = rows - origin, positions - origin
        self.origin[new] = self.start[new] = self.stop[new] = self.saved[new] = self.part[new] = origin
        self.count = new.stop
        return np.arange(new.start, new.stop)

    def here(self) -> Ints:
        """The runs with a step in the buffer."""
        return np.flatnonzero(self.start[: self.count] < self.stop[: self.count])

    def compact(self, room: int) -> Ints:
        """Forget the runs that have left, and make room for as many again and `room` more. Gives the new places."""
        stays = ((self.start < self.stop) | (self.open > 0))[: self.count]
        count = int(stays.sum())
        table = np.zeros((len(self._table), 2 * count + room), np.int64)
        table[:, :count] = self._table[:, : self.count][:, stays]
        self._hold(table)
        self.count = count
        return np.append(stays.cumsum() - 1, -1)  # so that -1 stays -1

    def rows_at(self, numbers: Ints, steps: Ints) -> Ints:
        """The rows of these steps of these episodes, or 0 for those that are not here."""
        known = self.number[: self.count]
        if len(self._by_number) != self.count:
            self._by_number = known.argsort(kind="stable")  # which takes no time for what is sorted already
        runs = find_places(numbers, known, self._by_number)
        here = (runs >= 0) & (self.start[runs] <= steps) & (steps < self.stop[runs])
        return np.where(here, self.row[runs] + steps, 0)
