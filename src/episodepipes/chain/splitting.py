"""Which part of a `split` an episode falls in, by a hash of its name."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from episodepipes.base.errors import DataError
from episodepipes.core.episode import Episode
from episodepipes.core.returns import find_cut
from episodepipes.core.table import EpisodeTable
from episodepipes.storage.file import File


class _Name(NamedTuple):
    """What an item is placed by: its id, and its first step if it falls apart from the others of that id."""

    id: str
    start: int


@dataclass(frozen=True)
class Splitter:
    """`ends` has the hash, from 0 to 1, at which each part ends. The others are the arguments of `split`."""

    ends: Mapping[str, float]
    part: str
    seed: int
    pieces: bool | None

    def _name_of(self, item: object) -> _Name:
        if isinstance(item, _Name):
            return item
        if not isinstance(item, Episode | File):
            raise TypeError(f"split takes episodes or files, not {type(item).__name__}: put it before segment.")
        if not item.id:
            raise DataError("split goes by ids, and an episode has none; pass id= to Episode.from_arrays.")
        if isinstance(item, File) or self.pieces is False:
            return _Name(item.id, 0)
        if self.pieces:
            return _Name(item.id, item.first_step)
        cut = find_cut(item)  # if n_step found the episode among others of its id
        return _Name(item.id, 0 if cut is None else cut.origin)

    def _find_part(self, name: _Name) -> str:
        text = f"{name.id}\0{name.start}" if name.start else name.id
        hashed = hashlib.blake2b(f"{self.seed}\0{text}".encode(errors="surrogatepass"), digest_size=8).digest()
        return next(part for part, end in self.ends.items() if int.from_bytes(hashed) / 2**64 < end)

    def sift_table(self, table: EpisodeTable) -> list[int]:
        """The places of the episodes of `part`. Only a piece, or one with no id, is made."""
        rows = zip(table.ids, table.first_steps.tolist(), strict=True)
        items = (table[place] if first_step or not id else _Name(id, 0) for place, (id, first_step) in enumerate(rows))
        return [place for place, _ in self.sift(items)]

    def sift(self, items: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        """Give the items of `part` with their positions, and refuse at the end if a part is empty."""
        counts: Counter[str] = Counter()
        names = set()
        for position, item in enumerate(items):
            names.add(name := self._name_of(item))
            counts[part := self._find_part(name)] += 1
            if part == self.part:
                yield position, item
        if len(names) < counts.total() and len(counts) < len(self.ends) and self.pieces is not False:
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
