"""Which pipe of a `mix` fills each position."""

from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from episodepipes.core.arrays import Array, Ints, grouped
from episodepipes.core.draws import draw

Until = Literal["all", "first", "never"]

ROUND = 256  # positions; saved states depend on it
_MOST_POSITIONS = 2**14  # of the rounds that are drawn together; on many ranks, each position lies in another round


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
        before, counts = self._count_rounds(numbers, total)
        at_once, pipes = max(_MOST_POSITIONS // max(self._per, len(self._parts)), 1), len(self._parts)
        counting = np.min_scalar_type(self._per)
        for block, chosen in grouped(rows // at_once):
            some, row, column = slice(block * at_once, (block + 1) * at_once), rows[chosen] % at_once, columns[chosen]
            turns = self._draw_turns(numbers[some], counts[some])
            owners[chosen] = own = turns.take(row * self._per + column).astype(np.int64)
            # A pipe's items come in order, so count its turns so far, in those rounds in which it is asked for.
            is_asked = np.bincount(pair := row * pipes + own) > 0
            asked_rows, asked_pipes = np.divmod(is_asked.nonzero()[0], pipes)
            so_far = (turns[asked_rows] == asked_pipes.astype(turns.dtype)[:, None]).cumsum(1, counting)
            places[chosen] = so_far.take((is_asked.cumsum() - 1)[pair] * self._per + column)
        return owners, places - 1 + before[rows, owners]

    def _count_rounds(self, rounds: Ints, total: int | None) -> tuple[Ints, Ints]:
        """How many items each pipe gives before each round, and in it. One more pipe fills what lies past the end."""
        starts = rounds * self._per
        stops = starts + self._per if total is None else np.minimum(starts + self._per, total)
        shares = self.count_shares(np.append(starts, stops).astype(object))  # Python's numbers multiply exactly
        given = np.array([*shares, np.append(stops, starts + self._per)])
        before, after = given.astype(np.int64).T.reshape(2, len(rounds), len(self._parts) + 1)
        return before, after - before

    def _draw_turns(self, rounds: Ints, counts: Ints) -> Array:
        """The pipe at each position of these rounds, with a row for each round."""
        pipes, columns = len(self._parts), np.arange(self._per)
        bits = draw(self._key, rounds[:, None] * self._per + columns)
        if past_end := counts[-1, -1]:
            bits[-1, -past_end:] = 2**64 - 1
        listed = np.tile(np.arange(pipes + 1, dtype=np.min_scalar_type(pipes)), len(rounds)).repeat(counts.ravel())
        # Each draw carries its pipe in its lowest bits, which decide no order: sort is far faster than argsort.
        lowest = 2 ** pipes.bit_length() - 1
        bits &= ~np.uint64(lowest)
        bits |= listed.reshape(bits.shape)
        bits.sort()
        turns: Array = bits.astype(listed.dtype) & lowest
        return turns
