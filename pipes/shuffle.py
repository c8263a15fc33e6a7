"""A random order."""

from dataclasses import KW_ONLY, dataclass, replace

from episodepipes.base.errors import at_least, none_or_at_least
from episodepipes.chain.context import Context, Positions, Site
from episodepipes.chain.lanes import order_in_lanes
from episodepipes.chain.reorder import Reorder
from episodepipes.chain.traits import Traits


@dataclass(eq=False)
class shuffle(Reorder):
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

    _keeps_all_ = True

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        none_or_at_least(1, lanes=self.lanes, span=self.span)
        if self.span is not None and self.lanes is None:
            raise ValueError("span only has a meaning with lanes; give both.")

    def order(self, size: int, context: Context) -> Positions:
        if self.lanes is None:
            return context.permutation(size)
        site = Site.of(context)
        assert site.groups is not None
        return order_in_lanes(site.groups, self.lanes, self.span, site.key)

    def _traits_(self, upstream: Traits) -> Traits:
        upstream.check_index("shuffle", ", or use shuffle_buffer")
        if self.lanes is None:
            return super()._traits_(upstream)
        if not upstream.windows:
            raise TypeError("shuffle(lanes=) orders the windows of episodes: put it after segment, and before shard.")
        return replace(super()._traits_(upstream), scattered=upstream.scattered)
