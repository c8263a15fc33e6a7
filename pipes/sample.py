"""Random windows, without end."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from episodepipes.base.errors import at_least, one_of
from episodepipes.base.names import digest
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.placement import Pad, PerStep, Placement
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import NOTHING, View, locate_parts
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.draws import Bits, Generators, below, draw, fraction
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.replay.chances import Uniform
from episodepipes.replay.feed import Feed
from episodepipes.replay.weights import StepWeights

Weights = Literal["windows", "steps", "episodes"] | Sequence[float] | Array | Callable[[Ints], Any] | StepWeights
Start = Callable[[Ints, Callable[[int | Ints], Ints]], Ints]


@dataclass(eq=False)
class sample(Stage[Episode, Segment]):
    """Draw windows of `length` steps for ever, with replacement: an episode by `weights`, then a start in it.

    - `weights` makes all "windows" equally likely, or all "episodes", or episodes as likely as they have "steps".
      It may also be one number for each episode, or a function from the array of their lengths to such numbers.
      A `ReplayBuffer` also offers `recency()`, `priorities()` and `newest_first()`.
    - Starts are uniform among those of `segment(length, stride=1, pad=, min_steps=, margin=)`. For another rule,
      `start(lengths, below)` gives an array of starts for episodes of those lengths; each call of `below(n)` draws
      an array of whole numbers in [0, n).
    - With `where`, each window is as likely as the flag or weight at its first step. It names a column, or is a
      function from the episode to one number a step, and takes the place of `weights` and `start`.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": range(7)})])
    >>> sorted({window.start for window in episodes | ep.sample(5) | ep.take(50)})
    [0, 1, 2]
    """

    length: int | None
    weights: Weights = "windows"
    _: KW_ONLY
    start: Start | None = None
    pad: Pad = None
    min_steps: int = 1
    margin: tuple[int, int] = (0, 0)
    seed: int = 0
    where: PerStep | None = None

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        if isinstance(self.weights, str):
            one_of(("windows", "steps", "episodes"), weights=self.weights)
        if self.where is not None and (self.start or not isinstance(self.weights, str) or self.weights != "windows"):
            raise ValueError("where= takes the place of weights= and start=.")
        self._placement = Placement(self.length, 1, self.pad, self.min_steps, self.margin, drop_last=False)

    def _traits_(self, upstream: Traits) -> Traits:
        upstream.check_index(self._name_)
        if upstream.live is not None and upstream.live.stages is None:
            raise TypeError(
                "Between a ReplayBuffer and sample there can be only concat, n_step, select, rename, normalize and "
                "derive(per_step=True); a Field can do the rest."
            )
        if upstream.live and self.where is not None:
            raise TypeError("A ReplayBuffer's steps are weighed by its priorities(), and not by where=.")
        feed = upstream.live and upstream.live.feed(upstream.live.stages)
        if isinstance(self.weights, StepWeights):
            if not feed or feed.ring is not self.weights.ring:
                raise TypeError("These weights belong to a ReplayBuffer that is not this pipe's source.")
            if not self._by_step():
                raise TypeError('A buffer\'s weights choose the start, so start= and pad="start" cannot go with them.')
        # As a stream, a live pipe is asked for one batch at a time.
        forward_only = "a ReplayBuffer" if upstream.live else None
        endless = replace(upstream, sized=False, endless=True, fixed=False, workers=None, forward_only=forward_only)
        tables = replace(upstream, catalogue=True).tables_of_windows()  # it goes through whatever it is given
        drawn = endless.as_drawn("sample")
        return replace(drawn, catalogue=False, windows=False, scattered=True, span=self.length, tables=tables)

    def _by_step(self) -> bool:
        stepwise = isinstance(self.weights, StepWeights) or (
            isinstance(self.weights, str) and self.weights == "windows"
        )
        return stepwise and self.start is None and self._placement.first >= 0

    def _cumulative(self, lengths: Ints, counts: Ints) -> Array:
        if isinstance(self.weights, str):
            given = {"windows": counts, "steps": lengths, "episodes": np.ones_like(counts)}[self.weights]
        else:
            given = np.asarray(self.weights(lengths.copy()) if callable(self.weights) else self.weights)
        if given.shape != counts.shape:
            raise ValueError(f"weights has shape {list(given.shape)}, but there are {len(counts)} episodes.")
        cumulative: Array = np.cumsum(given * (counts > 0), dtype=np.float64)
        if (given < 0).any() or not 0 < cumulative[-1] < np.inf:
            raise ValueError("weights must be finite, not negative, and not zero for all episodes that have a window.")
        cumulative /= cumulative[-1]
        return cumulative

    def _drawn(self, keys: Bits, lengths: Ints, cumulative: Array) -> tuple[Ints, Ints]:
        """An episode and a start for each key."""
        draws = (draw(keys, np.array([turn])) for turn in itertools.count())
        chosen = cumulative.searchsorted(fraction(next(draws)), "right")
        if self.start is None:
            return chosen, self._placement.first + below(next(draws), self._placement.count_windows(lengths[chosen]))
        starts = np.asarray(self.start(lengths[chosen], lambda limit: below(next(draws), _positive(limit))))
        if starts.shape != chosen.shape or starts.dtype.kind not in "iu":
            raise ValueError("start must give one whole number for each length that it is given.")
        return chosen, starts.astype(np.int64)

    def _index(self, table: EpisodeTable) -> tuple[EpisodeTable, Array, Mark]:
        counts = self._placement.count_windows(self._placement.check_lengths(table, self).lengths)
        if self.where is None:
            cumulative = self._cumulative(table.lengths, counts)
        else:  # of windows, rather than of episodes
            cumulative = self._placement.weigh_table(table, self.where).cumsum(dtype=np.float64)
            cumulative /= cumulative[-1]
        weights = digest((cumulative * 2**32).round().astype(np.int64))
        mark = self._mark(weights=weights, **summarise(table, counts))
        return table, cumulative, mark

    def _mark(self, **data: Any) -> Mark:
        return mark_of("sample", {**self._placement.arguments(), "seed": self.seed}, **data)

    def _draw_from_table(self, upstream: View, place: Place) -> View:
        table, cumulative, mark = place.once(lambda: self._index(place.episodes(upstream)))
        place.run.share(place.link, [table])
        room = self._placement.room if self.start is None else (-1, -1)
        bounds = np.append(0, self._placement.count_windows(table.lengths).cumsum())

        def get(positions: Ints) -> Windows:
            keys = draw(place.key, positions * upstream.world_size + upstream.rank)
            if self.where is not None:
                episodes, parts = locate_parts(bounds, cumulative.searchsorted(fraction(keys), "right"))
                return Windows(table, episodes, self._placement.first + parts, self.length, room=room)
            return Windows(table, *self._drawn(keys, table.lengths, cumulative), self.length, room=room)

        return replace(upstream.renumbered(mark, get, None), table=table)

    def _open_(self, place: Place, start: int) -> View:
        if (live := place.link.incoming.live) is None:
            return self._draw_from_table(place.upstream(gathered=True), place).resumed(start)
        feed: Feed = live.feed(live.stages, place)
        windows, by_step, generators = self._placement, self._by_step(), Generators(place.key)
        weights = self.weights if isinstance(self.weights, StepWeights) else StepWeights(feed.ring, Uniform())

        def choose(positions: Ints, lengths: Ints) -> tuple[Ints, Ints]:
            cumulative = self._cumulative(lengths, windows.count_windows(lengths))
            return self._drawn(draw(place.key, positions), lengths, cumulative)

        def attempt(positions: Ints) -> Windows | None:
            if by_step:
                return feed.by_step(windows, weights, len(positions), generators.at(positions[0]), place.run.inline)
            return feed.by_episode(windows, partial(choose, positions))

        def get(positions: Ints) -> Windows:
            return feed.when_ready(windows, place.run, partial(attempt, positions))

        mark = self._mark()
        return NOTHING.renumbered(mark, get, None).resumed(start)


def _positive(limit: int | Ints) -> int | Ints:
    at_least(1, n=int(np.min(limit)))
    return limit
