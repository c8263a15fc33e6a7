"""Stages that may cut an episode into several."""

from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.chain.bases import summary
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.stage import A, Stage
from episodepipes.chain.view import View
from episodepipes.core.episode import Episode
from episodepipes.pipes.filter import Skip


class Cutter(Stage[A, Episode]):
    """Goes through the episodes up front and keeps their pieces, so that the pipe can still seek."""

    @abstractmethod
    def _pieces(self, items: Iterator[A], skip: Skip) -> Iterator[Episode]:
        """`skip` reports steps that are left out."""

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        traits = self._recounted_(upstream)
        return traits if upstream.indexable and upstream.catalogue else traits.as_stream(self._name_)

    def _view_(self, upstream: View, place: Place) -> View:
        def pieces(skip: Skip) -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                yield from self._pieces(items, skip)

        def index() -> tuple[list[Episode], str, list[DataError]]:
            errors: list[DataError] = []
            episodes = list(pieces(errors.append))
            starts = np.array([episode.first_step for episode in episodes], np.int64)
            return episodes, f"{self._name_} giving {summary(episodes, starts)}", errors

        if not place.link.traits.indexable:
            return upstream.streamed(self._name_, pieces(place.run.skip))
        episodes, mark, errors = place.once(index)
        for error in errors:
            place.run.skip(error)
        place.run.share(place.link, episodes)
        return upstream.listing(mark, episodes)
