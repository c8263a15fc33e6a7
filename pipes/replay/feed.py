"""Windows from a buffer as it is now."""

import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Segment
from episodepipes.pipes.concat import Offsets
from episodepipes.pipes.replay.lane import Lane, Run
from episodepipes.pipes.replay.weights import StepWeights
from episodepipes.pipes.segment import segment

if TYPE_CHECKING:
    from episodepipes.pipes.replay_buffer import ReplayBuffer

_ROUNDS = 6  # each with twice the draws, after which listing all windows costs less than guessing


class Span(NamedTuple):
    """What windows must stay in: an episode, or after `concat` an environment."""

    owner: Run | Lane
    lane: Lane
    start: int
    length: int
    growing: bool


class Feed(NamedTuple):
    buffer: "ReplayBuffer"
    shifted: Mapping[str, tuple[str, Offsets]] | None
    """What `concat` was given, if it comes between."""

    def _span(self, owner: Run | Lane) -> Span:
        if isinstance(owner, Lane):
            return Span(owner, owner, owner.oldest, owner.steps.end - owner.oldest, True)
        return Span(owner, owner.lane, owner.first_position + owner.start, owner.stop - owner.start, owner.open)

    def _spans(self) -> list[Span]:
        store = self.buffer._store_
        return list(map(self._span, store.runs.values() if self.shifted is None else store.lanes.values()))

    def _episode(self, owner: Run | Lane) -> Episode:
        return owner.joined(self.shifted or {}) if isinstance(owner, Lane) else owner.episode(owner.start)

    def episodes(self) -> list[Episode]:
        with self.buffer._changed_:
            return [self._episode(span.owner) for span in self._spans() if span.length]

    def _segments(self, found: list[tuple[Run | Lane, int]], windows: segment) -> list[Segment]:
        episodes = {owner: self._episode(owner) for owner in dict(found)}
        return [Segment(episodes[owner], start, windows.length) for owner, start in found]

    def _wait(self, windows: segment) -> None:
        if windows._shortest_ > self.buffer.capacity:
            raise DataError(f"A window needs {windows._shortest_} steps, and the capacity is {self.buffer.capacity}.")

        def ready() -> bool:
            store = self.buffer._store_
            owners = reversed(store.runs.values()) if self.shifted is None else store.lanes.values()
            long_enough = (self._span(owner).length >= windows._shortest_ for owner in owners)
            return store.size >= self.buffer.min_steps and any(long_enough)

        if not self.buffer._changed_.wait_for(ready, min(self.buffer.wait, threading.TIMEOUT_MAX)):
            size, least = len(self.buffer), self.buffer.min_steps
            longest = max((span.length for span in self._spans()), default=0)
            needed, within = windows._shortest_, "episode" if self.shifted is None else "environment"
            if size < least >= needed:
                raise DataError(f"The buffer has {size} steps, and needs {least - size} more for min_steps={least}.")
            raise DataError(
                f"A window needs {needed} steps of one {within}, and the buffer has at most {longest}: "
                f"add {needed - longest} more."
            )

    def by_episode(self, windows: segment, choose: Callable[[Ints], tuple[Ints, Ints]]) -> list[Segment]:
        """`choose` gives episodes and starts from the lengths of all, so this costs more with more of them."""
        with self.buffer._changed_:
            self._wait(windows)
            spans = [span for span in self._spans() if span.length]
            chosen, starts = choose(np.array([span.length for span in spans], np.int64))
            return self._segments([(spans[n].owner, s) for n, s in zip(chosen, starts.tolist(), strict=True)], windows)

    def by_step(self, windows: segment, weights: StepWeights, count: int, rng: np.random.Generator) -> list[Segment]:
        """Draws steps and keeps those that start a window, which costs the same at any size."""
        with self.buffer._changed_:
            self._wait(windows)
            weights._serve_((windows._first_, windows._slack_, self.shifted is None))
            found: list[tuple[Run | Lane, int]] = []
            for round_ in range(_ROUNDS):
                found += self._starting(windows, weights, weights._draw_(rng.random((count - len(found)) << round_)))
                if len(found) >= count:
                    return self._segments(found[:count], windows)
            store, first = self.buffer._store_, windows._first_
            ranges = [(span.lane, span.start + first, int(windows._counts_(span.length))) for span in self._spans()]
            serials = np.concatenate([store.serials(lane, start, start + size) for lane, start, size in ranges if size])
            chances = weights._of_(serials) + 1e-300
            drawn = rng.choice(serials, count - len(found), p=chances / chances.sum())
            return self._segments(found + self._starting(windows, weights, drawn), windows)

    def _starting(self, windows: segment, weights: StepWeights, serials: Ints) -> list[tuple[Run | Lane, int]]:
        found, never = [], []
        for serial, (run, step) in zip(serials.tolist(), self.buffer._store_.places(serials), strict=True):
            span = self._span(run if self.shifted is None else run.lane)
            start = run.first_position + step - span.start
            if span.length >= windows._shortest_ and windows._first_ <= start <= span.length - windows._slack_:
                found.append((span.owner, start))
            elif start < windows._first_ or not span.growing:
                never.append(serial)
        weights._never_(np.array(never, np.int64))
        return found
