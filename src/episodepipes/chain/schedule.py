"""Which pipe of a `mix` fills each position."""

from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from episodepipes.core.arrays import Ints, grouped
from episodepipes.core.draws import draw

Until = Literal["all", "first", "never"]

ROUND = 256  # positions; saved states depend on it


class Schedule:
    """Which pipe fills a position, with which of its items, in constant time.

    After any whole round, each pipe has given its share to within a few items. Within a round the order is random,
    so that no rank, which takes every W-th position, falls in with a pattern.
    """

    def __init__(self, shares: Sequence[Fraction], key: int, per: int, phases: Sequence[Fraction] | None) -> None:
        """Counts are rounded down, after adding each pipe's phase, in [0, 1), if there are any."""
        self._key, self._per = key, per
        # A pipe's count is its part of what the earlier ones leave. With phases, the smallest come first, as the
        # rounding of a large pipe would swamp them.
        order = sorted(range(len(shares)), key=shares.__getitem__) if phases else range(len(shares))
        self._parts, left = [], sum(shares)
        for number in order:
            above, below = (shares[number] / left).as_integer_ratio()
            self._parts.append((number, above, int(phases[number] * below) if phases else 0, below))
            left -= shares[number]

    def given(self, total: int) -> list[int]:
        """Each pipe's count among so many items. None of the counts ever falls as the total rises."""
        counts = [0] * len(self._parts)
        for number, above, phase, below in self._parts:
            counts[number] = (total * above + phase) // below
            total -= counts[number]
        return counts

    def total_until(self, sizes: Sequence[int | None], until: Until) -> int | None:
        finite = [(number, size) for number, size in enumerate(sizes) if size is not None]
        if until == "never" or not finite:
            return None

        def ended(total: int) -> bool:
            given = self.given(total + (until == "first"))
            if until == "first":
                return any(given[number] > size for number, size in finite)
            return all(given[number] >= size for number, size in finite)

        return bisect_left(range(2**62), True, key=ended)

    def at(self, positions: Ints, total: int | None) -> tuple[Ints, Ints]:
        owners, places = np.empty_like(positions), np.empty_like(positions)
        for number, chosen in grouped(positions // self._per):
            start = number * self._per
            stop = start + self._per if total is None else min(start + self._per, total)
            before = np.array(self.given(start))
            counts = self.given(stop) - before
            turns = np.repeat(np.arange(len(before)), counts)[np.argsort(draw(self._key, np.arange(start, stop)))]
            ranks = np.argsort(np.argsort(turns, kind="stable"))  # of each turn, once they are listed pipe by pipe
            within = positions[chosen] - start
            owners[chosen] = own = turns[within]
            places[chosen] = (before - (counts.cumsum() - counts))[own] + ranks[within]
        return owners, places
