"""Each rank's share."""

from dataclasses import KW_ONLY, dataclass, replace

from episodepipes.base.errors import none_or_at_least, one_of
from episodepipes.chain.grouping import Remainder, shard_view
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.tensors.ranks import find_process_group


@dataclass(eq=False)
class shard(Passthrough):
    """Keep this rank's share: of W ranks, rank r takes items r, r + W, ... from where the epoch starts or resumes.

    `remainder` decides about the last items, fewer than W: "drop" leaves them out, and "pad" gives the other ranks a
    masked row each, so both keep the ranks in step; "uneven" gives some ranks one item more. Rank and world size come
    from `torch.distributed` or JAX when iteration starts, unless given; without them, the share is everything.

    >>> import episodepipes as ep
    >>> [list(ep.source(range(5)) | ep.shard(rank=rank, world_size=2)) for rank in (0, 1)]
    [[0, 2], [1, 3]]
    """

    remainder: Remainder = "drop"
    _: KW_ONLY
    rank: int | None = None
    world_size: int | None = None

    def __post_init__(self) -> None:
        one_of(("drop", "pad", "uneven"), remainder=self.remainder)
        none_or_at_least(0, rank=self.rank)
        none_or_at_least(1, world_size=self.world_size)
        if (self.rank is None) != (self.world_size is None):
            raise ValueError("Give both rank and world_size, or neither.")
        if self.rank is not None and self.world_size is not None and self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size={self.world_size}, not {self.rank}.")

    def _traits_(self, upstream: Traits) -> Traits:
        if upstream.sharded and self.rank is None:
            raise TypeError("This pipe is sharded already (recipes shard themselves); again, it would lose data.")
        if self.remainder == "pad" and upstream.catalogue:
            raise TypeError('shard("pad") masks windows, so put it after segment; for whole episodes, use "uneven".')
        steady = upstream.steady and self.remainder != "uneven"  # or the ranks' passes would drift apart
        balanced = upstream.balanced or self.remainder != "uneven"
        # An index built on the share is not kept, as a process group may be made after it.
        fixed = upstream.fixed and self.rank is not None
        return replace(upstream, sharded=True, balanced=balanced, windows=False, fixed=fixed, steady=steady)

    def _open_(self, place: Place, start: int) -> View:
        if self.rank is None or self.world_size is None:
            return shard_view(place, start, *find_process_group(), self.remainder)
        return shard_view(place, start, int(self.rank), int(self.world_size), self.remainder)
