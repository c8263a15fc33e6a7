"""Every window of each episode."""

import copy
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from episodepipes.base.errors import DataError, DataWarning, at_least, none_or_at_least, one_of, quoted
from episodepipes.base.names import digest
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Expand, located
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.view import Groups, View
from episodepipes.core.arrays import Array, Ints, as_array
from episodepipes.core.episode import Episode, Segment, expect_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Items, Windows
from episodepipes.reading.pages import scratch_reading
from episodepipes.replay.demand import demand_at

PerStep = str | Callable[[Episode], Any]
Pad = Literal["start", "end", "both"] | None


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
        none_or_at_least(1, length=self.length, stride=self.stride)
        at_least(1, min_steps=self.min_steps)
        one_of((None, "start", "end", "both"), pad=self.pad)
        if np.shape(self.margin) != (2,):
            raise TypeError(f"margin must be a pair (before, after), not {self.margin!r}.")
        before, after = self.margin
        at_least(0, margin=min(before, after))
        self._steps_ = int(self.length or 1)
        self._stride = int(self.stride or self._steps_)
        if self.min_steps > self._steps_:
            raise ValueError(f"min_steps={self.min_steps} is more than a window's {self._steps_} steps.")
        at_start, at_end = self.pad in ("start", "both"), self.pad in ("end", "both")
        if (before and at_start) or (after and at_end):
            raise ValueError(f"pad={self.pad!r} and margin={self.margin} ask for opposite things at the same end.")
        if self.drop_last and self.pad:
            raise ValueError(f"drop_last is for windows without padding, and cannot go with pad={self.pad!r}.")
        self._adds_last = self.pad is None and self._stride > 1 and not self.drop_last
        overhang = self._steps_ - self.min_steps
        self._first_ = int(before - overhang * at_start)  # the least start
        self._slack_ = int(self._steps_ + after - overhang * at_end)  # the episode's length less the greatest start
        self._room_ = self._first_, self._slack_ - self._steps_
        self._shortest_ = int(before + after + (self.min_steps if self.pad else self._steps_))

    def count(self, item: Episode) -> int:
        return int(self._counts_(len(expect_episode(item, self))))

    def pick(self, item: Episode, k: int) -> Segment:
        return Segment(item, int(self._starts_(item.length, k)), self.length)

    def _counts_(self, steps: Any) -> Any:
        """For one length, or an array of them."""
        reach = steps - self._slack_ - self._first_
        if self._adds_last:
            reach = reach + self._stride - 1
        return (reach // self._stride + 1) * (steps >= self._shortest_)

    def _starts_(self, steps: Any, k: Any) -> Any:
        """Of the windows `k` of episodes of `steps`. With `pad="start"` all are moved, so the last ends at the end."""
        if self._adds_last:
            return np.minimum(self._first_ + k * self._stride, steps - self._slack_)
        skipped = (steps - self._slack_ - self._first_) % self._stride if self.pad == "start" else 0
        return self._first_ + skipped + k * self._stride

    def _at_starts_(self, episode: Episode, rule: PerStep) -> Array:
        """The rule's number for each window's first real step."""
        if not (count := self.count(episode)):
            return np.zeros(0)
        with scratch_reading():
            values = as_array(episode[rule][:] if isinstance(rule, str) else rule(episode))
        fits = values.ndim and values.size == len(values) and len(values) - len(episode) in (0, 1)
        if not fits or values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values >= 0)).all():
            giver = quoted([rule]) if isinstance(rule, str) else "the function"
            raise DataError(
                f"{episode.location}: each of its {len(episode)} steps needs a flag or a weight that is not negative, "
                f"but {giver} gives {values.dtype} {list(values.shape)}."
            )
        chosen: Array = values.reshape(-1).take(self._starts_(len(episode), np.arange(count)), mode="clip")
        return chosen

    def _of_all_windows_(self, table: EpisodeTable, rule: PerStep) -> Array:
        with SlowProgress("Choosing windows", len(table), "episode") as progress:
            values = np.concatenate([self._at_starts_(episode, rule) for episode in progress.over(table)])
        if not values.any():
            raise DataError(f"Of the {len(values):,} windows, none starts at a step that is wanted.")
        return values

    def _kept_index(self, table: EpisodeTable) -> tuple[Ints, str, Ints | None]:
        """Each episode's first position, the fingerprint, and the positions that are kept, unless all are."""
        _, bounds, mark = self._index_(table)
        if self.where is None:
            return bounds, mark, None
        kept = np.flatnonzero(self._of_all_windows_(table, self.where))
        return bounds, f"{mark}, where {len(kept)} are kept, {digest(kept)}", kept

    def _without_lost_steps(self, table: EpisodeTable, bounds: Ints, kept: Ints | None, reach: int) -> Ints | None:
        """The kept positions, but for windows whose fields `reach` back to steps that a buffer has dropped."""
        if not reach or not table._first_steps_.any():
            return kept
        positions: Ints = np.arange(bounds[-1]) if kept is None else kept
        owners, parts = located(bounds, positions)
        whole: Array = (table._first_steps_[owners] == 0) | (self._starts_(table.lengths[owners], parts) >= reach)
        return positions[whole]

    def _mark_(self) -> str:
        before, after = self.margin
        options = f"pad={self.pad!r}, min_steps={self.min_steps}, margin=({before}, {after})"
        if self._adds_last:
            options += ", drop_last=False"
        return f"segment({self.length}, stride={self._stride}, {options})"

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        traits = super()._traits_(upstream, depth)
        return replace(traits, catalogue=False, windows=traits.indexable, tables=upstream.tables_of_windows())

    def _view_(self, upstream: View, place: Place) -> View:
        if self._adds_last and not place.rules.last_window:
            dropping = copy.copy(self)
            dropping._adds_last = False  # noqa: SLF001
            return dropping._view_(upstream, place)
        if not place.link.traits.indexable:
            return super()._view_(upstream, place)
        table = place.once(lambda: self._checked_(place.episodes(upstream), self))
        bounds, mark, kept = place.once(lambda: self._kept_index(table), self._mark_())
        if (live := place.link.incoming.live) is not None and live.stages is not None:
            kept = self._without_lost_steps(table, bounds, kept, demand_at(place).reach)
        place.run.share(place.link, [table])

        def get(positions: Ints) -> Items:
            owners, parts = located(bounds, positions if kept is None else kept[positions])
            if type(self).pick is not segment.pick:
                return [self.pick(table[owner], k) for owner, k in zip(owners.tolist(), parts.tolist(), strict=True)]
            return Windows(table, owners, self._starts_(table.lengths[owners], parts), self.length, room=self._room_)

        own = bounds if kept is None else kept.searchsorted(bounds)
        return replace(upstream.renumbered(mark, get, int(own[-1])), groups=Groups(own, self._stride), table=table)

    def _counts_of_(self, items: Any) -> Ints:
        return self._counts_(items.lengths) if type(self).count is segment.count else super()._counts_of_(items)

    def _parts_of_(self, items: Generator[Any, None, None], place: Place) -> Generator[Any, None, None]:
        total, short, longest = 0, 0, None
        with closing(items):
            for item in items:
                total += 1
                if len(episode := expect_episode(item, self)) < self._shortest_:
                    short, longest = short + 1, episode if longest is None else max(longest, episode, key=len)
                wanted = None if self.where is None else self._at_starts_(episode, self.where)
                yield from (self.pick(episode, k) for k in range(self.count(episode)) if wanted is None or wanted[k])
        self._report(total, short, longest, self)

    def _checked_(self, table: EpisodeTable, stage: object) -> EpisodeTable:
        short = np.flatnonzero(table.lengths < self._shortest_)
        longest = table[int(short[table.lengths[short].argmax()])] if len(short) else None
        self._report(len(table), len(short), longest, stage)
        return table

    def _report(self, total: int, short: int, longest: Episode | None, stage: object) -> None:
        """Of the episodes that are too short for a window."""
        if total == 0:
            raise DataError(f"No episode reached {type(stage).__name__}: the stages before it left none.")
        if longest is None:
            return
        found = f"shorter than the {self._shortest_} steps that a window needs; the longest, {longest.location}, has "
        cure = f"{len(longest)}. Use a shorter window, or pass pad="
        if short == total:
            raise DataError(f"Every episode is {found}{cure}.")
        message = f"{short} of {total} episodes are left out, being {found}{cure}, or filter them out."
        warnings.warn(message, DataWarning, stacklevel=1)
