"""What the later stages of a pipe will read around its windows, which matters where a buffer has dropped steps."""

from typing import NamedTuple

import numpy as np

from episodepipes.chain.link import Place
from episodepipes.chain.lottery import ANY_START
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import count_unreadable
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows


class Demand(NamedTuple):
    reach: int
    """How many steps before a window's first a `Field` reads."""
    other_episodes: bool
    """Whether a goal is drawn from other episodes."""
    shared: bool
    """Whether the rows are put together with those of other sources."""
    finished: bool
    """Whether only episodes that have ended will do."""


def demand_at(place: Place) -> Demand:
    return Demand(
        max(link.traits.reach for link in place.path),
        any(link.traits.other_goals for link in place.path),
        any(link.branches for link in place.path),
        any(link.traits.finished for link in place.path),
    )


def find_least_starts(table: EpisodeTable, place: Place) -> Ints | None:
    """For each episode, the least start of a window that reads no step which a buffer has dropped.

    None if no start is ruled out.
    """
    if not any(link.traits.live for link in place.link.walk()) or not (reach := demand_at(place).reach):
        return None
    of_buffers = table.numbers < -1 if demand_at(place).shared or not place.link.incoming.live else True
    least = np.full(len(table), ANY_START)
    for k in np.flatnonzero((table.first_steps > 0) & of_buffers).tolist():
        if count_unreadable(table[k], reach):
            least[k] = reach
    return least


def list_whole_episodes(table: EpisodeTable, place: Place, length: int) -> tuple[Windows, Ints]:
    """A window of `length` at the first readable step of each episode that has one, and the steps from there on."""
    least = find_least_starts(table, place)
    starts = np.zeros_like(table.lengths) if least is None else np.maximum(least, 0)
    places = np.flatnonzero(table.lengths > starts)
    return Windows(table, places, starts[places], length), (table.lengths - starts)[places]
