"""Drawing windows from a table: an episode by its weight, and then a start in it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from episodepipes.base.errors import at_least
from episodepipes.chain.placement import Placement
from episodepipes.chain.view import locate_parts
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.draws import Bits, below, draw, fraction
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows

EpisodeWeights = Literal["windows", "steps", "episodes"] | Sequence[float] | Array | Callable[[Ints], Any]
Start = Callable[[Ints, Callable[[int | Ints], Ints]], Ints]

ANY_START = -(2**62)
"""The least start in an episode that has lost no steps."""


@dataclass(eq=False)
class Offer:
    """The windows of a table that may be drawn.

    No window starts before an episode's `least` start, and none counts on its `unready` last steps.
    """

    table: EpisodeTable
    placement: Placement
    least: Ints | int = ANY_START
    unready: Ints | int = 0

    def __post_init__(self) -> None:
        self.skipped: Ints = np.maximum(self.least - self.placement.first, np.zeros(len(self.table), np.int64))
        """How many first windows of each episode are left out."""
        self.lengths: Ints = np.maximum(self.table.lengths - self.unready - self.skipped, 0)
        """For each episode, the length of a whole one with as many windows."""
        self.counts: Ints = self.placement.count_windows(self.lengths)


class EpisodeLottery:
    """Draws an episode by `weights`, and then a start, uniformly or by the rule `start`."""

    has_window = True

    def __init__(self, offer: Offer, weights: EpisodeWeights, start: Start | None) -> None:
        self._offer, self._start, counts = offer, start, offer.counts
        if isinstance(weights, str):
            given = {"windows": counts, "steps": offer.lengths, "episodes": np.ones_like(counts)}[weights]
        else:
            given = np.asarray(weights(offer.lengths.copy()) if callable(weights) else weights)
        if given.shape != counts.shape:
            raise ValueError(f"weights has shape {list(given.shape)}, but there are {len(counts)} episodes.")
        self.cumulative: Array = np.cumsum(given * (counts > 0), dtype=np.float64)
        if (given < 0).any() or not 0 < self.cumulative[-1] < np.inf:
            raise ValueError("weights must be finite, not negative, and not zero for all episodes that have a window.")
        self.cumulative /= self.cumulative[-1]
        self._skips = bool(offer.skipped.any())

    def draw(self, keys: Bits) -> Windows:
        """Give one window for each key."""
        offer, placement = self._offer, self._offer.placement
        draws = (draw(keys, np.array([turn])) for turn in itertools.count())
        chosen = self.cumulative.searchsorted(fraction(next(draws)), "right")
        if self._start is None:
            starts, room = placement.first + below(next(draws), offer.counts[chosen]), placement.room
        else:
            starts = np.asarray(self._start(offer.lengths[chosen], lambda n: below(next(draws), _check_limit(n))))
            if starts.shape != chosen.shape or starts.dtype.kind not in "iu":
                raise ValueError("start must give one whole number for each length that it is given.")
            starts, room = starts.astype(np.int64), (-1, -1)
        if self._skips:  # a user's rule for starts may hang over by any amount
            starts = np.maximum(starts + offer.skipped[chosen], np.broadcast_to(offer.least, len(offer.table))[chosen])
        return Windows(offer.table, chosen, starts, placement.length, room=room)


class WindowLottery:
    """Draws among all windows, given each episode's `weights` for its own, as `Placement.weigh_windows` gives them."""

    def __init__(self, offer: Offer, weights: Sequence[Array]) -> None:
        self._offer, self._bounds = offer, np.append(0, offer.counts.cumsum())
        parts = zip(weights, offer.skipped.tolist(), offer.counts.tolist(), strict=True)
        offered = [own[skipped : skipped + count] for own, skipped, count in parts]
        self.cumulative: Array = np.concatenate(offered).cumsum(dtype=np.float64)
        self.has_window = bool(self.cumulative[-1:].any())
        if self.has_window:
            self.cumulative /= self.cumulative[-1]

    def draw(self, keys: Bits) -> Windows:
        """Give one window for each key."""
        offer, placement = self._offer, self._offer.placement
        chosen, parts = locate_parts(self._bounds, self.cumulative.searchsorted(fraction(keys), "right"))
        starts = placement.first + offer.skipped[chosen] + parts
        return Windows(offer.table, chosen, starts, placement.length, room=placement.room)


def _check_limit(limit: int | Ints) -> int | Ints:
    at_least(1, n=int(np.min(limit)))
    return limit
