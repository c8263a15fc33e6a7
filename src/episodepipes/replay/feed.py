"""A buffer as a source of tables: a new one for each batch, passed through the stages that follow the buffer."""

import time
from collections.abc import Callable, Hashable
from typing import Protocol, runtime_checkable

import numpy as np

from episodepipes.base.errors import DataError, NotReadyError, WorkerError
from episodepipes.chain.demand import demand_at
from episodepipes.chain.link import Place
from episodepipes.chain.lottery import ANY_START, Offer
from episodepipes.chain.placement import Placement
from episodepipes.chain.traits import Live
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Items, Windows
from episodepipes.replay.columns import view_rows
from episodepipes.replay.ids import Owner
from episodepipes.replay.ring import Ring
from episodepipes.replay.spans import Spans, StageMemo

_POLL = 0.005  # seconds between two looks at a buffer that is waited for


@runtime_checkable
class Stepwise(Protocol):
    """A stage that can turn a table of a buffer's episodes into another, if it says so."""

    stepwise: bool

    def transform(self, table: EpisodeTable) -> EpisodeTable: ...


def check_stages(live: Live) -> None:
    """Refuse to sample from a buffer through stages that cannot take its tables."""
    if not all(isinstance(stage, Stepwise) and stage.stepwise for stage in live.stages):
        raise TypeError(
            "Between a ReplayBuffer and sample there can be only concat, n_step, filter, select, rename, declare, "
            "normalize, conform and derive(per_step=True); a Field can do the rest."
        )
    if live.refusal is not None:
        raise TypeError(live.refusal)


class Feed:
    """A buffer, seen through the stages since. `place` is that of the stage that draws from it.

    Its tables are made under the ring's lock.
    """

    def __init__(self, live: Live, place: Place) -> None:
        self.ring: Ring = live.ring
        self.demand, self._workspace = demand_at(place), place.run.workspace
        if self.demand.shared:
            lives = filter(None, (link.traits.live for link in place.path[0].walk()))
            Owner.tell_apart(live.ring.owner for live in lives)
        stages = [stage for stage in live.stages if isinstance(stage, Stepwise)]
        *memos, self._last_memo = place.link.memo.setdefault(Feed, [StageMemo() for _ in range(len(stages) + 1)])
        self._stages = list(zip(stages, memos, strict=True))
        self._revision: Hashable = None

    def around(self, runs: Ints, steps: Ints | None = None) -> Spans:
        """The table of these runs, as the stages leave it. `steps` are followed through them, as `drawn`."""
        store = self.ring.store
        if self._revision != (revision := (store, store.revision())):
            self._rows, self._revision = view_rows(store, self.ring.lock), revision
        spans = Spans(store, self._rows, runs)
        spans.drawn = steps
        if self.demand.finished:
            spans = spans.take(spans.growing == 0)
        for stage, spans.memo in self._stages:
            table = stage.transform(spans)
            if not isinstance(table, Spans):
                raise TypeError(
                    f"To follow a ReplayBuffer, {type(stage).__name__} may use only a table's take and map."
                )
            spans = table
        spans.memo = self._last_memo
        if self.demand.reach or spans.shifted:
            spans.early = self._count_early(spans)
        return spans

    def _count_early(self, spans: Spans) -> Ints | int:
        """How many first steps of each span would read steps that are gone."""
        reach, lanes = self.demand.reach, spans.store.lanes
        early = np.where(spans.first_steps > 0, reach, 0) if reach else 0
        if not spans.shifted or not lanes.headless.any():  # a running buffer keeps what concat shifts, a saved one not
            return early
        shift = max(0, *(-int(np.min(offsets)) for _, offsets in spans.shifted.values()))
        lacking = lanes.first[spans.owners] + shift + reach - spans.first_steps
        return np.maximum(early, np.where(lanes.headless[spans.owners], lacking, 0)) if shift else early

    def make_whole_table(self) -> Spans:
        """The table of all episodes, which costs more with more of them."""
        return self.around(self.ring.store.runs.here())

    def release(self, spans: Spans, marked: bool = True) -> Spans:
        """Make a table fit to be read without the lock, with numbers that say whose they are."""
        if marked:
            spans.numbers = self.ring.owner.mark_numbers(spans.in_store, joined=spans.shifted is not None)
        return spans.hold()

    def list_episodes(self) -> list[Episode]:
        """The episodes that are there. Their numbers are marked only if they will lie beside those of others."""
        self.ring.catch_up()
        with self.ring.lock:
            spans = self.release(self.make_whole_table(), marked=self.demand.shared) if self.ring.store.size else []
        return list(spans)

    def show_table(self, length: int | None) -> Items:
        """No windows, over the table of all episodes, in which the rows of other sources may find their goals."""
        with self.ring.lock:
            if not self.ring.store.size:
                return []
            none = np.empty(0, np.int64)
            return Windows(self.release(self.make_whole_table()), none, none, length)

    def make_offer(self, spans: Spans, placement: Placement) -> Offer:
        return Offer(spans, placement, np.where(spans.first_steps > 0, spans.early, ANY_START), spans.unready)

    def offer_all(self, placement: Placement) -> Offer | None:
        """All windows that may be drawn, or None if there are none yet."""
        offer = self.make_offer(spans := self.release(self.make_whole_table()), placement)
        return offer if offer.counts.any() and not self.lacks_goals(spans) else None

    def lacks_goals(self, everything: Spans) -> bool:
        """Whether goals are to come from other episodes, and there is no second one yet."""
        alone = self.demand.other_episodes and not self.demand.shared
        return alone and int(np.count_nonzero(everything.lengths > everything.early)) < 2

    def wait_for(self, placement: Placement, draw: Callable[[], Windows | None]) -> Windows:
        """Call `draw` under the lock, with enough steps there, until it has a window to give."""
        ring, began = self.ring, time.monotonic()
        if placement.shortest > ring.capacity:
            raise DataError(f"A window needs {placement.shortest} steps, and the capacity is {ring.capacity}.")
        while True:
            ring.catch_up()
            with ring.lock:
                if ring.store.size >= ring.min_steps and (found := draw()) is not None:
                    return found
                if time.monotonic() - began >= ring.wait:
                    raise NotReadyError(self._explain_lack(placement))
            if self._workspace.stopping:
                raise WorkerError("The wait for the buffer's steps was given up, as its pipe was closed.")
            time.sleep(_POLL)

    def _explain_lack(self, placement: Placement) -> str:
        size, least, needed = self.ring.store.size, self.ring.min_steps, placement.shortest
        spans = self.make_whole_table() if size else None
        longest = 0 if spans is None else int(self.make_offer(spans, placement).lengths.max(initial=0))
        if size < least and max(least, longest) >= needed:
            return f"The buffer has {size} steps, and needs {least - size} more for min_steps={least}."
        within = "episode"
        if spans is not None:
            if not len(spans):
                lack = (
                    "no episode that has ended is left"
                    if self.demand.finished
                    else "filter has kept none of their episodes"
                )
                return f"The buffer has {size} steps, and {lack}."
            if spans.shifted is not None:
                within = "environment"
            if spans.returns and not self.demand.finished:
                within += f", each with the {max(spans.returns)} steps of its return"
            if longest >= needed and self.lacks_goals(spans):
                return f"Goal(other=) needs the steps of a second {within}, and the buffer has only one."
        if longest >= needed:
            return "None of the buffer's windows starts at a step that is wanted."
        if self.demand.reach:
            within += f", after the {self.demand.reach} that its fields read before it"
        return (
            f"A window needs {needed} steps of one {within}, and the buffer has at most {longest}: "
            f"add {needed - longest} more."
        )
