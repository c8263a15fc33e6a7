"""The index of `segment`: from positions to the windows of a table's episodes."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from episodepipes.base.names import digest
from episodepipes.chain.demand import demand_at, find_least_starts
from episodepipes.chain.fingerprint import Mark, mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.placement import PerStep, Placement
from episodepipes.chain.view import Groups, View, find_bounds, locate_parts
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Segment, count_unreadable, expect_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Items, Windows


@dataclass(frozen=True)
class _WindowIndex:
    table: EpisodeTable
    bounds: Ints
    """Each episode's first position, and the end."""
    kept: Ints | None
    """The positions that are kept, unless all are."""
    summary: Mark


@dataclass(frozen=True)
class Segmenter:
    """The machinery of `segment`. `count` and `pick` are a subclass's own, which take the arithmetic's place."""

    placement: Placement
    where: PerStep | None
    count: Callable[[Episode], int] | None
    pick: Callable[[Episode, int], Segment] | None

    def open(self, place: Place) -> View:
        placed = self.placement.arguments()
        settled = {*placed, "where", "drop_last", "seed"}  # which leaves the attributes of a subclass
        further = {name: value for name, value in place.link.arguments.items() if name not in settled}
        mark = mark_of(place.link.stage._name_, placed | further)
        upstream = place.upstream(gathered=place.link.traits.indexable)
        if not place.link.traits.indexable:
            return upstream.streamed(mark, self._stream(upstream, place))
        index = place.once(lambda: self._index(place.episodes(upstream), place))
        table, bounds, kept, placement = index.table, index.bounds, self._drop_lost_steps(index, place), self.placement
        place.run.share(place.link, [table])

        def get(positions: Ints) -> Items:
            owners, parts = locate_parts(bounds, positions if kept is None else kept[positions])
            if self.pick is not None:
                return [self.pick(table[owner], k) for owner, k in zip(owners.tolist(), parts.tolist(), strict=True)]
            starts = placement.find_starts(table.lengths[owners], parts)
            return Windows(table, owners, starts, placement.length, room=placement.room)

        own = bounds if kept is None else kept.searchsorted(bounds)
        view = upstream.renumbered(mark | index.summary, get, int(own[-1]))
        return replace(view, groups=Groups(own, placement.stride), table=table)

    def _index(self, table: EpisodeTable, place: Place) -> _WindowIndex:
        self.placement.check_lengths(table, place.link.stage)
        if self.count is None:
            counts = self.placement.count_windows(table.lengths)
        else:
            counts = np.array(list(map(self.count, table)), np.int64)
        bounds, summary = find_bounds(counts, place.link.stage._name_), summarise(table, counts)
        if self.where is None:
            return _WindowIndex(table, bounds, None, summary)
        kept = np.flatnonzero(self.placement.weigh_table(table, self.where))
        return _WindowIndex(table, bounds, kept, summary | {"kept": len(kept), "choice": digest(kept)})

    def _drop_lost_steps(self, index: _WindowIndex, place: Place) -> Ints | None:
        """The kept positions, but for windows whose fields reach back to steps that a buffer has dropped."""
        if (least := find_least_starts(index.table, place)) is None:
            return index.kept
        positions: Ints = np.arange(index.bounds[-1]) if index.kept is None else index.kept
        owners, parts = locate_parts(index.bounds, positions)
        starts: Ints = self.placement.find_starts(index.table.lengths[owners], parts)
        return positions[starts >= least[owners]]

    def _stream(self, upstream: View, place: Place) -> Generator[Any, None, None]:
        stage: Any = place.link.stage
        total, short, longest, reach = 0, 0, None, demand_at(place).reach
        with closing(place.values(upstream)) as items:
            for item in items:
                total += 1
                if len(episode := expect_episode(item, stage)) < self.placement.shortest:
                    short, longest = short + 1, episode if longest is None else max(longest, episode, key=len)
                wanted = None if self.where is None else self.placement.weigh_windows(episode, self.where)
                windows = (stage.pick(episode, k) for k in range(stage.count(episode)) if wanted is None or wanted[k])
                least = count_unreadable(episode, reach)
                yield from (window for window in windows if not least or window.start >= least)
        self.placement.report_short(total, short, longest, stage)
