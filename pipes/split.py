"""Holding episodes out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any

from episodepipes.base.errors import at_least, one_of
from episodepipes.chain.sieve import Sieve, Skip
from episodepipes.chain.splitting import Splitter
from episodepipes.chain.traits import Traits
from episodepipes.core.table import EpisodeTable


@dataclass(eq=False)
class split(Sieve):
    """Keep the episodes, or files, of one `part`. `shares` maps each part to its share; a number is that of "valid".

    An episode's part depends only on its id, the shares and `seed`, so it stays the same when others are added, removed
    or moved to another root. Sizes are therefore near the shares, not exactly at them. An empty part is an error.

    Pieces share the id of what they were cut from, and so its part. But the episodes that `n_step` finds end to end in
    one, as in a flat file, each fall on their own. With `pieces=True` all pieces do, and with False none.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": [0]}, id=f"run {n}") for n in range(100)])
    >>> len(episodes | ep.split(0.1, part="train")), len(episodes | ep.split(0.1, part="valid"))
    (85, 15)
    """

    shares: float | Mapping[str, float] = 0.1
    _: KW_ONLY
    part: str
    seed: int = 0
    pieces: bool | None = None

    _by_table = True

    def __post_init__(self) -> None:
        shares = self.shares if isinstance(self.shares, Mapping) else {"train": 1 - self.shares, "valid": self.shares}
        if not all(share > 0 for share in shares.values()) or not math.isclose(sum(shares.values()), 1):
            raise ValueError(f"The shares must be above 0 and add up to 1, not {dict(shares)}.")
        one_of(shares, part=self.part)
        at_least(0, seed=self.seed)
        names = sorted(shares)  # or the order in which they are written would move episodes
        ends = dict(zip(names, accumulate(shares[name] for name in names), strict=True)) | {names[-1]: 2.0}
        self._splitter = Splitter(ends, self.part, self.seed, self.pieces)

    def _traits_(self, upstream: Traits) -> Traits:
        if upstream.sharded or upstream.endless:
            raise TypeError("split must see every episode once, to tell that a part is empty; move it earlier.")
        return super()._traits_(upstream)

    def _sift_table(self, table: EpisodeTable, skip: Skip) -> list[int]:
        return self._splitter.sift_table(table)

    def _sift(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        return self._splitter.sift(items)
