"""A buffer as the first stage of a pipe."""

from dataclasses import replace
from functools import partial
from typing import Any

from episodepipes.chain.link import Live, Place, Traits
from episodepipes.chain.stage import Stage
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode
from episodepipes.replay.feed import Feed
from episodepipes.replay.ring import Ring


class BufferSource(Stage[Any, Episode]):
    _name_ = "ReplayBuffer"

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        return replace(upstream, fixed=False, steady=False, blocking=True, live=Live(partial(Feed, self._ring), ()))

    def _view_(self, upstream: View, place: Place) -> View:
        return upstream.listing(self._name_, Feed(self._ring, (), place).episodes())
