"""A buffer as the first stage of a pipe."""

from dataclasses import replace
from typing import Any

from episodepipes.chain.demand import demand_at
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Live, Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.episode import Episode, flattened
from episodepipes.replay.feed import Feed
from episodepipes.replay.ring import Ring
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


def note_ids(ring: Ring, batches: View, place: Place, name: str) -> View:
    """Wrap the view of `collate`, so that the buffer knows the unmarked ids under `name` for its own."""
    marked = any(link.stage._name_ == "sample" or link.branches for link in place.link.walk())
    if marked or demand_at(place).shared or not ring.takes_ids():
        return batches

    def note(batch: Any) -> Any:
        ring.owner.note_unmarked(dict(flattened(batch))[name])
        return batch

    return replace(batches, get=lambda positions: [later(note, item) for item in batches.get(positions)])
