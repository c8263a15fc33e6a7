"""Windows from a buffer as it is now."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from episodepipes.base.errors import DataError, NotReadyError, WorkerError
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.episode import Episode
from episodepipes.core.windows import Windows
from episodepipes.pipes.concat import concat
from episodepipes.pipes.n_step import n_step
from episodepipes.pipes.replay.columns import whole_of
from episodepipes.pipes.replay.lanes import ranges
from episodepipes.pipes.replay.returns import with_returns
from episodepipes.pipes.replay.spans import Spans
from episodepipes.pipes.replay.store import SERIAL
from episodepipes.pipes.replay.weights import Candidates, StepWeights
from episodepipes.pipes.segment import segment
from episodepipes.runtime.run import Run

if TYPE_CHECKING:
    from episodepipes.pipes.replay_buffer import ReplayBuffer

_ROUNDS = 6  # each with twice the draws, after which listing all windows costs less than guessing
_POLL = 0.005  # seconds between two looks at a buffer that is waited for


class Feed:
    """A buffer, seen through the stages that follow it. They treat each step alone, so they apply to all at once."""

    def __init__(self, buffer: "ReplayBuffer", stages: Sequence[Any] = ()) -> None:
        self.buffer = buffer
        self._shifted = stages[0].shifted if stages and isinstance(stages[0], concat) else None
        self._stages = stages[self._shifted is not None :]
        if any(isinstance(stage, concat) for stage in self._stages):
            raise TypeError(
                "To be sampled, concat must follow a ReplayBuffer directly; move the other stages after it."
            )
        self._returns = tuple(stage.n for stage in self._stages if isinstance(stage, n_step))
        if self._returns and self._shifted is not None:
            raise TypeError("n_step cannot follow a ReplayBuffer's concat, whose windows cross the ends of episodes.")
        self._moment: tuple[Any, int] = None, 0
        self._applied: dict[int, tuple[Episode, Episode]] = {}

    def _spans(self, owners: Ints) -> Spans:
        """Of these runs, or after `concat` of these lanes."""
        store = self.buffer._store_
        if self._moment[0] is not store.lanes.index or self._moment[1] != store.clock:
            self._whole = whole_of(store, self._shifted, self.buffer._lock_)
            self._moment = store.lanes.index, store.clock
        spans = (Spans.of_runs if self._shifted is None else Spans.of_lanes)(store, self._whole, owners)
        for place, stage in enumerate(self._stages):
            if isinstance(stage, n_step):
                with_returns(spans, stage)
                continue
            if place not in self._applied or self._applied[place][0] is not spans._whole_:
                self._applied[place] = spans._whole_, stage.apply(spans._whole_, None)
            spans._whole_ = self._applied[place][1]
        return spans

    def _all(self) -> Spans:
        store = self.buffer._store_
        lanes = store.lanes
        return self._spans(store.runs.here() if self._shifted is None else np.flatnonzero(lanes.oldest < lanes.end))

    def episodes(self) -> list[Episode]:
        self.buffer._catch_up_()
        with self.buffer._lock_:
            spans = self._all() if len(self.buffer) else []
        return list(spans)

    def when_ready(self, windows: segment, run: Run, draw: Callable[[], Windows | None]) -> Windows:
        """`draw()`, under the lock and with enough steps there. It gives None if there is no window yet."""
        buffer, began = self.buffer, time.monotonic()
        if windows._shortest_ > buffer.capacity:
            raise DataError(f"A window needs {windows._shortest_} steps, and the capacity is {buffer.capacity}.")
        while True:
            buffer._catch_up_()
            with buffer._lock_:
                if buffer._store_.size >= buffer.min_steps and (found := draw()) is not None:
                    return found
                if time.monotonic() - began >= buffer.wait:
                    raise NotReadyError(self._lack(windows))
            if run.workspace.stopping:
                raise WorkerError("The wait for the buffer's steps was given up, as its pipe was closed.")
            time.sleep(_POLL)

    def _lack(self, windows: segment) -> str:
        size, least, needed = len(self.buffer), self.buffer.min_steps, windows._shortest_
        longest = int(_usable(self._all()).max()) if size else 0
        if size < least and max(least, longest) >= needed:
            return f"The buffer has {size} steps, and needs {least - size} more for min_steps={least}."
        within = "episode" if self._shifted is None else "environment"
        within += f", each with the {max(self._returns)} steps of its return" if self._returns else ""
        return (
            f"A window needs {needed} steps of one {within}, and the buffer has at most {longest}: "
            f"add {needed - longest} more."
        )

    def by_episode(self, windows: segment, choose: Callable[[Ints], tuple[Ints, Ints]]) -> Windows | None:
        """`choose` gives episodes and starts from the lengths of all, so this costs more with more of them."""
        lengths = _usable(spans := self._all())
        return Windows(spans, *choose(lengths), windows.length) if lengths.max() >= windows._shortest_ else None

    def by_step(
        self, windows: segment, weights: StepWeights, count: int, rng: np.random.Generator, peeking: bool
    ) -> Windows | None:
        """Draws steps and keeps those that start a window, which costs the same at any size."""
        weights._serve_((windows._first_, windows._slack_, self._shifted is None, self._returns))
        serials = weights._queued_(count, partial(self._candidates, windows), windows._steps_, peeking)
        if (windows._first_, windows._slack_, windows._shortest_, self._returns) == (0, 1, 1, ()):
            drawn = weights._draw_(rng.random(count - len(serials)))
            if len(serials := np.append(serials, drawn) if len(serials) else drawn) == count:  # and any step will do
                spans, starts = self._around(serials)
                return Windows(spans, np.arange(count), starts, windows.length, room=windows._room_)
        for round_ in range(_ROUNDS + 1):
            lacking = count - len(serials)
            if round_ < _ROUNDS:
                drawn = weights._draw_(rng.random((lacking + lacking // 4 + 4) << round_))
            elif len(listed := self._listed(windows)):
                chances = weights._of_(listed) + 1e-300
                drawn = rng.choice(listed, lacking, p=chances / chances.sum())
            else:
                break
            spans, starts = self._around(serials := np.append(serials, drawn))
            found = _judged(spans, starts, windows)
            weights._never_(serials[found.never])
            if len(fit := np.flatnonzero(found.fit)[:count]) == count:
                return Windows(spans, fit, starts[fit], windows.length, room=windows._room_)
            serials = serials[fit]
        return None

    def _around(self, serials: Ints) -> tuple[Spans, Ints]:
        """What each of these steps lies in, and where."""
        store = self.buffer._store_
        owners, steps = store.places(serials)
        if self._shifted is not None:
            owners, steps = store.runs.lane[owners], store.runs.position[owners] + steps
        spans = self._spans(owners)
        spans.drawn = True
        return spans, steps - spans._first_steps_

    def _candidates(self, windows: segment, serials: Ints) -> Candidates:
        return _judged(*self._around(serials), windows)

    def _listed(self, windows: segment) -> Ints:
        """The serials of all steps that start a window."""
        spans, store = self._all(), self.buffer._store_
        places, index = ranges(spans._origins_ + windows._first_, windows._counts_(_usable(spans))), store.lanes.index
        serials: Ints = store.pool.arrays[SERIAL][index.slots[places if self._shifted is None else index.walk[places]]]
        return serials


def _usable(spans: Spans) -> Array:
    return np.asarray(np.maximum(spans.lengths - spans.unready, 0))


def _judged(spans: Spans, starts: Ints, windows: segment) -> Candidates:
    lengths, early, growing = _usable(spans), starts < windows._first_, spans.growing > 0
    room = lengths - windows._slack_ - starts
    fit = (room >= 0) & ~early & (lengths >= windows._shortest_)
    steps = spans._first_steps_ + starts - windows._first_
    return Candidates(fit, early | ~(fit | growing), fit & (room == 0), growing, steps)
