"""Random orders."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from episodepipes.base.errors import at_least, none_or_at_least
from episodepipes.chain.bases import Context, Stream
from episodepipes.chain.link import Place, Traits
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.view import Groups, View
from episodepipes.core.arrays import Ints
from episodepipes.core.draws import below, draw, permute


@dataclass(eq=False)
class shuffle(Passthrough):
    """Give every item once, in an order that depends only on `seed`, the epoch and the pass.

    The order is computed, not stored. After `segment`, `lanes=K` keeps only K episodes in use at a time, so that
    a compressed episode is decoded about once an epoch by a cache that holds K of them. `span` cuts long episodes into
    runs of that many steps, which then take the episodes' place.

    >>> import episodepipes as ep
    >>> pipe = ep.source(range(6)) | ep.shuffle(seed=0)
    >>> first, second = list(pipe), list(pipe)
    >>> first != second and sorted(first) == sorted(second) == list(range(6))
    True
    """

    seed: int = 0
    _: KW_ONLY
    lanes: int | None = None
    span: int | None = None

    _moves_only_ = True

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        none_or_at_least(1, lanes=self.lanes, span=self.span)
        if self.span is not None and self.lanes is None:
            raise ValueError("span only has a meaning with lanes; give both.")

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        self._need_index_(upstream, ", or use shuffle_buffer")
        if self.lanes is not None and not upstream.windows:
            raise TypeError("shuffle(lanes=) orders the windows of episodes: put it after segment, and before shard.")
        scattered = upstream.scattered or (self.lanes is None and not upstream.catalogue)
        return replace(upstream.as_drawn("shuffle"), fixed=False, windows=False, scattered=scattered)

    def _view_(self, upstream: View, place: Place) -> View:
        size, key = upstream.size, place.key
        assert size is not None
        mark = f"shuffle(seed={self.seed}, lanes={self.lanes}, span={self.span})"
        if self.lanes is None:
            return upstream.renumbered(mark, lambda positions: upstream.get(permute(positions, size, key)), size)
        assert upstream.groups is not None
        order = _in_lanes(upstream.groups, self.lanes, self.span, key)
        return upstream.renumbered(mark, lambda positions: upstream.get(order(positions)), size)


def _in_lanes(groups: Groups, lanes: int, span: int | None, key: int) -> Callable[[Ints], Ints]:
    """Shuffled runs, each shuffled within, cut into equal lanes and read across them.

    runs:  aaaa bbb ccccc dd      lanes:  aaaabbb      order:  a c a c a c a c b c b d b d
                                          cccccdd
    """
    counts = np.diff(groups.bounds)
    longest = max(int(counts.max(initial=1)) if span is None else span // groups.stride, 1)
    runs = -(-counts // longest)
    owners = np.repeat(np.arange(len(counts)), runs)
    firsts = groups.bounds[owners] + (np.arange(len(owners)) - (runs.cumsum() - runs)[owners]) * longest
    sizes = np.minimum(groups.bounds[owners + 1] - firsts, longest)

    shuffled = np.argsort(draw(key, np.arange(len(sizes))))  # distinct draws, so any sort gives this order
    firsts, bounds = firsts[shuffled], np.concatenate([[0], sizes[shuffled].cumsum()])
    lane_size, longer_lanes = divmod(int(bounds[-1]), lanes)

    def order(positions: Ints) -> Ints:
        along, lane = np.divmod(positions, lanes)
        listed = lane * lane_size + np.minimum(lane, longer_lanes) + along
        run = bounds.searchsorted(listed, "right") - 1
        within = permute(listed - bounds[run], bounds[run + 1] - bounds[run], draw(key ^ 1, run))
        return np.asarray(firsts[run] + within, np.int64)

    return order


@dataclass(eq=False)
class shuffle_buffer(Stream[Any, Any], Passthrough):
    """Shuffle a stream: each new item takes the place of a random one among `size` that wait.

    Every item is given once. Before `collate` the buffer holds references only, and resuming rebuilds it exactly.

    >>> import episodepipes as ep
    >>> mixed = list(ep.source(iter(range(6))) | ep.shuffle_buffer(3))
    >>> mixed != sorted(mixed) == list(range(6))
    True
    """

    size: int
    seed: int = 0

    keeps_count = True

    def __post_init__(self) -> None:
        at_least(1, size=self.size)
        at_least(0, seed=self.seed)

    def _mark_(self) -> str:
        return f"shuffle_buffer({self.size}, seed={self.seed})"

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        return super()._traits_(upstream.as_drawn("shuffle_buffer"), depth)

    def run(self, items: Iterator[Any], context: Context) -> Iterator[Any]:
        key = int(draw(context._draws_, np.array([context.position]))[0])
        waiting: list[Any] = []
        slots = self._slots(key)
        for item in items:
            if len(waiting) < self.size:
                waiting.append(item)
            else:
                slot = next(slots)
                leaving, waiting[slot] = waiting[slot], item
                yield leaving
        for slot in permute(np.arange(len(waiting)), len(waiting), key ^ 1).tolist():
            yield waiting[slot]

    def _slots(self, key: int) -> Iterator[int]:
        for start in range(0, 2**62, 1024):
            yield from below(draw(key, np.arange(start, start + 1024)), self.size).tolist()
