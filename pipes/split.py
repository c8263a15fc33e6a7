"""Holding episodes out."""

import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

from episodepipes.base.errors import DataError, DataWarning, at_least, one_of
from episodepipes.chain.link import Traits
from episodepipes.core.episode import Episode
from episodepipes.pipes.filter import Sieve, Skip
from episodepipes.storage.file import File


@dataclass(eq=False)
class split(Sieve):
    """Keep the episodes, or files, of one `part`. `shares` maps each part to its share; a number is that of "valid".

    An episode's part depends only on its id, the shares and `seed`, so it stays the same when others are added, removed
    or moved to another root. Sizes are therefore near the shares, not exactly at them. An empty part is an error.

    The pieces that `n_step` or `scan` cut from an episode share its id. With `pieces=True` each falls on its own, and
    with False they stay together. By default they fall on their own if all are from one episode, as from a flat file,
    and otherwise stay together, with a warning.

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

    def _part(self, name: "_Name", apart: bool) -> str:
        text = f"{name.id}\0{name.first_step}" if apart and name.first_step else name.id
        hashed = hashlib.blake2b(f"{self.seed}\0{text}".encode(errors="surrogatepass"), digest_size=8).digest()
        return next(part for part, end in self._ends.items() if int.from_bytes(hashed) / 2**64 < end)

    def _kept(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        apart = bool(self.pieces)
        if self.pieces is None:
            items, apart = _of_one_id(items)
        counts: Counter[str] = Counter()
        names = set()
        for position, item in enumerate(items):
            names.add(name := _name_of(item))
            counts[part := self._part(name, apart)] += 1
            if part == self.part:
                yield position, item
        ids = len({name.id for name in names})
        kept_together = self.pieces is None and not apart and ids < len(names)
        alike = len(names) < counts.total() and len(counts) < len(self._ends)
        if counts[self.part] and (kept_together or alike):
            cure = "Pass pieces=True to split pieces one by one, or pieces=False if that is meant."
            warnings.warn(
                f"The {counts.total()} episodes have only {ids} ids among them, and those of one id fall in one part: "
                f'"{self.part}" has {counts[self.part]}. {cure if kept_together else "Give each an id of its own."}',
                DataWarning,
                stacklevel=1,
            )
        if not counts[self.part]:
            raise DataError(
                f'None of the {counts.total()} episodes falls in "{self.part}"; give it a larger share, '
                "try another seed, or choose by id with filter()."
            )


class _Name(NamedTuple):
    id: str
    first_step: int


def _name_of(item: object) -> _Name:
    if not isinstance(item, Episode | File):
        raise TypeError(f"split takes episodes or files, not {type(item).__name__}: put it before segment.")
    if not item.id:
        raise DataError("split goes by ids, and an episode has none; pass id= to Episode.from_arrays.")
    return _Name(item.id, item.first_step if isinstance(item, Episode) else 0)


def _of_one_id(items: Iterator[Any]) -> tuple[Iterator[Any], bool]:
    """The same items, and whether they are several with one id. It looks only as far as a second id."""
    seen = []
    for item in items:
        seen.append(item)
        if _name_of(item).id != seen[0].id:
            return chain(seen, items), False
    return iter(seen), len(seen) > 1
