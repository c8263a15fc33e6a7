"""Leaving items out, as `filter`, `split` and `max_errors` do."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.names import digest
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.column import ArrayColumn
from episodepipes.core.episode import Episode
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.table import EpisodeTable

Skip = Callable[[DataError], None]

_MOST_HELD = 2**30  # bytes of arrays in the episodes that stay. Beyond that, they are made again when they are wanted.


@dataclass
class Sifted:
    positions: Ints
    table: EpisodeTable | None
    """The items that stay, if they are episodes."""
    errors: list[DataError] = field(default_factory=list)


class Sieve(Passthrough):
    """Goes through files and episodes up front, so that the pipe can still seek, and through all else as a stream."""

    _by_table = False
    """Whether it sifts a table without making its episodes."""

    @abstractmethod
    def _sift(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        """The items that stay, with their positions. `skip` reports one that goes because it is damaged."""

    def _sift_table(self, table: EpisodeTable, skip: Skip) -> list[int]:
        """The places of the episodes that stay."""
        return [position for position, _ in self._sift(iter(table), skip)]

    def _traits_(self, upstream: Traits) -> Traits:
        upstream.check_reordering(self._name_)
        traits = upstream.as_indexed(self._name_)
        return replace(traits, workers=upstream.workers) if upstream.listable else traits

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream(gathered=self._by_table and place.link.traits.indexable)

        def stream() -> Generator[Any, None, None]:
            with closing(place.values(upstream)) as items:
                yield from (item for _, item in self._sift(items, place.run.skip))

        if not place.link.traits.indexable:
            return upstream.streamed(mark_of(self._name_), stream()).resumed(start)
        sifted = place.once(lambda: self._sift_all(upstream, place))
        for error in sifted.errors:
            place.run.skip(error)
        kept = sifted.positions
        mark = mark_of(self._name_, kept=len(kept), choice=digest(kept))
        view = upstream.renumbered(mark, lambda positions: upstream.get(kept[positions]), len(kept))
        return (view if sifted.table is None else place.show_table(view, sifted.table)).resumed(start)

    def _sift_all(self, upstream: View, place: Place) -> Sifted:
        errors: list[DataError] = []
        if (table := upstream.episodes) is not None:
            places = np.array(self._sift_table(table, errors.append), np.int64)
            return Sifted(places, table.take(places), errors)
        positions, held, room = [], [], _MOST_HELD
        with closing(place.values(upstream)) as items:
            for position, item in self._sift(items, errors.append):
                positions.append(position)
                room = room - _count_bytes(item) if isinstance(item, Episode) and room >= 0 else -1
                if room >= 0:
                    held.append(item)
                else:
                    held.clear()
        return Sifted(np.array(positions, np.int64), EpisodeTable.of(held) if held else None, errors)


def _count_bytes(episode: Episode) -> int:
    """The bytes of the episode's columns that are arrays in memory."""
    if isinstance(episode.columns, LazyColumns):
        return 0
    arrays = [column for column in episode.columns.values() if isinstance(column, ArrayColumn)]
    return sum(len(column) * column._layout_().nbytes for column in arrays)
