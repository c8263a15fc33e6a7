"""The index of `sample`: from positions to random windows of a table's episodes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.names import digest
from episodepipes.chain.demand import find_least_starts
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.lottery import ANY_START, EpisodeLottery, EpisodeWeights, Offer, Start, WindowLottery
from episodepipes.chain.placement import PerStep, Placement, none_wanted
from episodepipes.chain.view import View
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.draws import draw
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows


@dataclass(frozen=True)
class SampleRule:
    """The arguments of `sample`, but for weights that only a buffer has."""

    placement: Placement
    weights: EpisodeWeights
    start: Start | None
    where: PerStep | None
    seed: int

    @property
    def is_uniform(self) -> bool:
        """Whether all windows are equally likely, and start at a real step."""
        by_windows = isinstance(self.weights, str) and self.weights == "windows"
        return by_windows and self.where is None and self.start is None and self.placement.first >= 0

    def make_lottery(self, offer: Offer) -> EpisodeLottery | WindowLottery:
        if self.where is not None:
            return WindowLottery(offer, offer.table.evaluate(self._weigh_windows))
        return EpisodeLottery(offer, self.weights, self.start)

    def _weigh_windows(self, episode: Episode) -> Array:
        assert self.where is not None
        return self.placement.weigh_windows(episode, self.where)

    def mark(self, **data: Any) -> Mark:
        return mark_of("sample", {**self.placement.arguments(), "seed": self.seed}, **data)

    def open(self, place: Place) -> View:
        upstream = place.upstream(gathered=True)
        table, lottery, mark = place.once(partial(self._index, upstream, place))
        place.run.share(place.link, [table])

        def get(positions: Ints) -> Windows:
            return lottery.draw(draw(place.key, positions * upstream.world_size + upstream.rank))

        return replace(upstream.renumbered(mark, get, None), table=table)

    def _index(self, upstream: View, place: Place) -> tuple[EpisodeTable, EpisodeLottery | WindowLottery, Mark]:
        table = self.placement.check_lengths(place.episodes(upstream), place.link.stage)
        least = find_least_starts(table, place)
        lottery = self.make_lottery(offer := Offer(table, self.placement, ANY_START if least is None else least))
        if not lottery.has_window:
            raise none_wanted(int(offer.counts.sum()))
        weights = digest((lottery.cumulative * 2**32).round().astype(np.int64))
        return table, lottery, self.mark(weights=weights, **summarise(table, offer.counts))
