"""Each rank's share."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np

from episodepipes.base.errors import none_or_at_least, one_of
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Place
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Segment
from episodepipes.core.windows import Items, Windows
from episodepipes.runtime.job import later
from episodepipes.tensors.ranks import find_process_group


@dataclass(eq=False)
class shard(Passthrough):
    """Keep this rank's share: of W ranks, rank r takes items r, r + W, ... from where the epoch starts or resumes.

    `remainder` decides about the last items, fewer than W: "drop" leaves them out, and "pad" gives the other ranks a
    masked row each, so both keep the ranks in step; "uneven" gives some ranks one item more. Rank and world size come
    from `torch.distributed` when iteration starts, unless given; without it, the share is everything.

    >>> import episodepipes as ep
    >>> [list(ep.source(range(5)) | ep.shard(rank=rank, world_size=2)) for rank in (0, 1)]
    [[0, 2], [1, 3]]
    """

    remainder: Literal["drop", "pad", "uneven"] = "drop"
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

    def _find_rank(self) -> tuple[int, int]:
        if self.rank is not None and self.world_size is not None:
            return int(self.rank), int(self.world_size)
        return find_process_group()

    def _open_(self, place: Place, start: int) -> View:
        rank, world = self._find_rank()
        upstream = place.upstream(start, unseen=place.unseen, rows=replace(place.rows, ranks=place.rows.ranks * world))
        total = upstream.size
        least = {"drop": world, "pad": 1, "uneven": rank + 1}[self.remainder]  # items that a last round must have
        arguments = {"remainder": self.remainder, "world_size": world}
        if self.remainder == "uneven":
            arguments["rank"] = rank

        def seek(positions: Ints) -> Items:
            wanted = positions * world + rank
            if total is None or (wanted < total).all():
                return upstream.get(wanted)
            items = upstream.get(np.minimum(wanted, total - 1))
            return [later(_filler, item) if over else item for item, over in zip(items, wanted >= total, strict=True)]

        def stream(positions: Ints) -> Items:
            """Reads whole rounds, so that all ranks find the end of the stream together."""
            rounds = (list(upstream.get(np.arange(start, start + world))) for start in (positions * world).tolist())
            return [row[rank] if rank < len(row) else later(_filler, row[-1]) for row in rounds if len(row) >= least]

        view = replace(
            upstream,
            get=stream if total is None and place.link.incoming.forward_only else seek,
            size=None if total is None else (total + world - least) // world,
            origin=lambda positions: upstream.origin(positions * world + rank),
            reached=lambda count: upstream.reached(count * world),
            grouping=(*upstream.grouping, mark_of("shard", arguments)),
            rank=upstream.rank + rank * upstream.world_size,
            world_size=upstream.world_size * world,
            groups=None,
        )
        table = upstream.episodes
        return view if table is None else view.with_episodes(table.take(np.arange(view.size or 0) * world + rank))


def _filler(item: Any) -> Any:
    if isinstance(item, Segment):
        return replace(item, masked=True)
    if isinstance(item, Windows):
        return replace(item, masked=np.ones(len(item), bool))
    if isinstance(item, list):
        return [_filler(row) for row in item]
    raise TypeError(f'shard("pad") can mask segments, not {type(item).__name__}; put it before collate.')
