"""Windows from a buffer as it is now."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, NotReadyError, WorkerError
from episodepipes.chain.link import Place
from episodepipes.chain.placement import Placement
from episodepipes.chain.view import View
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.episode import Episode, flattened
from episodepipes.core.windows import Windows
from episodepipes.pipes.concat import concat
from episodepipes.pipes.n_step import n_step
from episodepipes.replay.columns import whole_of
from episodepipes.replay.demand import Demand, demand_at
from episodepipes.replay.ids import Owner
from episodepipes.replay.lanes import ranges
from episodepipes.replay.newest import Candidates
from episodepipes.replay.returns import with_returns
from episodepipes.replay.ring import Ring
from episodepipes.replay.spans import Spans
from episodepipes.replay.store import SERIAL
from episodepipes.replay.weights import StepWeights
from episodepipes.runtime.job import later
from episodepipes.runtime.run import Run

_NONE = np.empty(0, np.int64)
_ROUNDS = 6  # each with twice the draws, after which listing all windows costs less than guessing
_LEAST_OTHERS = 64  # random steps, among whose episodes a batch's goals are drawn
_POLL = 0.005  # seconds between two looks at a buffer that is waited for


class Feed:
    """A buffer, seen through the stages that follow it. They treat each step alone, so they apply to all at once.

    `place` is that of the stage that draws from it, in a pipe that is being opened.
    """

    def __init__(self, ring: Ring, stages: Sequence[Any] = (), place: Place | None = None) -> None:
        self.ring = ring
        self._demand = Demand() if place is None else demand_at(place)
        if place is not None and self._demand.shared:
            lives = filter(None, (link.traits.live for link in place.path[0].walk()))
            Owner.tell_apart(live.feed(()).ring.owner for live in lives)
        self._shifted = stages[0].shifted if stages and isinstance(stages[0], concat) else None
        self._stages = stages[self._shifted is not None :]
        if any(isinstance(stage, concat) for stage in self._stages):
            raise TypeError(
                "To be sampled, concat must follow a ReplayBuffer directly; move the other stages after it."
            )
        self._returns = tuple(stage.n for stage in self._stages if isinstance(stage, n_step))
        if self._returns and self._shifted is not None:
            raise TypeError("n_step cannot follow a ReplayBuffer's concat, whose windows cross the ends of episodes.")
        self._shift_reach = max([0, *(-int(np.min(offsets)) for _, offsets in (self._shifted or {}).values())])
        self._moment: tuple[Any, int] = None, 0
        self._applied: dict[int, tuple[Episode, Episode]] = {}

    def _spans(self, owners: Ints, marked: bool = True) -> Spans:
        """The spans of these runs, or after `concat` of these lanes."""
        store = self.ring.store
        if self._moment[0] is not store.lanes.index or self._moment[1] != store.clock:
            self._whole = whole_of(store, self._shifted, self.ring.lock)
            self._moment = store.lanes.index, store.clock
        spans = (Spans.of_runs if self._shifted is None else Spans.of_lanes)(store, self._whole, owners)
        if marked:
            spans.numbers = self.ring.owner.mark_numbers(spans.numbers, joined=self._shifted is not None)
        if reach := self._demand.reach:
            spans.early = np.where(spans.first_steps > 0, reach, 0)
        if self._shift_reach and store.lanes.headless.any():  # a running buffer keeps these steps, a saved one not
            lacking = store.lanes.first[owners] + self._shift_reach + reach - spans.first_steps
            spans.early = np.maximum(spans.early, np.where(store.lanes.headless[owners], lacking, 0))
        for place, stage in enumerate(self._stages):
            if isinstance(stage, n_step):
                with_returns(spans, stage)
                continue
            if place not in self._applied or self._applied[place][0] is not spans._whole_:
                self._applied[place] = spans._whole_, stage.apply(spans._whole_, None)
            spans._whole_ = self._applied[place][1]
        return spans

    def _all(self, marked: bool = True) -> Spans:
        store = self.ring.store
        owners = store.runs.here() if self._shifted is None else np.flatnonzero(store.lanes.oldest < store.lanes.end)
        return self._spans(owners, marked)

    def episodes(self) -> list[Episode]:
        """The episodes that are there. Their numbers are marked only if they will lie beside those of others."""
        self.ring.catch_up()
        with self.ring.lock:
            spans = self._all(marked=self._demand.shared) if self.ring.store.size else []
        return list(spans)

    def note_ids(self, batches: View, place: Place, name: str) -> View:
        """The view of `collate`, such that the buffer knows the unmarked ids under `name` for its own."""
        sampled = any(link.stage._name_ == "sample" or link.branches for link in place.link.walk())
        if sampled or demand_at(place).shared or not self.ring.takes_ids():
            return batches

        def note(batch: Any) -> Any:
            self.ring.owner.note_unmarked(dict(flattened(batch))[name])
            return batch

        return replace(batches, get=lambda positions: [later(note, item) for item in batches.get(positions)])

    def when_ready(self, windows: Placement, run: Run, draw: Callable[[], Windows | None]) -> Windows:
        """`draw()`, under the lock and with enough steps there. It gives None if there is no window yet."""
        ring, began = self.ring, time.monotonic()
        if windows.shortest > ring.capacity:
            raise DataError(f"A window needs {windows.shortest} steps, and the capacity is {ring.capacity}.")
        while True:
            ring.catch_up()
            with ring.lock:
                if ring.store.size >= ring.min_steps and (found := draw()) is not None:
                    return found
                if time.monotonic() - began >= ring.wait:
                    raise NotReadyError(self._lack(windows))
            if run.workspace.stopping:
                raise WorkerError("The wait for the buffer's steps was given up, as its pipe was closed.")
            time.sleep(_POLL)

    def _lack(self, windows: Placement) -> str:
        size, least, needed = self.ring.store.size, self.ring.min_steps, windows.shortest
        longest = int(_whole_lengths(self._all(), windows).max()) if size else 0
        if size < least and max(least, longest) >= needed:
            return f"The buffer has {size} steps, and needs {least - size} more for min_steps={least}."
        within = "episode" if self._shifted is None else "environment"
        within += f", each with the {max(self._returns)} steps of its return" if self._returns else ""
        if longest >= needed and self._demand.other_episodes:
            return f"Goal(other=) needs the steps of a second {within}, and the buffer has only one."
        if self._demand.reach:
            within += f", after the {self._demand.reach} that its fields read before it"
        return (
            f"A window needs {needed} steps of one {within}, and the buffer has at most {longest}: "
            f"add {needed - longest} more."
        )

    def by_episode(self, windows: Placement, choose: Callable[[Ints], tuple[Ints, Ints]]) -> Windows | None:
        """`choose` gives episodes and starts from the lengths of all, so this costs more with more of them."""
        spans = self._all()
        lengths, skipped = _whole_lengths(spans, windows), _skipped(spans, windows)
        if lengths.max() < windows.shortest or (self._demand.other_episodes and _offering_goals(spans).sum() < 2):
            return None
        chosen, starts = choose(lengths)
        if skipped.any():  # a user's rule for starts may hang over by any amount
            least = np.broadcast_to(spans.early, len(spans))[chosen]
            starts = np.where(skipped[chosen] > 0, np.maximum(starts + skipped[chosen], least), starts)
        return Windows(spans, chosen, starts, windows.length)

    def by_step(
        self, windows: Placement, weights: StepWeights, count: int, rng: np.random.Generator, peeking: bool
    ) -> Windows | None:
        """Draws steps and keeps those that start a window, which costs the same at any size."""
        others = self._draw_others(count, rng) if self._demand.other_episodes else None
        if others is not None and not len(others):
            return None
        store, chances, serials = self.ring.store, weights.chances, _NONE
        chances.serve(kind := (windows.first, windows.slack, self._shifted is None, self._returns))
        if weights.newest_first:
            self.ring.queue.serve(kind)
            serials = self.ring.queue.take(store, count, partial(self._candidates, windows), windows.steps, peeking)
        if (windows.first, windows.slack, windows.shortest, self._returns) == (0, 1, 1, ()):
            drawn = chances.draw(store, rng.random(count - len(serials)))
            if len(serials := np.append(serials, drawn) if len(serials) else drawn) == count:  # and any step will do
                spans, starts = self._around(serials, others)
                if isinstance(spans.early, int) or (starts >= spans.early[:count]).all():
                    return Windows(spans, np.arange(count), starts, windows.length, room=windows.room)
        for round_ in range(_ROUNDS + 1):
            lacking = count - len(serials)
            if round_ < _ROUNDS:
                drawn = chances.draw(store, rng.random((lacking + lacking // 4 + 4) << round_))
            elif len(listed := self._listed(windows)):
                shares = chances.weigh(listed) + 1e-300
                drawn = rng.choice(listed, lacking, p=shares / shares.sum())
            else:
                break
            spans, starts = self._around(serials := np.append(serials, drawn))
            found = _judged(spans, starts, windows)
            chances.rule_out(serials[found.never])
            if len(fit := np.flatnonzero(found.fit)[:count]) == count:
                if others is not None:
                    (spans, starts), fit = self._around(serials[fit], others), np.arange(count)
                return Windows(spans, fit, starts[fit], windows.length, room=windows.room)
            serials = serials[fit]
        return None

    def _draw_others(self, count: int, rng: np.random.Generator) -> Ints:
        """The serials of random steps that may be goals, of two episodes at least. Empty if there is no second."""
        store = self.ring.store
        serials: Ints = store.added - 1 - rng.integers(store.size, size=max(count, _LEAST_OTHERS))
        spans, steps = self._around(serials)
        fit = (spans.early <= steps) & (steps < spans.lengths)
        if len(np.unique(spans.numbers[fit])) >= 2:
            return serials[fit]
        spans = self._all()  # one episode has nearly all steps
        if len(offering := np.flatnonzero(_offering_goals(spans))) < 2:
            return serials[:0]
        return np.append(serials[fit], self._serials_at((spans._origins_ + spans.early)[offering]))

    def _around(self, serials: Ints, others: Ints | None = None) -> tuple[Spans, Ints]:
        """What each of these steps lies in, and where. The spans of `others` come after theirs."""
        if others is not None:
            spans, starts = self._around(np.append(serials, others))
            spans.others = len(serials) + np.arange(len(others))
            return spans, starts[: len(serials)]
        store = self.ring.store
        owners, steps = store.places(serials)
        if self._shifted is not None:
            owners, steps = store.runs.lane[owners], store.runs.position[owners] + steps
        spans = self._spans(owners)
        return spans, steps - spans.first_steps

    def _candidates(self, windows: Placement, serials: Ints) -> Candidates:
        return _judged(*self._around(serials), windows)

    def _listed(self, windows: Placement) -> Ints:
        """The serials of all steps that start a window."""
        spans = self._all()
        firsts = spans._origins_ + windows.first + _skipped(spans, windows)
        return self._serials_at(ranges(firsts, windows.count_windows(_whole_lengths(spans, windows))))

    def _serials_at(self, places: Ints) -> Ints:
        """The serials of these rows, or after `concat` of these places in the walk."""
        store = self.ring.store
        index = store.lanes.index
        serials: Ints = store.pool.arrays[SERIAL][index.slots[places if self._shifted is None else index.walk[places]]]
        return serials


def _skipped(spans: Spans, windows: Placement) -> Ints:
    """How many starts of each span are left out, as their windows would pad where there were steps."""
    return np.where(spans.first_steps > 0, np.maximum(spans.early - windows.first, 0), 0)


def _whole_lengths(spans: Spans, windows: Placement) -> Ints:
    """For each span, the length of a whole episode with as many windows."""
    return np.maximum(_usable(spans) - _skipped(spans, windows), 0)


def _offering_goals(spans: Spans) -> Array:
    return spans.lengths > spans.early


def _usable(spans: Spans) -> Array:
    return np.asarray(np.maximum(spans.lengths - spans.unready, 0))


def _judged(spans: Spans, starts: Ints, windows: Placement) -> Candidates:
    lengths, early, growing = _usable(spans), starts < np.maximum(windows.first, spans.early), spans.growing > 0
    room = lengths - windows.slack - starts
    fit = (room >= 0) & ~early & (lengths >= windows.shortest)
    steps = spans.first_steps + starts - windows.first
    return Candidates(fit, early | ~(fit | growing), fit & (room == 0), growing, steps)
