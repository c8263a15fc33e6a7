"""Some of a buffer's episodes as they are at one moment, as a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import ArrayColumn, Column
from episodepipes.core.draws import Bits, below, other_than
from episodepipes.core.episode import Episode
from episodepipes.core.rows import Slice
from episodepipes.core.table import EpisodeTable
from episodepipes.replay.lanes import LANES
from episodepipes.replay.pins import Pin
from episodepipes.replay.store import StepStore


class Spans(EpisodeTable):
    """Each entry is a stretch of the columns of `whole`, and entries may repeat. One is made for every batch."""

    _whole_: Episode
    lasting = False
    has_sources = False

    shortened: Array | None = None
    """Whether each one's last row has stopped being a step. None unless `n_step` has been at them."""
    terminated: Array | None = None
    others: Ints | None = None
    """The entries of random steps from which goals in other episodes are drawn, if any are."""
    early: Ints | int = 0
    """How many of each one's first steps cannot be drawn, as a field would read steps before them that are gone."""
    unready: Ints | int = 0
    """How many of each one's last steps cannot be drawn yet."""

    def __init__(
        self, whole: Episode, pin: Pin, numbers: Ints, origins: Ints, first_steps: Ints, lengths: Ints, growing: Array
    ) -> None:
        self._whole_, self._pin, self.growing = whole, pin, growing
        self.numbers, self._origins_, self.first_steps, self.lengths = numbers, origins, first_steps, lengths
        self.in_store = numbers
        """The store's numbers, which stay as they are when `numbers` are marked."""
        self._episodes: dict[int, Episode] = {}

    @classmethod
    def of_runs(cls, store: StepStore, whole: Episode, runs: Ints, starts: Ints | None = None) -> "Spans":
        """From their oldest steps, or from `starts`."""
        numbers, rows, oldest, stops, growing = store.runs.spans.take(runs, 1)
        starts = oldest if starts is None else starts
        origins, lengths = rows + starts, stops - starts
        pin = Pin(store.pins, store.lanes.index, False, origins, lengths)
        return cls(whole, pin, numbers, origins, starts, lengths, growing)

    @classmethod
    def of_lanes(cls, store: StepStore, whole: Episode, lanes: Ints) -> "Spans":
        """Each environment's steps as one episode, as `concat` makes it."""
        held = store.lanes
        starts = held.oldest[lanes]
        origins, lengths = starts + held.shift[lanes], held.end[lanes] - starts
        pin = Pin(store.pins, held.index, True, origins, lengths)
        return cls(whole, pin, LANES + held.env[lanes], origins, starts, lengths, np.ones(len(lanes), bool))

    def _others_(self, places: Ints, bits: Bits) -> Ints:
        _, firsts, distinct = np.unique(self.numbers, return_index=True, return_inverse=True)
        if self.others is None:
            shares = np.maximum(self.lengths - self.early, 0)[firsts]
        else:
            shares = np.bincount(distinct[self.others], minlength=len(firsts))
        others: Ints = firsts[other_than(distinct[places], np.concatenate([[0], shares.cumsum()]), bits)]
        return others

    def _goal_steps_(self, places: Ints, bits: Bits) -> Ints:
        early: Ints = np.broadcast_to(self.early, len(self))[places]
        return early + below(bits, np.maximum(self.lengths[places] - early, 1))

    def _final_rows_(self, column: Column, places: Ints) -> Array:
        extra = len(column) - self._whole_.length
        return np.full(len(places), extra > 0) if self.shortened is None else self.shortened[places] + extra > 0

    def find(self, episode: Episode) -> None:
        return None

    def __getitem__(self, place: Any) -> Any:
        if (number := int(self.in_store[place])) not in self._episodes:
            self._episodes[number] = self._episode(place)
        return self._episodes[number]

    def _episode(self, place: int) -> Episode:
        pin, number = self._pin.only(place), int(self.in_store[place])
        origin, length = int(self._origins_[place]), int(self.lengths[place])
        shortest = self._whole_.length - (self.shortened is not None and bool(self.shortened[place]))
        columns = {
            key: Pinned(column, origin, length + (len(column) > shortest), pin)
            for key, column in self._whole_.columns.items()
        }
        names: Sequence[str] = str(number), f"episode {number} of the buffer"
        id, location = [f"environment {number - LANES}"] * 2 if pin.walked else names
        first_step = int(self.first_steps[place])
        return Episode(id, length, columns, location=location, number=int(self.numbers[place]), first_step=first_step)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._episode, range(len(self)))

    def __len__(self) -> int:
        return len(self.lengths)


class Pinned(Slice):
    """Its rows stay as they are for as long as it lives. To another process it goes as a copy of them."""

    def __init__(self, column: Column, start: int, length: int, pin: Pin) -> None:
        super().__init__(column, start, length)
        self._pin = pin

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayColumn, (self[:],)
