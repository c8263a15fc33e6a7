"""Random windows, without end."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.errors import at_least, one_of
from episodepipes.base.names import digest
from episodepipes.chain.demand import find_least_starts
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.lottery import ANY_START, EpisodeLottery, EpisodeWeights, Offer, Start, WindowLottery
from episodepipes.chain.placement import Pad, PerStep, Placement, none_wanted
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Live, Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.draws import Generators, draw
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Items, Windows
from episodepipes.replay.chances import Uniform
from episodepipes.replay.feed import Feed, check_stages
from episodepipes.replay.step_draws import StepDraws
from episodepipes.replay.weights import StepWeights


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
    weights: EpisodeWeights | StepWeights = "windows"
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
        if upstream.live is not None:
            check_stages(upstream.live)
        if isinstance(self.weights, StepWeights):
            if not upstream.live or upstream.live.ring is not self.weights.ring:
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
        """Whether a buffer can draw the first steps of windows, rather than an episode and then a start."""
        alike = isinstance(self.weights, str) and self.weights == "windows" and self.where is None
        return (alike or isinstance(self.weights, StepWeights)) and self.start is None and self._placement.first >= 0

    def _weigh_windows(self, episode: Episode) -> Array:
        assert self.where is not None
        return self._placement.weigh_windows(episode, self.where)

    def _make_lottery(self, offer: Offer) -> EpisodeLottery | WindowLottery:
        if self.where is not None:
            return WindowLottery(offer, offer.table.evaluate(self._weigh_windows))
        assert not isinstance(self.weights, StepWeights)
        return EpisodeLottery(offer, self.weights, self.start)

    def _index(self, upstream: View, place: Place) -> tuple[EpisodeTable, EpisodeLottery | WindowLottery, Mark]:
        table = self._placement.check_lengths(place.episodes(upstream), self)
        least = find_least_starts(table, place)
        lottery = self._make_lottery(offer := Offer(table, self._placement, ANY_START if least is None else least))
        if not lottery.has_window:
            raise none_wanted(int(offer.counts.sum()))
        weights = digest((lottery.cumulative * 2**32).round().astype(np.int64))
        return table, lottery, self._mark(weights=weights, **summarise(table, offer.counts))

    def _mark(self, **data: Any) -> Mark:
        return mark_of("sample", {**self._placement.arguments(), "seed": self.seed}, **data)

    def _open_table(self, place: Place) -> View:
        upstream = place.upstream(gathered=True)
        table, lottery, mark = place.once(partial(self._index, upstream, place))
        place.run.share(place.link, [table])

        def get(positions: Ints) -> Windows:
            return lottery.draw(draw(place.key, positions * upstream.world_size + upstream.rank))

        return replace(upstream.renumbered(mark, get, None), table=table)

    def _open_(self, place: Place, start: int) -> View:
        live = place.link.incoming.live
        return (self._open_table(place) if live is None else self._open_buffer(live, place)).resumed(start)

    def _open_buffer(self, live: Live, place: Place) -> View:
        """Each request is drawn from a new table."""
        feed, generators = Feed(live, place), Generators(place.key)
        weights = self.weights if isinstance(self.weights, StepWeights) else StepWeights(feed.ring, Uniform())
        steps = StepDraws(feed, self._placement, weights) if self._by_step() else None

        def attempt(positions: Ints) -> Windows | None:
            if steps is not None:
                return steps.draw(len(positions), generators.at(positions[0]), place.run.inline)
            if (offer := feed.offer_all(self._placement)) is None:
                return None
            lottery = self._make_lottery(offer)
            return lottery.draw(draw(place.key, positions)) if lottery.has_window else None

        def get(positions: Ints) -> Items:
            if not len(positions):
                return feed.show_table(self.length)
            return feed.wait_for(self._placement, partial(attempt, positions))

        return NOTHING.renumbered(self._mark(), get, None)
