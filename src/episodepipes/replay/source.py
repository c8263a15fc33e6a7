"""A buffer as the first stage of a pipe."""

from dataclasses import replace
from functools import partial
from typing import Any

from episodepipes.chain.demand import demand_at
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Place
from episodepipes.chain.sampling import SampleRule
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Live, Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.arrays import Ints
from episodepipes.core.draws import Generators, draw
from episodepipes.core.episode import Episode
from episodepipes.core.nesting import flattened
from episodepipes.core.windows import Items, Windows
from episodepipes.replay.chances import Uniform
from episodepipes.replay.feed import Feed
from episodepipes.replay.ring import Ring
from episodepipes.replay.step_draws import StepDraws
from episodepipes.replay.weights import StepWeights
from episodepipes.runtime.job import later


class BufferSource(Stage[Any, Episode]):
    """Lists the episodes that are there when an epoch starts. `sample` does not open it, but asks a `Feed`."""

    _name_ = "ReplayBuffer"

    def __init__(self, ring: Ring) -> None:
        self._live = Live(ring)

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream, fixed=False, steady=False, blocking=True, live=self._live)

    def _open_(self, place: Place, start: int) -> View:
        return NOTHING.listing(mark_of(self._name_), Feed(self._live, place).list_episodes()).resumed(start)


def sample_buffer(rule: SampleRule, weights: StepWeights | None, live: Live, place: Place) -> View:
    """The view of `sample` on a buffer, which draws each request from a new table.

    A uniform rule draws the windows' first steps, by `weights` if given. Any other draws an episode, and then a start.
    """
    feed, generators = Feed(live, place), Generators(place.key)
    steps = StepDraws(feed, rule.placement, weights or StepWeights(feed.ring, Uniform())) if rule.is_uniform else None

    def attempt(positions: Ints) -> Windows | None:
        if steps is not None:
            return steps.draw(len(positions), generators.at(positions[0]), place.run.inline)
        if (offer := feed.offer_all(rule.placement)) is None:
            return None
        lottery = rule.make_lottery(offer)
        return lottery.draw(draw(place.key, positions)) if lottery.has_window else None

    def get(positions: Ints) -> Items:
        if not len(positions):
            return feed.show_table(rule.placement.length)
        return feed.wait_for(rule.placement, partial(attempt, positions))

    return NOTHING.renumbered(rule.mark(), get, None)


def note_ids(ring: Ring, batches: View, place: Place, name: str) -> View:
    """Wrap the view of `collate`, so that the buffer knows the unmarked ids under `name` for its own."""
    marked = any(link.stage._name_ == "sample" or link.branches for link in place.link.walk())
    if marked or demand_at(place).shared or not ring.takes_ids():
        return batches

    def note(batch: Any) -> Any:
        ring.owner.note_unmarked(dict(flattened(batch))[name])
        return batch

    return replace(batches, get=lambda positions: [later(note, item) for item in batches.get(positions)])
