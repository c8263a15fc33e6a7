"""Which row fills each cell of a batch. It is arithmetic alone, and reads nothing.

Rows are those of the whole table: its episodes end to end from row 1 on, with row 0 for a cell that holds zeros.

    table rows   0 | 1 2 3 4 | 5 6 7        two episodes, of 3 and 2 steps, each with room for a final row
    windows      (0, start 1), (1, start 1), both of length 2
    cells        [[2, 3], [6, 0]]
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from episodepipes.core.addresses import Section
from episodepipes.core.arrays import Array, Ints, nearest_steps
from episodepipes.core.draws import Bits
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field, reach_of
from episodepipes.core.windows import Windows


class Cells(NamedTuple):
    """The row that fills each cell: one offset of one step of one window.

    Both arrays are `[batches, B, T, offsets]`, or `[batches, T, B, offsets]` if time comes first.
    """

    rows: Ints
    real: Array | None
    """False where a cell is padding; None if none is."""
    stale: Array | None = None
    """True where a cell is padding only because its key has no fresh value there."""

    def without_stale(self, fresh: Array) -> "Cells":
        if not (stale := (self.rows > 0) & ~fresh).any():
            return self
        real = ~stale if self.real is None else self.real & ~stale
        return Cells(np.where(stale, 0, self.rows), real, stale if self.stale is None else stale | self.stale)


class Targets(NamedTuple):
    """The step that a goal is, for each step of each window: `[rows, T]`."""

    episodes: Ints
    steps: Ints
    distances: Ints


class Wanted:
    """The distinct rows among some cells, in order."""

    def __init__(self, cells: Sequence[Cells], origins: Ints) -> None:
        self._cells = cells
        rows = np.sort(np.concatenate([[0], *(some.rows.ravel() for some in cells)]))
        self.rows: Ints = rows[1:][rows[1:] != rows[:-1]]
        self.episodes: Ints = origins.searchsorted(self.rows, "right") - 1
        self.steps: Ints = self.rows - origins[self.episodes]

    @cached_property
    def by_episode(self) -> list[tuple[int, slice]]:
        """Each episode's place in the table, and its part of the rows."""
        firsts = np.flatnonzero(np.diff(self.episodes, prepend=-1))
        parts = (slice(*pair) for pair in pairwise([*firsts.tolist(), len(self.rows)]))
        return list(zip(self.episodes[firsts].tolist(), parts, strict=True))

    @cached_property
    def places(self) -> list[Ints]:
        """For each of the cells: where among the rows each one's is."""
        return [self.rows.searchsorted(some.rows) for some in self._cells]


class ReadPlan:
    """The rows of `batches` equal batches, whose windows lie one after another. Short ones are padded at the end."""

    def __init__(self, windows: Windows, batches: int = 1, time_first: bool = False, seeds: Bits | None = None) -> None:
        self.seeds = seeds
        """Each window's, if goals are drawn."""
        self.windows, self.table, self.batches, self.time_first = windows, windows.table, batches, time_first
        self.addresses = windows.table.addresses
        self.width = 1 if windows.length is None else windows.length
        self.all_live = windows.masked is None or not windows.masked.any()
        self.lead = int(windows.episode[0 if self.all_live else self.live.argmax()])
        """The episode of the first row that is not masked."""
        firsts = self.addresses.origins.take(windows.episode) + windows.start
        self._firsts = firsts.reshape((batches, 1, -1, 1) if time_first else (batches, -1, 1, 1))
        """The row of each window's first step, arranged like cells."""
        self._room = windows.room if self.all_live and windows.lengths is None else None
        self._measured = False
        self.stale: dict[str, Array] = {}
        """The stale cells of the fields that have no mask of their own, by name. Their steps are not real."""
        self._cells: dict[Hashable, Cells] = {}
        self._wanted: dict[Hashable, Wanted] = {}
        self._episodes: dict[int, Episode] = {}

    @cached_property
    def live(self) -> Array:
        return np.ones(len(self.windows), bool) if self.windows.masked is None else ~self.windows.masked

    @cached_property
    def _lengths(self) -> Ints:
        return self.table.lengths.take(self.windows.episode)

    def lies_inside(self, before: int, after: int) -> bool:
        """Whether no window is padded, and each has so many steps of its episode around it."""
        if self._room is None:
            return False
        if not self._measured and (self._room[0] < before or self._room[1] < after):
            starts, self._measured = self.windows.start, True
            self._room = int(starts.min()), int((self._lengths - starts).min()) - self.width
        return self._room[0] >= before and self._room[1] >= after

    def episode(self, place: int) -> Episode:
        """The episode whose columns hold the steps of the one at this place."""
        if self.addresses.whole is not None:
            return self.addresses.whole
        if self.addresses.sections:
            for section, own in self.sections:
                if place - section.first_place < len(section.table):
                    return own.episode(place - section.first_place)
        if place not in self._episodes:
            self._episodes[place] = self.table[place]
        return self._episodes[place]

    @cached_property
    def sections(self) -> list[tuple[Section, "ReadPlan"]]:
        """For tables that lie side by side: a plan of each one's windows, or of its first step if it has none."""
        plans = []
        for section in self.addresses.sections:
            places, starts = self.windows.episode - section.first_place, self.windows.start
            if not (own := self.live & (places >= 0) & (places < len(section.table))).any():
                places, starts, own = np.zeros(1, np.int64), np.zeros(1, np.int64), np.ones(1, bool)
            plans.append((section, ReadPlan(Windows(section.table, places[own], starts[own], self.windows.length))))
        return plans

    def origins(self, per_step: bool) -> Ints:
        """The first row of each episode that `episode` gives, and the end. Meta has one row for each."""
        if self.addresses.whole is not None:
            return np.array([0, self.addresses.count_rows()])
        return self.addresses.origins if per_step else np.arange(1, len(self.table) + 2)

    def cells(self, field: Field, has_final_row: Callable[[Ints], Array], always: bool = False) -> Cells:
        """Find the cells of a per-step key, which may be known `always` to have a final row.

        If not, `has_final_row` is asked, only about the episodes whose end an offset reaches.
        """
        if field.seconds is not None:
            return self._in_seconds(field, has_final_row)
        least, most = reach_of(field)
        if self.lies_inside(max(-least, 0), max(most - always, 0)):
            if field.offsets not in self._cells:
                self._cells[field.offsets] = Cells(self.find_inner_rows(field.offsets), None)
            return self._cells[field.offsets]
        near = self.windows.start[:0]
        if most > 0 and len(
            near := np.flatnonzero(self.live & (self.windows.start + self.width + most > self._lengths))
        ):
            near = near[has_final_row(self.windows.episode[near]) > 0]
        if (alike := (field.offsets, field.pad, near.tobytes())) not in self._cells:
            self._cells[alike] = self._pad_own_cells(field, near)
        return self._cells[alike]

    def find_inner_rows(self, offsets: int | Sequence[int]) -> Ints:
        """The rows of cells, none of which is padding."""
        return self._firsts + _within(self.width, offsets, self.time_first)

    def _pad_own_cells(self, field: Field, with_final_row: Ints) -> Cells:
        offsets = np.atleast_1d(field.offsets)
        ends = np.repeat(self._lengths[:, None, None], len(offsets), 2)
        ends[with_final_row] += offsets > 0  # only an offset reaches it
        steps = self.windows.start[:, None, None] + _within(self.width, field.offsets, False)
        return self._pad_cells(field, self.windows.episode[:, None], steps, ends)

    def _in_seconds(self, field: Field, has_final_row: Callable[[Ints], Array]) -> Cells:
        episodes, rates, final = self.windows.episode, np.zeros(len(self.windows)), np.zeros(len(self.windows), bool)
        rates[self.live], final[self.live] = self.table.rates(episodes[self.live]), has_final_row(episodes[self.live])
        offsets = nearest_steps(rates[:, None, None] * np.atleast_1d(field.seconds or 0.0))
        steps = self.windows.start[:, None, None] + np.arange(self.width)[:, None] + offsets
        ends = self._lengths[:, None, None] + (final[:, None, None] & (offsets > 0))
        return self._pad_cells(field, episodes[:, None], steps, ends)

    def cells_at(self, targets: Targets, field: Field, has_final_row: Callable[[Ints], Array]) -> Cells:
        steps = targets.steps[:, :, None] + np.atleast_1d(field.offsets)
        ends = self.table.lengths[targets.episodes]
        near = self.live[:, None] & (targets.steps + reach_of(field)[1] >= ends)
        ends[near] += has_final_row(targets.episodes[near]) > 0
        return self._pad_cells(field, targets.episodes, steps, ends[:, :, None])

    def _pad_cells(self, field: Field, episodes: Ints, steps: Ints, ends: Ints) -> Cells:
        filled = real = self._real[:, :, None] & (steps >= 0) & (steps < ends)
        if field.pad == "edge":
            steps = np.minimum(np.maximum(steps, 0), ends - 1)
            filled = self.live[:, None, None] & (steps >= 0)
        rows = np.where(filled, self.addresses.origins[episodes][:, :, None] + steps, 0)
        return Cells(self._arrange(rows), None if real.all() else self._arrange(real))

    @cached_property
    def meta_cells(self) -> Cells:
        """The cells of a key in meta: `[batches, B, 1, 1]`, whichever axis comes first."""
        shape = self.batches, -1, 1, 1
        rows = np.where(self.live, self.windows.episode + 1, 0).reshape(shape)
        return Cells(rows, None if self.all_live else self.live.reshape(shape))

    def wanted(self, cells: Sequence[Cells], per_step: bool) -> Wanted:
        """The distinct rows of these cells. Keys with the same cells share them, which cost more than a small read."""
        if (alike := tuple(map(id, cells))) not in self._wanted:
            self._wanted[alike] = Wanted(cells, self.origins(per_step))
        return self._wanted[alike]

    @cached_property
    def _real(self) -> Array:
        """`[rows, T]`: the steps of the windows that are not padding."""
        if self.lies_inside(0, 0):
            return np.ones((len(self.windows), self.width), bool)
        steps = self.windows.start[:, None] + np.arange(self.width)
        real: Array = self.live[:, None] & (steps >= 0) & (steps < self._lengths[:, None])
        own = self.windows.lengths
        return real if own is None else real & (np.arange(self.width) < own[:, None])

    def _arrange(self, array: Array) -> Array:
        array = array.reshape(self.batches, len(array) // self.batches, *array.shape[1:])
        return np.ascontiguousarray(array.swapaxes(1, 2)) if self.time_first else array

    def mask(self) -> Array:
        """Mark the real steps: `[batches, B, T, 1]`, arranged like cells."""
        if self.stale or not self.lies_inside(0, 0):
            mask = self._arrange(self._real[:, :, None].copy())
            for stale in self.stale.values():
                mask &= ~stale.any(3, keepdims=True)
            return mask
        rows = len(self.windows.start) // self.batches
        mask = np.empty((self.batches, *((self.width, rows) if self.time_first else (rows, self.width)), 1), bool)
        mask.fill(True)
        return mask

    def squeeze(self, array: Array, per_step: bool = True, offsets: object = 0) -> Array:
        """Drop from an array of cells the axis of time if there is none, and that of offsets if there is just one."""
        time = 1 if self.time_first and per_step else 2
        no_time = () if per_step and self.windows.length is not None else (time,)
        return array.squeeze((*no_time, 3) if isinstance(offsets, int) else no_time)

    def distances(self, targets: Targets) -> Ints:
        """How far each step is from its goal, arranged like `mask`, and 0 on padding."""
        return self._arrange(np.where(self._real, targets.distances, 0)[:, :, None])

    def beginnings(self) -> Array:
        """Mark the first step of each fresh window, arranged like `mask`."""
        flags = np.zeros((len(self.windows.start), self.width, 1), bool)
        flags[:, 0, 0] = self.live & self.windows.fresh
        return self._arrange(flags)

    def ids(self) -> Ints:
        """`[batches, B, 2]`: each row's episode number and start, or -1 and -1 if it is masked."""
        episode, ids = self.windows.episode, np.empty((len(self.windows.start), 2), np.int64)
        ids[:, 0] = self.table.numbers.take(episode)
        ids[:, 1] = self.table.first_steps.take(episode) + self.windows.start
        if self.windows.masked is not None:
            ids[self.windows.masked] = -1
        return ids.reshape(self.batches, -1, 2)

    def sources(self) -> Ints | None:
        """`[batches, B]`: each row's pipe in a `mix`, or -1 if it is masked. None without a mix."""
        own = self.windows.source
        if not self.table.has_sources and (own is None or own[0] < 0):
            return None
        sources = self.table.sources[self.windows.episode] if own is None else own.copy()
        if own is not None and self.table.has_sources:
            sources[own < 0] = self.table.sources[self.windows.episode[own < 0]]
        if self.windows.masked is not None:
            sources[self.windows.masked] = -1
        return sources.reshape(self.batches, -1)


@lru_cache(256)
def _within(width: int, offsets: int | Sequence[int], time_first: bool) -> Ints:
    """How far each cell is from its window's start: `[T, offsets]`, or `[T, 1, offsets]` if time comes first."""
    distances: Ints = np.add.outer(np.arange(width), np.atleast_1d(offsets))
    if distances.size == 1:
        return distances.reshape(())  # which NumPy adds several times as fast
    return distances[:, None] if time_first else distances
