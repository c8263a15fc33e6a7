"""Stages that may cut an episode into several."""

from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.sieve import Skip
from episodepipes.chain.stage import A, Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode


class Cutter(Stage[A, Episode]):
    """Goes through the episodes up front and keeps their pieces, so that the pipe can still seek."""

    @abstractmethod
    def _pieces(self, items: Iterator[A], skip: Skip) -> Iterator[Episode]:
        """`skip` reports steps that are left out."""

    def _traits_(self, upstream: Traits) -> Traits:
        traits = upstream.as_recounted(self._name_)
        return traits if upstream.indexable and upstream.catalogue else traits.as_stream(self._name_)

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream()

        def pieces(skip: Skip) -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                yield from self._pieces(items, skip)

        def index() -> tuple[list[Episode], Mark, list[DataError]]:
            errors: list[DataError] = []
            episodes = list(pieces(errors.append))
            starts = np.array([episode.first_step for episode in episodes], np.int64)
            return episodes, mark_of(self._name_, made=summarise(episodes, starts)), errors

        if not place.link.traits.indexable:
            return upstream.streamed(mark_of(self._name_), pieces(place.run.skip)).resumed(start)
        episodes, mark, errors = place.once(index)
        for error in errors:
            place.run.skip(error)
        place.run.share(place.link, episodes)
        return upstream.listing(mark, episodes).resumed(start)
