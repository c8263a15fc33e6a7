"""The kind of stage that turns a table of episodes into another."""

from abc import abstractmethod
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from episodepipes.chain.bases import Context, Map, summary
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.stage import Stage
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.table import EpisodeTable


class TableStage(Stage[Episode, Episode]):
    """A stage that turns the `EpisodeTable` of all episodes into another, through `transform`. The pipe can still seek.

    The result must depend on the table alone, since it is kept between epochs. Set `separable` if `transform` treats
    each episode alone: the stage can then follow a stream, where it gets a table of one episode at a time.

    >>> import episodepipes as ep
    >>> class Longest(TableStage):
    ...     def transform(self, table):
    ...         return table.take(table.lengths.argsort()[-2:])
    >>> [len(episode) for episode in ep.source([ep.Episode.from_arrays({"x": [0] * n}) for n in (5, 2, 9)]) | Longest()]
    [5, 9]
    """

    separable: bool = False
    stepwise: bool = False

    @abstractmethod
    def transform(self, table: EpisodeTable) -> EpisodeTable: ...

    @property
    def _stepwise_(self) -> bool:  # type: ignore[override]
        return self.stepwise

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        if not self.separable:
            self._need_index_(upstream)
            return self._recounted_(upstream)
        traits = self._recounted_(upstream)
        return traits if upstream.indexable and upstream.catalogue else traits.as_stream(self._name_)

    def _view_(self, upstream: View, place: Place) -> View:
        def stream() -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                for item in items:
                    yield from self.transform(EpisodeTable.of([expect_episode(item, self)]))

        def index() -> tuple[EpisodeTable, str]:
            table = self.transform(given := place.episodes(upstream))
            if self.separable:
                return table, f"{self._name_} giving {summary(table, table.first_steps)}"
            return table, f"{self._name_} of {summary(given, np.empty(0, np.int64))}"

        if not place.link.traits.indexable:
            return upstream.streamed(self._name_, stream())
        table, mark = place.once(index)
        return place.show_table(upstream.listing(mark, table), table)


class EpisodeMap(Map[Episode, Episode], TableStage):
    """A `Map` that `edit`s each episode's keys or columns, and does so only for the episodes that are wanted.

    The result must depend on the episode alone, and keep its id. If its length changes, `count_steps` must say how.

    >>> import dataclasses, episodepipes as ep
    >>> class Twin(EpisodeMap):
    ...     def edit(self, episode):
    ...         return dataclasses.replace(episode, columns={"x": episode["x"], "twin": episode["x"]})
    >>> list((ep.source([ep.Episode.from_arrays({"x": [1]})]) | Twin()).peek())
    ['x', 'twin']
    """

    constant = True
    separable = True
    _any_thread_ = True

    @abstractmethod
    def edit(self, episode: Episode) -> Episode: ...

    def count_steps(self, table: EpisodeTable) -> Ints:
        """The lengths that the table's episodes will have."""
        return table.lengths

    def apply(self, item: Episode, context: Context) -> Episode:
        return self.edit(expect_episode(item, self))

    def transform(self, table: EpisodeTable) -> EpisodeTable:
        return table.map(self.edit, self.count_steps(table))

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        return Map._traits_(self, upstream, depth)

    def _view_(self, upstream: View, place: Place) -> View:
        # Files that are not opened yet stay so until their turn, and those of other ranks for good.
        if (given := upstream.episodes) is None or self.workers != 0:
            return Map._view_(self, upstream, place)
        return place.show_table(upstream, place.transform_once(given, self.transform))
