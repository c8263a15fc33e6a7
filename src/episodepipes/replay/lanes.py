"""Which slots hold each environment's steps, in order. Each environment has a lane, which is a stretch of rows.

    rows    1  2  3  4  5  6  7      two episodes of one lane, each followed by its final row
    slots   a0 a1 a2 a3 b0 b1 b2
    walk    1  2  3  5  6            the rows of its steps alone, for `concat`

A lane only grows at its end. When one is full, all move to a new index, and snapshots keep the old.
"""

from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Ints, ranges

HISTORY = 16  # rows kept from before the oldest step, for its frame stack
LANES = 2**48
"""Added to an environment's number, the number of the one episode that `concat` makes of its steps."""
EXTENDED = 2**47  # the environment that `extend` adds to


class LaneIndex(NamedTuple):
    """The slot of each row, and the row of each place in the walk. Row 0 is no lane's, and has slot 0."""

    slots: Ints
    walk: Ints


class Lanes:
    """Each array has an entry for each lane. A step's position counts all earlier steps of its lane."""

    env: Ints
    run: Ints
    """The episode that is open, or -1."""
    row: Ints
    """The row of the next step, which holds the last step's following values."""
    limit: Ints
    oldest: Ints
    end: Ints
    """The positions from `oldest` to `end` are in the buffer."""
    shift: Ints
    """From a position to its place in `walk`."""
    first: Ints
    """The position of the lane's first step that was ever here: 0, unless it was restored without its beginning."""
    headless: Ints
    """Whether that step was not the first of its episode."""
    misfits: Ints
    last_misfit: Ints
    """How many steps in a row did not start from where the one before led, and the position of the last of them."""

    def __init__(self) -> None:
        self.index = LaneIndex(np.zeros(3, np.int64), np.zeros(3, np.int64))
        self.moves = 0
        self.by_env: dict[int, int] = {}
        self._hold(np.zeros((11, 0), np.int64))

    def _hold(self, table: Ints) -> None:
        self._table = table
        self.env, self.run, self.row, self.limit, self.oldest, self.end, self.shift = table[:7]
        self.first, self.headless, self.misfits, self.last_misfit = table[7:]

    def of(self, envs: range | list[int]) -> Ints:
        """The lanes of these environments, which are added if need be."""
        if new := [env for env in envs if env not in self.by_env]:
            added = np.zeros((len(self._table), len(new)), np.int64)
            added[0], added[1] = new, -1
            self._hold(np.hstack([self._table, added]))
            self.by_env.update(zip(new, range(len(self.by_env), len(self.env)), strict=True))
        return np.array([self.by_env[env] for env in envs], np.int64)

    def skip(self, lanes: Ints, steps: int) -> None:
        """Count so many steps as gone from lanes that have had none here."""
        self.shift[lanes] += self.end[lanes] - steps
        self.first[lanes] = self.oldest[lanes] = self.end[lanes] = steps

    def kept(self) -> tuple[Ints, Ints]:
        """The first row that each lane needs, and how many."""
        oldest = np.where(self.oldest < self.end, self.index.walk.take(self.oldest + self.shift, mode="clip"), self.row)
        first = np.maximum(oldest - HISTORY, 0)
        return first, self.row + 1 - first

    def move(self, rows: int) -> Ints:
        """Give every lane room for at least so many more rows, and half of what it has. Gives how far each moved."""
        first, held = self.kept()
        full = self.row + rows >= self.limit
        sizes = held * 3 // 2 + 32 + full * (rows + held.sum() // (4 * max(full.sum(), 1)))
        starts = 1 + sizes.cumsum() - sizes
        moved: Ints = starts - first
        steps = self.end - self.oldest
        index = LaneIndex(*np.zeros((2, sizes.sum() + 3), np.int64))
        index.slots[ranges(starts, held)] = self.index.slots[ranges(first, held)]
        walked = self.index.walk[ranges(self.oldest + self.shift, steps)]
        index.walk[ranges(starts, steps)] = walked + moved.repeat(steps)
        self.index, self.limit[:], self.shift[:] = index, starts + sizes, starts - self.oldest
        self.row += moved
        self.moves += 1
        return moved

    def rows_at(self, numbers: Ints, positions: Ints) -> Ints:
        """The rows of the steps that `concat` names so, or 0 for those that are not here."""
        lanes = find_places(numbers - LANES, self.env, self.env.argsort())
        here = (lanes >= 0) & (self.oldest[lanes] <= positions) & (positions < self.end[lanes])
        rows: Ints = self.index.walk[np.where(here, positions + self.shift[lanes], 0)]
        return rows


def find_places(wanted: Ints, among: Ints, order: Ints) -> Ints:
    """Where each wanted number is `among` others, or -1. `order` sorts `among`, which is not empty."""
    places = order.take(among.searchsorted(wanted, sorter=order), mode="clip")
    return np.where(among[places] == wanted, places, -1)
