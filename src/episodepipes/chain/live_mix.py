"""A `mix` with a buffer. It is asked for one batch at a time, but only the buffer's draws need wait that long."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from episodepipes.chain.link import Link
from episodepipes.chain.schedule import Schedule
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints, grouped
from episodepipes.core.side_by_side import SideBySide
from episodepipes.core.windows import Items, MixPart, Windows

T = TypeVar("T")

_MOST_AHEAD = 16384  # positions


class _Ahead(Generic[T]):
    """Serves ascending requests from what `make` gives for ever longer stretches of positions, up to `end`."""

    def __init__(self, make: Callable[[Ints], T], end: int | None = None) -> None:
        self._make, self._end, self._stretch = make, end, range(0)

    def find(self, first: int, count: int) -> tuple[T, int]:
        """What was made for a stretch with so many positions from `first`, and where in it they start."""
        if first < self._stretch.start or first + count > self._stretch.stop:
            stop = first + max(min(2 * len(self._stretch), _MOST_AHEAD), count)
            stretch = range(first, stop if self._end is None else min(stop, self._end))
            self._made, self._stretch = self._make(np.arange(stretch.start, stretch.stop)), stretch
        return self._made, first - self._stretch.start


class LiveMix:
    """Plans ahead the turns, and the windows of each pipe that has one lasting table.

    `get_items` gives the items of the pipe with a number. If the batches `draw_goals` from other episodes, their
    table also has those of the pipes that gave no window.
    """

    def __init__(
        self,
        schedule: Schedule,
        total: int | None,
        links: Sequence[Link],
        views: Sequence[View],
        get_items: Callable[[int, Ints], Items],
        draw_goals: bool,
    ) -> None:
        self._views, self._get_items, self._draw_goals = views, get_items, draw_goals
        self._turns = _Ahead(partial(schedule.at, total=total), total)
        self._stocks = {
            number: _Ahead(partial(get_items, number))
            for number, traits in enumerate(link.traits for link in links)
            if traits.forward_only is None and traits.tables == "one" and traits.weight == 1
        }

    def get(self, positions: Ints) -> Items:
        if not len(positions):
            return []
        first = int(positions[0])
        (owners, places), start = self._turns.find(first, int(positions[-1]) - first + 1)
        within = positions + (start - first)
        owners, places = owners[within], places[within]
        parts = {number: self._get_part(number, at, places[at]) for number, at in grouped(owners)}
        absent = [view for number, view in enumerate(self._views) if number not in parts] if self._draw_goals else []
        return _lay_side_by_side(list(parts.values()), absent)

    def _get_part(self, number: int, at: Ints, places: Ints) -> MixPart:
        first, count = int(places[0]), len(places)
        if number not in self._stocks or places[-1] != first + count - 1:
            return MixPart(at, self._get_items(number, places))
        stock, start = self._stocks[number].find(first, count)
        return MixPart(at, stock[start : start + count], (stock, start) if isinstance(stock, Windows) else None)


def _lay_side_by_side(parts: list[MixPart], absent: list[View]) -> Items:
    """Put the windows of one request over one table. The `absent` pipes gave none, but goals may lie in theirs."""
    lead = parts[0].items
    length = lead.length if isinstance(lead, Windows) else None
    each = [one for _, one, _ in parts if isinstance(one, Windows) and one.length == length and one.lengths is None]
    if len(each) < len(parts):
        return Windows.interleaved([(part.places, part.items) for part in parts])
    tables = [windows.table for windows in each]
    for view in absent:
        nothing = view.get(np.empty(0, np.int64))
        if further := nothing.table if isinstance(nothing, Windows) else view.table:
            tables.append(further)
    mixed = Windows.scattered([part.places for part in parts], each)
    if len(tables) > 1:
        mixed.table = table = SideBySide(tables)
        for part, first_place in zip(parts[1:], table.first_places[1:], strict=False):
            mixed.episode[part.places] += first_place
    mixed.parts = parts
    return mixed
