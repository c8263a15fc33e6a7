"""Holding episodes out."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from episodepipes.base.errors import DataError, at_least, one_of
from episodepipes.chain.sieve import Sieve, Skip
from episodepipes.chain.traits import Traits
from episodepipes.core.episode import Episode
from episodepipes.core.returns import find_cut
from episodepipes.core.table import EpisodeTable
from episodepipes.storage.file import File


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
        self._ends = dict(zip(names, accumulate(shares[name] for name in names), strict=True)) | {names[-1]: 2.0}

    def _traits_(self, upstream: Traits) -> Traits:
        if upstream.sharded or upstream.endless:
            raise TypeError("split must see every episode once, to tell that a part is empty; move it earlier.")
        return super()._traits_(upstream)

    def _name_of(self, item: object) -> "_Name":
        if isinstance(item, _Name):
            return item
        if not isinstance(item, Episode | File):
            raise TypeError(f"split takes episodes or files, not {type(item).__name__}: put it before segment.")
        if not item.id:
            raise DataError("split goes by ids, and an episode has none; pass id= to Episode.from_arrays.")
        if isinstance(item, File) or self.pieces is False:
            return _Name(item.id, 0)
        return _Name(item.id, item.first_step if self.pieces else _origin(item))

    def _part(self, name: "_Name") -> str:
        text = f"{name.id}\0{name.start}" if name.start else name.id
        hashed = hashlib.blake2b(f"{self.seed}\0{text}".encode(errors="surrogatepass"), digest_size=8).digest()
        return next(part for part, end in self._ends.items() if int.from_bytes(hashed) / 2**64 < end)

    def _sift_table(self, table: EpisodeTable, skip: Skip) -> list[int]:
        rows = zip(table.ids, table.first_steps.tolist(), strict=True)
        items = (table[place] if first_step or not id else _Name(id, 0) for place, (id, first_step) in enumerate(rows))
        return [place for place, _ in self._sift(items, skip)]

    def _sift(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        counts: Counter[str] = Counter()
        names = set()
        for position, item in enumerate(items):
            names.add(name := self._name_of(item))
            counts[part := self._part(name)] += 1
            if part == self.part:
                yield position, item
        if len(names) < counts.total() and len(counts) < len(self._ends) and self.pieces is not False:
            raise DataError(
                f"The {counts.total()} episodes have only {len(names)} ids among them, and those of one id stay "
                "together, so a part is empty. Pass pieces=True to place the pieces of an episode one by one, give "
                "each episode an id of its own, or pass pieces=False if this is meant."
            )
        if not counts[self.part]:
            raise DataError(
                f'None of the {counts.total()} episodes falls in "{self.part}"; give it a larger share, '
                "try another seed, or choose by id with filter()."
            )


class _Name(NamedTuple):
    id: str
    start: int


def _origin(episode: Episode) -> int:
    """The step at which the episode starts, if `n_step` found it among others of its id, and otherwise 0."""
    cut = find_cut(episode)
    return 0 if cut is None else cut.origin
