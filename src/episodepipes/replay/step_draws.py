"""Drawing windows from a buffer by their first steps, which costs the same at any size."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from episodepipes.chain.placement import Placement
from episodepipes.core.arrays import Ints, ranges
from episodepipes.core.windows import Windows
from episodepipes.replay.feed import Feed
from episodepipes.replay.newest import Candidates
from episodepipes.replay.spans import Spans
from episodepipes.replay.store import SERIAL
from episodepipes.replay.weights import StepWeights

_NONE = np.empty(0, np.int64)
_ROUNDS = 6  # each with twice the draws, after which listing all windows costs less than guessing


class WindowKind(NamedTuple):
    """All that decides which steps can ever start a window."""

    first: int
    slack: int
    joined: bool
    returns: tuple[int, ...]


class Starts(NamedTuple):
    """The first steps of some windows: each one's place among the spans, and in its span."""

    spans: Spans
    places: Ints
    starts: Ints


class StepDraws:
    """Draws steps by `weights`, and keeps those that start a window. It is called under the buffer's lock."""

    def __init__(self, feed: Feed, placement: Placement, weights: StepWeights) -> None:
        self._feed, self._ring, self._placement, self._weights = feed, feed.ring, placement, weights

    @cached_property
    def _model(self) -> Spans:
        """A table of no episode, which shows what the stages do."""
        return self._feed.around(_NONE, _NONE)

    @cached_property
    def _kind(self) -> WindowKind:
        placement, model = self._placement, self._model
        return WindowKind(placement.first, placement.slack, model.shifted is not None, model.returns)

    @cached_property
    def _any_step_fits(self) -> bool:
        """Whether every step starts a window, unless a field reads steps that are gone."""
        placement, model = self._placement, self._model
        plain = model.asked is None and not model.returns
        return plain and (placement.first, placement.slack, placement.shortest) == (0, 1, 1)

    def draw(self, count: int, rng: np.random.Generator, peeking: bool) -> Windows | None:
        """Give so many windows, or None if there are none yet. `peeking` leaves the queue of new steps as it is."""
        everything = self._feed.make_whole_table() if self._feed.demand.other_episodes else None
        if everything is not None and self._feed.lacks_goals(everything):
            return None
        if (drawn := self._draw(count, rng, peeking)) is None:
            return None
        spans, places, starts = drawn
        if everything is not None:  # a goal may be in any episode
            spans, places = everything, everything.owners.searchsorted(spans.owners[places])
        return Windows(self._feed.release(spans), places, starts, self._placement.length, room=self._placement.room)

    def _draw(self, count: int, rng: np.random.Generator, peeking: bool) -> Starts | None:
        store, chances, serials = self._ring.store, self._weights.chances, _NONE
        chances.serve(self._kind)
        if self._weights.newest_first:
            self._ring.queue.serve(self._kind)
            serials = self._ring.queue.take(store, count, self._judge, self._placement.steps, peeking)
        if self._any_step_fits:
            drawn = chances.draw(store, rng.random(count - len(serials)))
            if len(serials := np.append(serials, drawn) if len(serials) else drawn) == count:
                spans, starts = self._find(serials)
                if isinstance(spans.early, int) or (starts >= spans.early[:count]).all():
                    return Starts(spans, np.arange(count), starts)
        return self._fill_up(serials, count, rng)

    def _fill_up(self, serials: Ints, count: int, rng: np.random.Generator) -> Starts | None:
        """Draw further steps until `count` of them start a window."""
        store, chances = self._ring.store, self._weights.chances
        for round_ in range(_ROUNDS + 1):
            lacking = count - len(serials)
            if round_ < _ROUNDS:
                drawn = chances.draw(store, rng.random((lacking + lacking // 4 + 4) << round_))
            elif len(listed := self._list_starts()):
                shares = chances.weigh(listed) + 1e-300
                drawn = rng.choice(listed, lacking, p=shares / shares.sum())
            else:
                break
            spans, starts = self._find(serials := np.append(serials, drawn))
            serials = serials if spans.asked is None else serials[spans.asked]
            found = self._judge_starts(spans, starts)
            chances.rule_out(serials[found.never])
            if len(fit := np.flatnonzero(found.fit)[:count]) == count:
                return Starts(spans, fit, starts[fit])
            serials = serials[fit]
        return None

    def _find(self, serials: Ints) -> tuple[Spans, Ints]:
        """The spans in which these steps lie, but for those that a filter drops, and where in them."""
        spans = self._feed.around(*self._ring.store.places(serials))
        assert spans.drawn is not None
        return spans, spans.drawn - spans.first_steps

    def _judge(self, serials: Ints) -> Candidates:
        """Judge new steps. Those that a filter drops wait for as long as their episode is open."""
        spans, starts = self._find(serials)
        found = self._judge_starts(spans, starts)
        if spans.asked is None:
            return found
        growing = self._ring.store.runs.open[self._ring.store.places(serials)[0]] > 0
        no = np.zeros(len(serials), bool)
        judged = Candidates(no.copy(), ~growing, no, growing, np.zeros(len(serials), np.int64))
        for of_all, of_kept in zip(judged, found, strict=True):
            of_all[spans.asked] = of_kept
        return judged

    def _judge_starts(self, spans: Spans, starts: Ints) -> Candidates:
        placement, growing = self._placement, spans.growing > 0
        lengths, early = spans.lengths - spans.unready, starts < np.maximum(placement.first, spans.early)
        room = lengths - placement.slack - starts
        fit = (room >= 0) & ~early & (lengths >= placement.shortest)
        steps = spans.first_steps + starts - placement.first
        return Candidates(fit, early | ~(fit | growing), fit & (room == 0), growing, steps)

    def _list_starts(self) -> Ints:
        """The serials of all steps that start a window."""
        offer = self._feed.make_offer(spans := self._feed.make_whole_table(), self._placement)
        store, rows = self._ring.store, ranges(spans.origins + self._placement.first + offer.skipped, offer.counts)
        rows = rows if spans.shifted is None else store.lanes.index.walk[rows]
        serials: Ints = store.pool.arrays[SERIAL][store.lanes.index.slots[rows]]
        return serials
