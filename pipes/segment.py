"""Every window of each episode."""

import copy
from collections.abc import Generator
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from episodepipes.base.names import digest
from episodepipes.chain.bases import Expand, located
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.placement import Pad, PerStep, Placement
from episodepipes.chain.view import Groups, View
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.episode import Episode, Segment, expect_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Items, Windows
from episodepipes.replay.demand import demand_at


@dataclass(eq=False)
class segment(Expand[Episode, Segment]):
    """Cut each episode into windows of `length` steps, in order. Nothing is read.

    - `stride` is the distance between starts; by default windows do not overlap.
    - `pad` lets windows hang over the "start", the "end" or "both", while `min_steps` of their steps are real.
    - Without it, where the stride would miss an episode's last steps, one more window ends with them, and overlaps
      the one before. `drop_last` leaves those steps out instead.
    - `margin=(before, after)` keeps windows that far from the ends, which leaves room for a `Field`'s offsets.
    - `length=None` gives single steps, whose batches have no time axis.
    - `where` keeps only the windows at whose first step it is true. It names a column, or is a function from the
      episode to one flag a step. Only that is read, once.

    Episodes too short for a window are reported by a warning, and by an error if all are.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": range(7)})])
    >>> [window.start for window in episodes | ep.segment(3)]
    [0, 3, 4]
    >>> [window.start for window in episodes | ep.segment(3, pad="start")]
    [-2, 1, 4]
    """

    length: int | None
    stride: int | None = None
    _: KW_ONLY
    pad: Pad = None
    min_steps: int = 1
    margin: tuple[int, int] = (0, 0)
    where: PerStep | None = None
    drop_last: bool = False

    def __post_init__(self) -> None:
        self._placement = Placement(self.length, self.stride, self.pad, self.min_steps, self.margin, self.drop_last)

    def count(self, item: Episode) -> int:
        return int(self._placement.count_windows(len(expect_episode(item, self))))

    def pick(self, item: Episode, k: int) -> Segment:
        return Segment(item, int(self._placement.find_starts(item.length, k)), self.length)

    def _kept_index(self, table: EpisodeTable) -> tuple[Ints, str, Ints | None]:
        """Each episode's first position, the fingerprint, and the positions that are kept, unless all are."""
        _, bounds, mark = self._index_(table)
        if self.where is None:
            return bounds, mark, None
        kept = np.flatnonzero(self._placement.weigh_table(table, self.where))
        return bounds, f"{mark}, where {len(kept)} are kept, {digest(kept)}", kept

    def _without_lost_steps(self, table: EpisodeTable, bounds: Ints, kept: Ints | None, reach: int) -> Ints | None:
        """The kept positions, but for windows whose fields `reach` back to steps that a buffer has dropped."""
        if not reach or not table.first_steps.any():
            return kept
        positions: Ints = np.arange(bounds[-1]) if kept is None else kept
        owners, parts = located(bounds, positions)
        whole: Array = (table.first_steps[owners] == 0) | (
            self._placement.find_starts(table.lengths[owners], parts) >= reach
        )
        return positions[whole]

    def _mark_(self) -> str:
        return self._placement.describe()

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        traits = super()._traits_(upstream, depth)
        return replace(traits, catalogue=False, windows=traits.indexable, tables=upstream.tables_of_windows())

    def _view_(self, upstream: View, place: Place) -> View:
        if self._placement.adds_last and not place.rules.last_window:
            dropping = copy.copy(self)
            placement = Placement(self.length, self.stride, None, self.min_steps, self.margin, drop_last=True)
            dropping._placement = placement  # noqa: SLF001
            return dropping._view_(upstream, place)
        if not place.link.traits.indexable:
            return super()._view_(upstream, place)
        table = place.once(lambda: self._placement.check_lengths(place.episodes(upstream), self))
        bounds, mark, kept = place.once(lambda: self._kept_index(table), self._mark_())
        if (live := place.link.incoming.live) is not None and live.stages is not None:
            kept = self._without_lost_steps(table, bounds, kept, demand_at(place).reach)
        place.run.share(place.link, [table])

        def get(positions: Ints) -> Items:
            owners, parts = located(bounds, positions if kept is None else kept[positions])
            if type(self).pick is not segment.pick:
                return [self.pick(table[owner], k) for owner, k in zip(owners.tolist(), parts.tolist(), strict=True)]
            return Windows(
                table,
                owners,
                self._placement.find_starts(table.lengths[owners], parts),
                self.length,
                room=self._placement.room,
            )

        own = bounds if kept is None else kept.searchsorted(bounds)
        return replace(
            upstream.renumbered(mark, get, int(own[-1])), groups=Groups(own, self._placement.stride), table=table
        )

    def _counts_of_(self, items: Any) -> Ints:
        return (
            self._placement.count_windows(items.lengths)
            if type(self).count is segment.count
            else super()._counts_of_(items)
        )

    def _parts_of_(self, items: Generator[Any, None, None], place: Place) -> Generator[Any, None, None]:
        total, short, longest = 0, 0, None
        with closing(items):
            for item in items:
                total += 1
                if len(episode := expect_episode(item, self)) < self._placement.shortest:
                    short, longest = short + 1, episode if longest is None else max(longest, episode, key=len)
                wanted = None if self.where is None else self._placement.weigh_windows(episode, self.where)
                yield from (self.pick(episode, k) for k in range(self.count(episode)) if wanted is None or wanted[k])
        self._placement.report_short(total, short, longest, self)
