"""Many episodes, as arrays."""

# ruff: noqa: SLF001  # a table looks into the tables that it is made from

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from episodepipes.base.progress import SlowProgress
from episodepipes.base.texts import Texts
from episodepipes.core.addresses import Addresses
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.episode import Episode, rate_of

T = TypeVar("T")

_KEPT = 4096  # episodes that were made lately, whose columns may have found something out


class EpisodeTable(Sequence[Episode]):
    """Episodes whose ids and lengths are known from metadata. Episode k is made by `make(k)` when it is wanted.

    `ids`, `lengths`, `numbers`, `first_steps` and `sources` have one entry for each episode. Give `numbers` if the
    episodes have their own. `take`, `map`, `relabel` and `concatenate` give new tables, and make no episode.

    >>> table = EpisodeTable(["a", "b"], [3, 1], lambda k: Episode.from_arrays({"x": [k] * (3 - 2 * k)}, id="ab"[k]))
    >>> table.take(table.lengths < 2)[0]["x"][:]
    array([1])
    """

    def __init__(
        self, ids: Sequence[str], lengths: ArrayLike, make: Callable[[int], Episode], numbers: ArrayLike | None = None
    ) -> None:
        self.ids, self.lengths, self._make = ids, np.asarray(lengths, np.int64), make
        self.numbers: Ints = _fill(-1, len(ids)) if numbers is None else np.asarray(numbers, np.int64)
        if not self.lengths.shape == self.numbers.shape == (len(ids),):
            raise ValueError("An EpisodeTable needs one length and one number for each id.")
        self.first_steps: Ints = _fill(0, len(ids))
        self.sources: Ints = _fill(-1, len(ids))
        self.addresses = Addresses(self.lengths)
        self.has_sources = False
        self.lasting = False
        """Whether the table serves every epoch."""
        self._listed = False
        """Whether all its episodes were in memory to begin with, so that keeping what is made of them is no burden."""
        self._mapped = self._keeps = False
        self._joined: Sequence[EpisodeTable] = ()
        self._forget()

    def _forget(self) -> None:
        self._made: WeakValueDictionary[int, Episode] = WeakValueDictionary()
        self._places: WeakKeyDictionary[Episode, int] = WeakKeyDictionary()
        make = partial(_make_checked, self._make, self.ids, self.lengths, self.numbers)
        self._lately = lru_cache(None if self._listed else _KEPT if self._keeps else 0)(make)

    def keep_lately(self) -> None:
        """Keep some episodes that were made. Only a stage's own table does, or memory would grow with the files."""
        if not (self._keeps or self._listed):
            self._keeps, self._lately = True, lru_cache(_KEPT)(self._lately.__wrapped__)

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "EpisodeTable":
        """The table of episodes that are made already."""
        if isinstance(episodes, EpisodeTable):
            return episodes
        rows = [(episode.length, episode.number, episode.first_step, episode.source) for episode in episodes]
        lengths, numbers, first_steps, sources = np.array(rows, np.int64).reshape(-1, 4).T.copy()
        table = cls([episode.id for episode in episodes], lengths, episodes.__getitem__, numbers)
        table.first_steps, table.sources, table.has_sources = first_steps, sources, bool((sources >= 0).any())
        table._listed = True
        return table

    @classmethod
    def concatenate(cls, tables: Sequence["EpisodeTable"]) -> "EpisodeTable":
        """The episodes of each table in turn."""

        bounds = np.cumsum([0, *map(len, tables)])
        ids = Texts.join(table.ids for table in tables)
        lengths, numbers = _join([table.lengths for table in tables]), _join([table.numbers for table in tables])
        whole = cls(ids, lengths, partial(_make_in_turn, tables, bounds), numbers)
        rows = _join([table.first_steps for table in tables]), _join([table.sources for table in tables])
        groups = [_rank(table._groups) + bounds[k] for k, table in enumerate(tables)]
        whole._inherit(tables, *rows, _join(groups))
        whole.lasting, whole._joined = all(table.lasting for table in tables), tables
        return whole

    def take(self, places: ArrayLike) -> "EpisodeTable":
        """The episodes at these places, or where this mask is true."""
        given = np.asarray(places)
        chosen: Ints = np.arange(len(self))[given if given.size else given.astype(np.int64)]
        ids = self.ids.take(chosen) if isinstance(self.ids, Texts) else [self.ids[one] for one in chosen.tolist()]
        table = EpisodeTable(ids, self.lengths[chosen], partial(_make_chosen, self, chosen), self.numbers[chosen])
        return table._inherit([self], self.first_steps[chosen], self.sources[chosen], self._groups[chosen])

    def map(self, function: Callable[[Episode], Episode], lengths: ArrayLike | None = None) -> "EpisodeTable":
        """Each episode as `function` edits it once it is wanted. Its id stays, and by default its length."""
        lengths = self.lengths if lengths is None else lengths
        table = EpisodeTable(self.ids, lengths, partial(_make_mapped, self, function), self.numbers)
        table._inherit([self], self.first_steps, self.sources, self._groups)._mapped = True
        return table

    def relabel(
        self, ids: Sequence[str] | None = None, numbers: ArrayLike | None = None, source: int | None = None
    ) -> "EpisodeTable":
        """The same episodes with other ids or numbers, or as those of one source."""
        ids = self.ids if ids is None else ids
        numbers = np.asarray(self.numbers if numbers is None else numbers, np.int64)
        sources = self.sources if source is None else np.full(len(self), source)
        table = EpisodeTable(ids, self.lengths, partial(_make_relabelled, self, ids, numbers, sources), numbers)
        return table._inherit([self], self.first_steps, sources, self._groups)

    def _inherit(
        self, parents: Sequence["EpisodeTable"], first_steps: Ints, sources: Ints, groups: Ints
    ) -> "EpisodeTable":
        self.first_steps, self.sources, self.has_sources = first_steps, sources, bool((sources >= 0).any())
        self._groups = groups
        self._listed, self._mapped = all(one._listed for one in parents), any(one._mapped for one in parents)
        self._forget()
        return self

    @cached_property
    def _groups(self) -> Ints:
        """A number for each episode, shared by those that are taken to have the same keys, as those of one file are."""
        if not self._listed:
            return _fill(0, len(self))
        known: dict[tuple[Any, ...], int] = {}
        episodes = map(self._make, range(len(self)))
        outlines = ((*one.columns, id(one.meta_columns.get("fps")), *one.meta_columns) for one in episodes)
        return np.array([known.setdefault(outline, len(known)) for outline in outlines], np.int64)

    @cached_property
    def has_wide_numbers(self) -> bool:
        """Whether any episode's number needs more than 32 bits."""
        return bool((self.numbers != self.numbers.astype(np.int32)).any())

    def check(self) -> None:
        """Make one episode of each file, so that a wrong key in a function given to `map` shows now."""
        if self._mapped:
            for place in np.sort(np.unique(self._groups, return_index=True)[1]).tolist():
                self[place]

    def evaluate(self, function: Callable[[Episode], T]) -> list[T]:
        """What the function gives for each episode."""
        with SlowProgress("Going through", len(self), "episode") as progress:
            return [function(episode) for episode in progress.over(self)]

    def rates(self, places: Ints | None = None) -> Array:
        """The steps a second of these episodes, or of all."""
        rates = self._known_rates
        if places is None:
            self._find_shared_rates()
            places = np.arange(len(self))
        for place in sorted(set(places[rates[places] == 0].tolist())):
            rates[place] = rate_of(self[place])
        return rates[places]

    @cached_property
    def _known_rates(self) -> Array:
        return np.zeros(len(self))

    def _find_shared_rates(self) -> None:
        """A file that declares one rate gives all its episodes the very same column for it."""
        order = np.argsort(self._groups, kind="stable")
        for places in filter(len, np.split(order, np.flatnonzero(np.diff(self._groups[order])) + 1)):
            first, last = self[int(places[0])], self[int(places[-1])]
            if first.meta_columns.get("fps") is last.meta_columns.get("fps"):
                self._known_rates[places] = rate_of(first)

    def find(self, episode: Episode) -> int | None:
        """The place of an episode that was taken from this table, and otherwise None."""
        if (place := self._places.get(episode)) is not None:
            return place
        before = 0
        for table in self._joined:
            if (place := table.find(episode)) is not None:
                return before + place
            before += len(table)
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


def _fill(value: int, count: int) -> Ints:
    """One value many times, in memory that tables share, since a dataset has several tables of all its episodes."""
    return _filled(value, count.bit_length())[:count]


@lru_cache(64)
def _filled(value: int, bits: int) -> Ints:
    array = np.full(2**bits, value, np.int64) if value else np.zeros(2**bits, np.int64)
    array.flags.writeable = False
    return array


def _rank(groups: Ints) -> Ints:
    return np.unique(groups, return_inverse=True)[1] if groups.any() else groups


def _join(arrays: list[Ints]) -> Ints:
    for value in (0, -1):
        if all((array == value).all() for array in arrays):
            return _fill(value, sum(map(len, arrays)))
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def list_models(table: EpisodeTable) -> list[Episode]:
    """Episodes that show every set of keys and every schema: one of each file and source, or all that are made."""
    if table._listed:
        return list(table)
    _, places = np.unique(table._groups * (table.sources.max(initial=0) + 2) + table.sources, return_index=True)
    return [table[place] for place in np.sort(places).tolist()]


def cut_pieces(
    table: EpisodeTable, starts: Ints, lengths: Ints, make: Callable[[Episode, int], Episode]
) -> EpisodeTable:
    """One piece of each episode, which `make(episode, place)` gives once it is wanted."""
    pieces = EpisodeTable(table.ids, lengths, partial(_make_piece, table, make), table.numbers)
    return pieces._inherit([table], table.first_steps + starts, table.sources, table._groups)


def _make_piece(table: EpisodeTable, make: Callable[[Episode, int], Episode], place: int) -> Episode:
    return make(table[place], place)


def _make_checked(
    make: Callable[[int], Episode], ids: Sequence[str], lengths: Ints, numbers: Ints, place: int
) -> Episode:
    episode = make(place)
    if (episode.id, episode.length) != (ids[place], lengths[place]):
        raise ValueError(
            f"The table lists {ids[place]!r} with {lengths[place]} steps, but {episode!r} was made. "
            "An EpisodeMap that changes lengths must say how, in count_steps."
        )
    return episode if episode.number == numbers[place] else replace(episode, number=int(numbers[place]))


def _make_in_turn(tables: Sequence[EpisodeTable], bounds: Ints, place: int) -> Episode:
    owner = int(bounds.searchsorted(place, "right")) - 1
    return tables[owner][place - int(bounds[owner])]


def _make_chosen(table: EpisodeTable, chosen: Ints, place: int) -> Episode:
    return table[int(chosen[place])]


def _make_mapped(table: EpisodeTable, function: Callable[[Episode], Episode], place: int) -> Episode:
    return function(table[place])


def _make_relabelled(table: EpisodeTable, ids: Sequence[str], numbers: Ints, sources: Ints, place: int) -> Episode:
    episode, id, number, source = table[place], ids[place], int(numbers[place]), int(sources[place])
    if (episode.id, episode.number, episode.source) == (id, number, source):
        return episode
    return replace(episode, id=id, number=number, source=source)
