"""A buffer as the first stage of a pipe."""

from dataclasses import replace
from functools import partial
from typing import Any

from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Live, Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.episode import Episode
from episodepipes.replay.feed import Feed
from episodepipes.replay.ring import Ring


class BufferSource(Stage[Any, Episode]):
    _name_ = "ReplayBuffer"

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream, fixed=False, steady=False, blocking=True, live=Live(partial(Feed, self._ring), ()))

    def _open_(self, place: Place, start: int) -> View:
        return NOTHING.listing(mark_of(self._name_), Feed(self._ring, (), place).episodes()).resumed(start)
