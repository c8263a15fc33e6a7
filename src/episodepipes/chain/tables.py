"""The kind of stage that turns a table of episodes into another."""

from abc import abstractmethod
from collections.abc import Generator
from contextlib import closing
from typing import Any

from episodepipes.chain.bases import Map, map_view
from episodepipes.chain.context import Context
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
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

    def _traits_(self, upstream: Traits) -> Traits:
        if self.separable:
            return upstream.as_indexed(self._name_)
        upstream.check_index(self._name_)
        return upstream.as_recounted(self._name_)

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream(gathered=place.link.traits.indexable)

        def stream() -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                for item in items:
                    yield from self.transform(EpisodeTable.of([expect_episode(item, self)]))

        def index() -> tuple[EpisodeTable, Mark]:
            if not isinstance(table := self.transform(given := place.episodes(upstream)), EpisodeTable):
                raise TypeError(f"{self._name_}.transform must give an EpisodeTable; make one with EpisodeTable.of.")
            return table, mark_of(self._name_, **summarise(given), made=summarise(table, table.first_steps))

        if not place.link.traits.indexable:
            return upstream.streamed(mark_of(self._name_), stream()).resumed(start)
        table, mark = place.once(index)
        return place.show_table(upstream.listing(mark, table), table).resumed(start)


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

    @abstractmethod
    def edit(self, episode: Episode) -> Episode: ...

    def count_steps(self, table: EpisodeTable) -> Ints:
        """The lengths that the table's episodes will have."""
        return table.lengths

    def apply(self, item: Episode, context: Context) -> Episode:
        return self.edit(expect_episode(item, self))

    def transform(self, table: EpisodeTable) -> EpisodeTable:
        return table.map(self.edit, self.count_steps(table))

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream(start, gathered=place.gathered, rows=place.rows)
        # Files that are not opened yet stay so until their turn, and those of other ranks for good.
        if (given := upstream.episodes) is None or self.workers != 0:
            return map_view(self, upstream, place)
        return place.show_table(upstream, place.once(lambda: self.transform(given)))
