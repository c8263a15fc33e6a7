"""Dealing windows into the rows of batches, so that each row goes on from batch to batch."""

import heapq
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.chain.demand import demand_at, list_whole_episodes
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.view import View, locate_parts
from episodepipes.core.arrays import Ints, grouped
from episodepipes.core.episode import Episode, Segment, count_unreadable, expect_episode
from episodepipes.core.windows import Items, Windows

_MOST_EMPTY = 100_000  # episodes in a row, after which an endless pipe is taken to have no others


@dataclass(frozen=True)
class RowDealer:
    """Cuts what a pipe gives into windows of `length` steps, for `consecutive`."""

    length: int
    overlap: int = 0

    @property
    def stride(self) -> int:
        return self.length - self.overlap

    def count_windows(self, steps: Any) -> Any:
        """How many windows cover so many steps, of which there must be some."""
        return np.maximum(-((self.overlap - steps) // self.stride), 1)

    def check_multiples(self, lengths: list[int]) -> None:
        if odd := [length for length in lengths if length < self.length or (length - self.overlap) % self.stride]:
            cure = f"{self.overlap} more than a multiple of {self.stride}" if self.overlap else "a multiple"
            raise ValueError(f"consecutive({self.length}) cannot cut windows of {odd[0]} steps; make them {cure}.")

    def open(self, place: Place, start: int) -> View:
        if (stage := place.rows.upset_by) is not None:
            place.link.traits.check_reordering(stage)
        rows, upstream = place.rows.size * place.rows.ranks, place.upstream(gathered=place.link.incoming.listable)
        mark = mark_of(
            "consecutive", {"length": self.length} | ({"overlap": self.overlap} if self.overlap else {}), rows=rows
        )
        if place.link.incoming.endless and place.link.incoming.span is None:
            return self._deal_endless(upstream, place, rows, mark).resumed(start)
        if place.link.incoming.endless:
            return self._deal_rounds(upstream, place, rows, mark, start // rows).resumed(start)
        return self._deal_all(upstream, place, rows, mark).resumed(start)

    def _deal_rounds(self, upstream: View, place: Place, rows: int, mark: Mark, first_turn: int) -> View:
        """All rows take a new window together."""
        turns, live = int(self.count_windows(place.link.incoming.span)), place.link.incoming.live is not None

        @lru_cache(1)  # a buffer would not give the same ones again
        def round_of(number: int) -> Windows:
            items = upstream.get(np.arange(number * rows, (number + 1) * rows))
            return items if isinstance(items, Windows) else Windows.of(items)

        def cut(number: int, positions: Ints) -> Windows:
            turn, row = np.divmod(positions, rows)
            windows = self._cut(round_of(number)[row], turn % turns)
            return replace(windows, fresh=(turn % turns == 0) | (live & (turn == first_turn)))

        def get(positions: Ints) -> Items:
            rounds = grouped(positions // (rows * turns))
            return Windows.interleaved([(chosen, cut(number, positions[chosen])) for number, chosen in rounds])

        return upstream.renumbered(mark, get, None)

    def _deal_endless(self, upstream: View, place: Place, rows: int, mark: Mark) -> View:
        """Each episode goes to the row that is free first, as it comes. Resuming goes through those before it."""
        episodes, reach = place.values(upstream), demand_at(place).reach
        free = [(0, row) for row in range(rows)]
        dealt: dict[int, tuple[Episode, int, int]] = {}  # for each row: its episode, first step and first turn

        def take_episode() -> tuple[Episode, int]:
            for episode in islice(episodes, _MOST_EMPTY):
                if len(expect_episode(episode, place.link.stage)) > (first := count_unreadable(episode, reach)):
                    return episode, first
            raise DataError(f"consecutive has met {_MOST_EMPTY:,} episodes in a row that have no steps.")

        def deal(turn: int, row: int) -> Segment:
            while free[0] <= (turn, row):
                (episode, first), (began, taker) = take_episode(), free[0]
                if began == 0 and place.link.incoming.joined:  # or all rows would go through the same steps together
                    first += int(self.count_windows(len(episode) - first)) * taker // rows * self.stride
                heapq.heapreplace(free, (began + int(self.count_windows(len(episode) - first)), taker))
                dealt[taker] = episode, first, began
            episode, first, began = dealt[row]
            return Segment(episode, first + (turn - began) * self.stride, self.length, fresh=turn == began)

        view = upstream.renumbered(mark, lambda at: [deal(*divmod(position, rows)) for position in at.tolist()], None)
        return replace(view, close=episodes.close)

    def _deal_all(self, upstream: View, place: Place, rows: int, mark: Mark) -> View:
        """Each item goes to the row that is free first."""
        items, lengths = place.once(lambda: self._list_items(upstream, place))
        place.run.share(place.link, [items.table])
        counts = self.count_windows(lengths)
        if place.link.incoming.joined and place.link.incoming.catalogue:
            items, counts = self._spread(items, counts, rows)
        own_rows, first_turns = _assign_rows(counts, rows)
        turns = int((first_turns + counts).max(initial=0))
        slots = own_rows * turns + first_turns
        order = slots.argsort()
        ordered = slots[order]

        def get(positions: Ints) -> Windows:
            turn, row = np.divmod(positions, rows)
            chosen = order[ordered.searchsorted(row * turns + turn, "right") - 1]
            part = row * turns + turn - slots[chosen]
            over = part >= counts[chosen]
            windows = self._cut(items[chosen], np.where(over, 0, part))
            masked = over if windows.masked is None else over | windows.masked
            return replace(windows, masked=masked, fresh=part == 0)

        view = upstream.renumbered(mark | summarise(items.table, counts), get, turns * rows)
        return replace(view, table=items.table)

    def _spread(self, items: Windows, counts: Ints, rows: int) -> tuple[Windows, Ints]:
        """Cut the items where a row has had its share of all windows. Gives the stretches, and the windows of each."""
        bounds = np.append(0, counts.cumsum())
        cuts = np.union1d(bounds, bounds[-1] * np.arange(rows) // rows)
        owners, parts = locate_parts(bounds, cuts[:-1])
        return self._cut(items[owners], parts), np.diff(cuts)

    def _list_items(self, upstream: View, place: Place) -> tuple[Windows, Ints]:
        """List the episodes or windows that have steps, and their lengths."""
        if place.link.incoming.catalogue or not upstream.size:
            return list_whole_episodes(place.episodes(upstream), place, self.length)
        segments = list(place.values(upstream))
        if not all(isinstance(segment, Segment) and segment.length for segment in segments):
            raise TypeError("consecutive takes episodes, or windows with a length; put it before batch.")
        self.check_multiples(lengths := [segment.length for segment in segments])
        return Windows.of(segments, upstream.table), np.array(lengths)

    def _cut(self, windows: Windows, parts: Ints) -> Windows:
        return replace(windows, start=windows.start + parts * self.stride, length=self.length, lengths=None)


def _assign_rows(counts: Ints, rows: int) -> tuple[Ints, Ints]:
    """Each item's row, and the turn in which it starts there."""
    free, taken = [(0, row) for row in range(rows)], []
    for count in counts.tolist():
        turn, row = free[0]
        taken.append(heapq.heapreplace(free, (turn + count, row)))
    first_turns, own_rows = np.array(taken, np.int64).reshape(-1, 2).T
    return own_rows, first_turns
