"""Where the planner finds a table's steps: the rows of all its episodes, in one count."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column
from episodepipes.core.draws import Bits, below, other_than
from episodepipes.core.episode import Episode


class Section(NamedTuple):
    """One of several tables that lie side by side, with what is added to its places and to its rows."""

    table: Any
    first_place: int
    first_row: int


@dataclass(eq=False)
class Addresses:
    """Row 0 stands for padding. By default the episodes lie end to end after it, each with room for a final row."""

    lengths: Ints
    given_origins: Ints | None = None
    whole: Episode | None = None
    """If set, the rows are those of this episode's columns, as in a buffer."""
    shortened: Array | None = None
    """With `whole`: which episodes have lost their last step to `n_step`, and so have a final row in every key."""
    early: Ints | int = 0
    """How many of each episode's first steps must not be read, since a buffer has dropped those before them."""
    sections: tuple[Section, ...] = ()
    """If set, each of these tables has some of the rows, and reads them itself."""

    def __post_init__(self) -> None:
        if self.given_origins is not None:
            self.origins = self.given_origins

    @cached_property
    def origins(self) -> Ints:
        """Each episode's first row. The default ends with the count of all rows."""
        return np.concatenate([[1], 1 + (self.lengths + 1).cumsum()])

    def count_rows(self) -> int:
        return int(self.origins[-1]) if self.whole is None else self.whole.length + 1

    def have_final_rows(self, column: Column, places: Ints) -> Array:
        """Which of these episodes have a final row in a column of `whole`."""
        assert self.whole is not None
        extra = len(column) - self.whole.length
        return np.full(len(places), extra > 0) if self.shortened is None else self.shortened[places] + extra > 0

    @cached_property
    def _goals_before(self) -> Ints:
        return np.concatenate([[0], np.maximum(self.lengths - self.early, 0).cumsum()])

    def draw_others(self, places: Ints, for_episode: Bits, for_step: Bits) -> tuple[Ints, Ints]:
        """For each of these episodes a random step of all others: that step's episode, and its place in it."""
        others = other_than(places, self._goals_before, for_episode)
        early = self.early if isinstance(self.early, int) else self.early[others]
        return others, early + below(for_step, np.maximum(self.lengths[others] - early, 1))
