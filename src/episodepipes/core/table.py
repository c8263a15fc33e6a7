"""Many episodes, as arrays."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, overload
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column
from episodepipes.core.draws import Bits, below, other_than
from episodepipes.core.episode import Episode, rate_of

_KEPT = 4096  # episodes that were made lately, whose columns may have found something out


class EpisodeTable(Sequence[Episode]):
    """Episodes whose ids and lengths are known from metadata. Episode k is made by `make(k)` when it is wanted.

    `numbers` are their own, if they have any.

    >>> table = EpisodeTable(["a", "b"], [3, 1], lambda k: Episode.from_arrays({"x": [k] * (3 - 2 * k)}, id="ab"[k]))
    >>> table[1]["x"][:]
    array([1])
    """

    _whole_: Episode | None = None
    """If set, each episode is the rows of this one's columns from its origin on."""

    def __init__(
        self, ids: Sequence[str], lengths: ArrayLike, make: Callable[[int], Episode], numbers: ArrayLike | None = None
    ) -> None:
        self.ids, self.lengths, self._make = ids, np.asarray(lengths, np.int64), make
        self.numbers: Ints = np.full(len(ids), -1) if numbers is None else np.asarray(numbers, np.int64)
        if not self.lengths.shape == self.numbers.shape == (len(ids),):
            raise ValueError("An EpisodeTable needs one length and one number for each id.")
        self._first_steps_ = np.zeros(len(ids), np.int64)
        self._sources_ = np.full(len(ids), -1)
        self._mixed_ = False
        """Whether any has a source."""
        self._lasting_ = False
        """Whether it serves every epoch."""
        self._parts: Sequence[EpisodeTable] = ()
        self._forget()

    def _forget(self) -> None:
        self._made: WeakValueDictionary[int, Episode] = WeakValueDictionary()
        self._places: WeakKeyDictionary[Episode, int] = WeakKeyDictionary()
        self._lately = lru_cache(_KEPT)(partial(_checked, self._make, self.ids, self.lengths, self.numbers))

    @classmethod
    def _of_(cls, episodes: Sequence[Episode]) -> "EpisodeTable":
        if isinstance(episodes, EpisodeTable):
            return episodes
        rows = [(episode.length, episode.number, episode.first_step, episode.source) for episode in episodes]
        lengths, numbers, first_steps, sources = np.array(rows, np.int64).reshape(-1, 4).T.copy()
        table = cls([episode.id for episode in episodes], lengths, episodes.__getitem__, numbers)
        table._first_steps_, table._sources_, table._mixed_ = first_steps, sources, bool((sources >= 0).any())
        return table

    @classmethod
    def _joined_(cls, parts: Sequence["EpisodeTable"], numbers: Ints | None = None) -> "EpisodeTable":
        """One after another, with their own numbers or with these."""

        def all_of(name: str) -> Ints:
            return np.concatenate([np.empty(0, np.int64), *(getattr(part, name) for part in parts)])

        make = partial(_in_part, parts, np.cumsum([0, *map(len, parts)]))
        ids = [id for part in parts for id in part.ids]
        table = cls(ids, all_of("lengths"), make, all_of("numbers") if numbers is None else numbers)
        table._first_steps_, table._sources_ = all_of("_first_steps_"), all_of("_sources_")
        table._mixed_ = any(part._mixed_ for part in parts)
        table._lasting_, table._parts = all(part._lasting_ for part in parts), parts if numbers is None else ()
        return table

    @cached_property
    def _origins_(self) -> Ints:
        """The rows of all episodes in one count: where each starts, and the end.

        Row 0 stands for padding, and each episode has room for a final row.
        """
        return np.concatenate([[1], 1 + (self.lengths + 1).cumsum()])

    @cached_property
    def _steps_before(self) -> Ints:
        return np.concatenate([[0], self.lengths.cumsum()])

    @cached_property
    def _known_rates(self) -> Array:
        return np.zeros(len(self))

    def _rates_(self, places: Ints) -> Array:
        """Of these episodes, in steps a second."""
        rates = self._known_rates
        for place in set(places[rates[places] == 0].tolist()):
            rates[place] = rate_of(self[place])
        return rates[places]

    def _others_(self, places: Ints, bits: Bits) -> Ints:
        """For each of these episodes another, as likely as it has steps."""
        return other_than(places, self._steps_before, bits)

    def _goal_steps_(self, places: Ints, bits: Bits) -> Ints:
        """A random step of each of these episodes, as the goal of another."""
        return below(bits, np.maximum(self.lengths[places], 1))

    def _final_rows_(self, column: Column, places: Ints) -> Array:
        """For a column of `_whole_`: which of these episodes have a final row in it."""
        raise NotImplementedError

    def _place_of_(self, episode: Episode) -> int | None:
        """Its place, if it was taken from this table."""
        if (place := self._places.get(episode)) is not None:
            return place
        before = 0
        for part in self._parts:
            if (place := part._place_of_(episode)) is not None:
                return before + place
            before += len(part)
        return None

    @overload
    def __getitem__(self, place: int) -> Episode: ...
    @overload
    def __getitem__(self, place: slice) -> list[Episode]: ...
    def __getitem__(self, place: int | slice) -> Episode | list[Episode]:
        if isinstance(place, slice):
            return [self[one] for one in range(len(self))[place]]
        if (episode := self._made.get(place)) is None:
            place = range(len(self))[place]
            episode = self._made.setdefault(place, self._lately(place))
            self._places[episode] = place
        return episode

    def __iter__(self) -> Iterator[Episode]:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_made", "_places", "_lately")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()


def _checked(make: Callable[[int], Episode], ids: Sequence[str], lengths: Ints, numbers: Ints, place: int) -> Episode:
    episode = make(place)
    if (episode.id, episode.length) != (ids[place], lengths[place]):
        raise ValueError(f"The table lists {ids[place]!r} with {lengths[place]} steps, but {episode!r} was made.")
    return episode if episode.number == numbers[place] else replace(episode, number=int(numbers[place]))


def _in_part(parts: Sequence[EpisodeTable], bounds: Ints, place: int) -> Episode:
    part = int(bounds.searchsorted(place, "right")) - 1
    return parts[part][place - int(bounds[part])]
