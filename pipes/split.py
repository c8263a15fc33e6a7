"""Holding episodes out."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any

from episodepipes.core.episode import Episode
from episodepipes.core.errors import DataError, at_least, one_of
from episodepipes.core.link import Traits
from episodepipes.pipes.filter import Sieve, Skip
from episodepipes.storage.file import File


@dataclass(eq=False)
class split(Sieve):
    """Keep the episodes, or files, of one `part`. `shares` maps each part to its share; a number is that of "valid".

    An episode's part depends only on its id, the shares and `seed`, so it stays the same when others are added, removed
    or moved to another root. Sizes are therefore near the shares, not exactly at them. An empty part is an error.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": [0]}, id=f"run {n}") for n in range(100)])
    >>> len(episodes | ep.split(0.1, part="train")), len(episodes | ep.split(0.1, part="valid"))
    (85, 15)
    """

    shares: float | Mapping[str, float] = 0.1
    _: KW_ONLY
    part: str
    seed: int = 0

    def __post_init__(self) -> None:
        shares = self.shares if isinstance(self.shares, Mapping) else {"train": 1 - self.shares, "valid": self.shares}
        if not all(share > 0 for share in shares.values()) or not math.isclose(sum(shares.values()), 1):
            raise ValueError(f"The shares must be above 0 and add up to 1, not {dict(shares)}.")
        one_of(shares, part=self.part)
        at_least(0, seed=self.seed)
        names = sorted(shares)  # or the order in which they are written would move episodes
        self._ends = dict(zip(names, accumulate(shares[name] for name in names), strict=True)) | {names[-1]: 2.0}

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        if upstream.sharded or upstream.endless:
            raise TypeError("split must see every episode once, to tell that a part is empty; move it earlier.")
        return super()._traits_(upstream, depth)

    def _part(self, item: object) -> str:
        if not isinstance(item, Episode | File):
            raise TypeError(f"split takes episodes or files, not {type(item).__name__}: put it before segment.")
        if not item.id:
            raise DataError("split goes by ids, and an episode has none; pass id= to Episode.from_arrays.")
        hashed = hashlib.blake2b(f"{self.seed}\0{item.id}".encode(errors="surrogatepass"), digest_size=8).digest()
        return next(name for name, end in self._ends.items() if int.from_bytes(hashed) / 2**64 < end)

    def _kept(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        counts: Counter[str] = Counter()
        for position, item in enumerate(items):
            counts[part := self._part(item)] += 1
            if part == self.part:
                yield position, item
        if not counts[self.part]:
            raise DataError(
                f'None of the {counts.total()} episodes falls in "{self.part}"; give it a larger share, '
                "try another seed, or choose by id with filter()."
            )
