"""Many segments, as arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.table import EpisodeTable


@dataclass(slots=True, weakref_slot=True, eq=False)
class Windows:
    """References to windows of one table's episodes. Iterating makes a `Segment` of each; indexing makes none."""

    table: EpisodeTable
    episode: Ints
    """Each one's place in the table."""
    start: Ints
    length: int | None
    """That of the longest. None is one step with no time axis."""
    masked: Array | None = None
    source: Ints | None = None
    lengths: Ints | None = None
    """Each one's own, if they differ."""
    room: tuple[int, int] = (-1, -1)
    """How many steps of its episode are known to lie before every window, and after. Below 0, one may hang over."""
    fresh: Array | None = None
    parts: Sequence["MixPart"] = field(default=(), init=False)
    """The same windows, each over its own table, as a `mix` with a buffer got them. Any change drops these."""

    @classmethod
    def of(cls, segments: Sequence[Segment], home: EpisodeTable | None = None) -> "Windows":
        """Over the table `home` if all their episodes are from there, and otherwise over one of their own."""
        lengths = {segment.length for segment in segments}
        if None in lengths and len(lengths) > 1:
            raise ValueError("A batch cannot mix single steps (length=None) with windows.")
        episodes = list(dict.fromkeys(segment.episode for segment in segments))
        table, places = _table_with(episodes, home)
        place_of = dict(zip(episodes, places, strict=True))
        rows = [(place_of[s.episode], s.start, s.masked, s.source, s.length or 0) for s in segments]
        episode, start, masked, source, own = np.array(rows, np.int64).T
        return cls(
            table,
            episode,
            start,
            None if None in lengths else int(own.max()),
            masked > 0 if masked.any() else None,
            source if source.max() >= 0 else None,
            own if len(lengths) > 1 else None,
            fresh=None if segments[0].fresh is None else np.array([segment.fresh for segment in segments], bool),
        )

    @classmethod
    def joined(cls, parts: Sequence["Windows"]) -> "Windows":
        """One after another. All must be `like` the first."""

        def all_of(name: str, default: Any = None) -> Any:
            arrays = [getattr(part, name) for part in parts]
            if all(array is None for array in arrays):
                return None
            pairs = zip(arrays, parts, strict=True)
            return np.concatenate([np.full(len(part), default) if array is None else array for array, part in pairs])

        first = parts[0]
        masked, source, fresh = all_of("masked", False), all_of("source", -1), all_of("fresh", False)
        room = min(part.room[0] for part in parts), min(part.room[1] for part in parts)
        return cls(first.table, all_of("episode"), all_of("start"), first.length, masked, source, None, room, fresh)

    @classmethod
    def interleaved(cls, parts: Sequence[tuple[Ints, "Items"]]) -> "Items":
        """Each part's items at its places. They stay arrays if they can."""
        arrays = [items for _, items in parts if type(items) is Windows]
        if arrays and len(arrays) == len(parts) and all(map(arrays[0].like, arrays)):
            return arrays[0] if len(arrays) == 1 else cls.scattered([places for places, _ in parts], arrays)
        order = np.argsort(np.concatenate([np.empty(0, np.int64), *(places for places, _ in parts)]))
        listed = [item for _, items in parts for item in items]
        return [listed[place] for place in order.tolist()]

    @classmethod
    def scattered(cls, places: Sequence[Ints], parts: Sequence["Windows"]) -> "Windows":
        """Each part at its places, with the table and the length of the first."""
        first, count = parts[0], sum(map(len, places))
        whole = cls(first.table, np.empty(count, np.int64), np.empty(count, np.int64), first.length, room=first.room)
        for at, part in zip(places, parts, strict=True):
            whole.episode[at], whole.start[at] = part.episode, part.start
            whole.room = min(whole.room[0], part.room[0]), min(whole.room[1], part.room[1])
            for name, default in (("masked", False), ("source", -1), ("fresh", False)):
                if (array := getattr(part, name)) is not None:
                    if getattr(whole, name) is None:
                        setattr(whole, name, np.full(count, default))
                    getattr(whole, name)[at] = array
        return whole

    def like(self, other: object) -> bool:
        """Whether it is windows of the same table and of this one length."""
        if type(other) is not Windows or self.lengths is not None or other.lengths is not None:
            return False
        return other.table is self.table and other.length == self.length

    def __getitem__(self, some: slice | Array) -> "Windows":
        return Windows(
            self.table,
            self.episode[some],
            self.start[some],
            self.length,
            None if self.masked is None else self.masked[some],
            None if self.source is None else self.source[some],
            None if self.lengths is None else self.lengths[some],
            self.room,
            None if self.fresh is None else self.fresh[some],
        )

    def __iter__(self) -> Iterator[Segment]:
        def each(array: Array | None, default: Any) -> list[Any]:
            return [default] * len(self) if array is None else array.tolist()

        places = self.episode.tolist()
        episodes = {place: self.table[place] for place in set(places)}
        others = each(self.lengths, self.length), each(self.masked, False), each(self.source, -1)
        return map(Segment, map(episodes.__getitem__, places), self.start.tolist(), *others, each(self.fresh, None))

    def __len__(self) -> int:
        return len(self.start)


Items = list[Any] | Windows


class MixPart(NamedTuple):
    """One pipe's items among those of a `mix`."""

    places: Ints
    items: Items
    stock: tuple[Windows, int] | None = None
    """The pipe's windows for this request and the coming ones, if those are known, and where these start in them."""


def _table_with(episodes: list[Episode], home: EpisodeTable | None) -> tuple[EpisodeTable, Sequence[int | None]]:
    if home is not None and None not in (places := [home.find(episode) for episode in episodes]):
        return home, places
    return EpisodeTable.of(episodes), range(len(episodes))
