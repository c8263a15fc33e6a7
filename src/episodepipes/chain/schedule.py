"""Which pipe of a `mix` fills each position."""

from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from episodepipes.core.arrays import Array, Ints, ranges
from episodepipes.core.draws import draw

Until = Literal["all", "first", "never"]

ROUND = 256  # positions; saved states depend on it
_MOST_POSITIONS = 2**15  # of the rounds that are drawn together; on many ranks, each position lies in another round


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

    def count_shares(self, total: Any) -> list[Any]:
        """Each pipe's count among so many items, which may be an array. No count ever falls as the total rises."""
        counts = [0] * len(self._parts)
        for number, above, phase, below in self._parts:
            counts[number] = (total * above + phase) // below
            total = total - counts[number]
        return counts

    def total_until(self, sizes: Sequence[int | None], until: Until) -> int | None:
        finite = [(number, size) for number, size in enumerate(sizes) if size is not None]
        if until == "never" or not finite:
            return None

        def has_ended(total: int) -> bool:
            given = self.count_shares(total + 1 if until == "first" else total)
            if until == "first":
                return any(given[number] > size for number, size in finite)
            return all(given[number] >= size for number, size in finite)

        return bisect_left(range(2**62), True, key=has_ended)

    def at(self, positions: Ints, total: int | None) -> tuple[Ints, Ints]:
        """Each position's pipe, and its place among that pipe's items."""
        owners, places = np.empty_like(positions), np.empty_like(positions)
        rounds, columns = np.divmod(positions, self._per)
        numbers, rows = np.unique(rounds, return_inverse=True)
        at_once = max(_MOST_POSITIONS // max(self._per, len(self._parts)), 1)
        for first in range(0, len(numbers), at_once):
            chosen = np.flatnonzero(rows // at_once == first // at_once)
            cells = (rows[chosen] - first) * self._per + columns[chosen]
            turns, their_places = self._draw_rounds(numbers[first : first + at_once], total)
            owners[chosen], places[chosen] = turns.take(cells), their_places.take(cells)
        return owners, places

    def _draw_rounds(self, rounds: Ints, total: int | None) -> tuple[Array, Ints]:
        """`at` for all positions of these rounds, with a row for each round."""
        starts, pipes = rounds * self._per, len(self._parts)
        stops = starts + self._per if total is None else np.minimum(starts + self._per, total)
        # As Python's numbers, the totals are multiplied exactly. One more pipe fills what lies past the end.
        shares = self.count_shares(np.append(starts, stops).astype(object))
        given = np.array([*shares, np.append(stops, starts + self._per)])
        before, after = given.astype(np.int64).T.reshape(2, len(rounds), pipes + 1)
        counts = (after - before).ravel()
        bits = draw(self._key, positions := starts[:, None] + np.arange(self._per))
        bits[positions >= stops[:, None]] = 2**64 - 1
        firsts = np.arange(len(rounds))[:, None] * self._per
        listed = (np.arange(len(counts)) % (pipes + 1)).astype(np.min_scalar_type(pipes)).repeat(counts)
        turns = listed.take(bits.argsort() + firsts)
        # Listed pipe by pipe again, a round's positions get their pipes' items in order.
        places = np.empty(turns.shape, np.int64)
        places.put(turns.argsort(kind="stable") + firsts, ranges(before.ravel(), counts))
        return turns, places
