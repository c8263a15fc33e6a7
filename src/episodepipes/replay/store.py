"""The steps of all environments, in the order of their arrival. The buffer's lock guards all of it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from episodepipes.core.aligning import Pooled
from episodepipes.core.arrays import Array, Ints, Layout, ranges
from episodepipes.replay import drift
from episodepipes.replay.lanes import LANES, Lanes
from episodepipes.replay.pins import Pins
from episodepipes.replay.pool import SlotPool
from episodepipes.replay.resets import RECENT_STEPS, WATCHED_STARTS, Recent, ResetWatch
from episodepipes.replay.runs import EpisodeRuns
from episodepipes.replay.steps import KeyRules, Step, StepKeys, conform_step, learn_keys

AGE, SERIAL, ENDED = "\0age", "\0serial", "\0ended"
"""Kept with each step: its place in its episode, its place among all steps, and when it became its episode's last."""

FLAG, NUMBER = Layout((), np.dtype(bool)), Layout((), np.dtype(np.int64))
_OWN = {"is_first": FLAG, "is_terminal": FLAG, AGE: NUMBER, SERIAL: NUMBER, ENDED: NUMBER}
_NEVER = 2**62
_MOST_SUSPECTS = 8  # among the steps of one call, that are looked at as resets
_NONE = np.empty(0, np.int64)


class Restored(NamedTuple):
    """The episode that saved or copied steps belong to, and the first of their places in it."""

    number: int
    origin: int


class StepStore:
    """The steps of a buffer. A step's serial counts all steps before it.

    Where a method takes `lanes`, that is one number with one step, or an array with a step for each entry.
    """

    def __init__(self, capacity: int, rules: KeyRules) -> None:
        self.capacity, self.rules = capacity, rules
        self.lanes, self.runs, self.pins = Lanes(), EpisodeRuns(), Pins()
        self.keys: StepKeys | None = None
        self.pooled = Pooled()
        """What the episodes that were copied in have declared of their keys."""
        self.pool = SlotPool(_OWN, capacity)
        self.added = self.size = self.begun = 0
        self.clock = 0
        """Advances when an episode is ended after its last step was added, which earlier snapshots must not see."""
        self.updates = 0
        """How often `update` has written."""
        self.drifted: list[str] = []
        """The keys that first differed a little from their `following` values."""
        self._noise: dict[str, float] = {}  # the most by which each key has drifted
        self._starts_seen, self._reset_watch = 0, ResetWatch()
        self._order = np.zeros((capacity, 2), np.int64)  # a run and a step in it, by serial modulo the capacity

    def revision(self) -> tuple[object, ...]:
        """Changes whenever a view of the rows must be made anew."""
        return self.lanes.moves, self.pool.room, self.clock, self.pooled.schema

    def accept(self, step: Step, count: int | None = None) -> Step:
        """Check one step, or `count` of them, and cast to the buffer's dtypes, which the first step sets."""
        step_keys = self.keys or learn_keys(step, self.rules, count)
        step = conform_step(step, step_keys, count)
        if self.keys is None:
            self.keys, self.pool = step_keys, SlotPool(step_keys.layouts | _OWN, self.capacity)
        return step

    def add(self, step: Step, lanes: Any, count: int | None) -> tuple[Ints, Any]:
        """Add a step to each of at most `capacity` lanes. Gives the runs that were cut short, and those that grew."""
        self._make_room(lanes, count or 1, 1)
        return self._enter(step, lanes, count), self._append(step, lanes, count, 0)

    def add_stretch(self, steps: Step, lane: int, count: int, restored: Restored | None = None) -> tuple[Ints, Any]:
        """`add`, for at most `capacity` consecutive steps of one episode."""
        self._make_room(lane, count, count)
        cut = self._enter(steps.pick(0), lane, None, restored)
        return cut, self._append(steps, np.full(count, lane), count, np.arange(count))[:1]

    def _make_room(self, lanes: Any, count: int, each: int) -> None:
        """Do all that can fail in adding, so that it fails before anything has changed."""
        self.pool.make_room(2 * count, self._in_use)
        runs, held = self.runs, self.lanes
        if _any(held.row[lanes] + each + 1 >= held.limit[lanes]):
            moved = held.move(each + 1)
            runs.row += moved[runs.lane]
        if runs.count + count > len(runs.number):
            places = np.arange(self.added - self.size, self.added) % self.capacity
            renamed = runs.compact(2 * count + self.size // 64 + 64)
            self._order[places, 0], held.run[:] = renamed[self._order[places, 0]], renamed[held.run]

    def _in_use(self) -> Iterator[Ints]:
        yield self.lanes.index.slots[ranges(*self.lanes.kept())]
        yield from self.pins.slots()

    def _enter(self, step: Step, lanes: Any, count: int | None, restored: Restored | None = None) -> Ints:
        """Begin an episode wherever the step does not continue an open one. Gives the runs that this ends."""
        held, arrays = self.lanes, self.pool.arrays
        runs, slots = held.run[lanes], held.index.slots[held.row[lanes]]
        anew = (runs < 0) | step.first if _any(step.first) else runs < 0
        if restored is not None:
            anew = anew or self.runs.number[runs] != restored.number
        led_to = {key: arrays[key].take(slots, 0) for key in step.following}
        if not _any(anew) and all(led_to[key].tobytes() == step.values[key].tobytes() for key in led_to):
            return _NONE
        if count is None:
            step, led_to = step.pick(None), {key: np.asarray(value)[None] for key, value in led_to.items()}
        lanes, anew = np.atleast_1d(lanes, anew)
        misfit = drift.find_misfits(step.values, led_to)
        jumped = misfit & ~anew
        if restored is None and led_to:
            if self._starts_seen < WATCHED_STARTS:
                self._refuse_resets(step, lanes, anew, misfit)
            if jumped.any():
                led_to = {key: value[jumped] for key, value in led_to.items()}
                jumped[jumped.copy()] = self._find_jumps(step.pick(jumped), led_to, lanes[jumped])
        if not (beginning := anew | jumped).any():
            return _NONE
        cut = self.end(lanes[beginning])
        self._begin(step.pick(beginning), lanes[beginning], restored)
        return cut

    def _refuse_resets(self, step: Step, lanes: Ints, anew: Array, misfit: Array) -> None:
        """Raise if a step that follows the end of an episode is one that its environment spent on resetting."""
        held = self.lanes
        after_end = anew & ~step.first & (held.oldest[lanes] < held.end[lanes])
        if (after_end & misfit).any():
            self._reset_watch.clear()
        for place in np.flatnonzero(after_end & ~misfit)[:_MOST_SUSPECTS]:
            lane = lanes[place]
            positions = np.arange(max(held.oldest[lane], held.end[lane] - RECENT_STEPS), held.end[lane])
            rows = held.index.walk[positions + held.shift[lane]]
            recent = Recent(self.pool.arrays, held.index.slots[rows], held.index.slots[rows + 1])
            self._reset_watch.check(step.pick(place), recent, int(held.env[lane]))
        if after_end.any():
            self._starts_seen += 1

    def _find_jumps(self, step: Step, led_to: dict[str, Array], lanes: Ints) -> Array:
        """Mark the resets among steps that do not start from `led_to`. The others have drifted, and go on from it."""
        held, ends = self.lanes, self.lanes.end[lanes]
        before = {key: self.pool.arrays[key][held.index.slots[held.row[lanes] - 1]] for key in led_to}
        second = self.runs.stop[held.run[lanes]] == 1
        noise = self._noise
        if not noise and second.all():  # no step of these episodes has shown that the loop passes the same values
            noise = drift.measure_noise(step.values, led_to)
        jumped = drift.find_jumps(step.values, led_to, before, noise)
        apart = ends - held.last_misfit[lanes]
        in_a_row = (apart == 1) | ((apart == 2) & second)  # a first step always fits
        in_a_row &= second | ~drift.find_clear_jumps(step.values, led_to, noise)
        misfits = np.where(in_a_row, held.misfits[lanes] + 1, 1)
        if (jumped & (misfits >= drift.MOST_MISFITS)).any():
            raise drift.too_many_misfits(drift.misfit_keys(step.values, led_to))
        held.misfits[lanes], held.last_misfit[lanes] = misfits, ends
        if not jumped.all():
            values, led_to = step.pick(~jumped).values, {key: led_to[key][~jumped] for key in led_to}
            for key, usual in drift.measure_noise(values, led_to).items():
                self._noise[key] = max(usual, self._noise.get(key, 0))
            self.drifted = self.drifted or drift.misfit_keys(values, led_to)
        return jumped

    def _begin(self, step: Step, lanes: Ints, restored: Restored | None) -> None:
        held, arrays, slots = self.lanes, self.pool.arrays, self.pool.take(len(lanes))
        rows = held.row[lanes] = held.row[lanes] + bool(step.following)  # past the last one's final row
        held.index.slots[rows] = slots
        for key in step.following:
            arrays[key][slots] = step.values[key]
        number, origin = restored or (self.begun, 0)
        if restored is not None and held.end[lanes[0]] == held.first[lanes[0]]:
            # Only the oldest episode of a restored lane may go on from steps that are gone.
            arrays["is_first"][slots], held.headless[lanes] = step.first, origin > 0
            held.skip(lanes, max(origin, int(held.first[lanes[0]])))
        else:
            arrays["is_first"][slots] = True
        held.run[lanes] = self.runs.begin(number + np.arange(len(lanes)), lanes, rows, held.end[lanes], origin)
        self.begun = max(self.begun, number + len(lanes))

    def _append(self, step: Step, lanes: Any, count: int | None, ahead: Any) -> Any:
        """Write each step `ahead` rows past its lane's next. Of several assignments to one entry, the last holds."""
        held, runs, arrays = self.lanes, self.runs, self.pool.arrays
        own, rows, positions = held.run[lanes], held.row[lanes] + ahead, held.end[lanes] + ahead
        steps, serials = runs.stop[own] + ahead, self.added if count is None else self.added + np.arange(count)
        following = held.index.slots[rows + 1] = self.pool.take(count)
        slots = held.index.slots[rows]
        for key, value in step.values.items():
            if key in step.following:
                arrays[key][following] = step.following[key]
            else:
                arrays[key][slots] = value
        arrays["is_first"][following], arrays["is_terminal"][slots] = False, step.terminal
        arrays[AGE][slots], arrays[SERIAL][slots] = steps - runs.origin[own], serials
        arrays[ENDED][slots] = _NEVER - _NEVER * step.last
        held.index.walk[positions + held.shift[lanes]] = rows
        held.row[lanes], held.end[lanes], runs.stop[own] = rows + 1, positions + 1, steps + 1
        if _any(step.last):
            held.run[lanes], runs.open[own] = np.where(step.last, -1, own), np.logical_not(step.last)
        self._arrive(own, steps, serials % self.capacity, count)
        return own

    def _arrive(self, own: Any, steps: Any, places: Any, count: int | None) -> None:
        """Give new steps the places of the oldest, which leave."""
        if (leaving := self.find_leaving(count)) is not None:
            runs, gone = leaving
            self.runs.start[runs] = gone + 1
            self.lanes.oldest[self.runs.lane[runs]] = self.runs.position[runs] + gone + 1
        self._order[places, 0], self._order[places, 1] = own, steps
        self.added, self.size = self.added + (count or 1), min(self.size + (count or 1), self.capacity)

    def find_leaving(self, count: int | None) -> tuple[Any, Any] | None:
        """The runs and steps that `count` new steps would push out, if any."""
        if (excess := self.size + (count or 1) - self.capacity) <= 0:
            return None
        if count is None:
            place = self.added % self.capacity
            return self._order[place, 0], self._order[place, 1]
        return self.places(self.added - self.size + np.arange(excess))

    def end(self, lanes: Ints) -> Ints:
        """Close the open episodes of these lanes, and give those runs."""
        own = self.lanes.run[lanes]
        if len(own := own[own >= 0]):
            runs, self.clock = self.runs, self.clock + 1
            self.lanes.run[lanes], runs.open[own] = -1, False
            lasts = (runs.row[own] + runs.stop[own] - 1)[runs.start[own] < runs.stop[own]]
            self.pool.arrays[ENDED][self.lanes.index.slots[lasts]] = self.clock
        return own

    def places(self, serials: Ints) -> tuple[Ints, Ints]:
        """Each step's run, and its place in that."""
        lap = (self.added - self.size) // self.capacity * self.capacity
        found = self._order.take(serials - lap, 0, mode="wrap")
        return found[:, 0], found[:, 1]

    def slots_at(self, numbers: Ints, steps: Ints) -> Ints:
        """The slots of the steps that a `segment_id` names, or 0 for steps that are not here."""
        if not self.size:
            return np.zeros(np.broadcast(numbers, steps).shape, np.int64)
        rows = self.runs.rows_at(numbers, steps)
        if (numbers >= LANES).any():
            rows += self.lanes.rows_at(numbers, steps)
        return self.lanes.index.slots[rows]


def _any(flags: Any) -> bool:
    """A quick `np.any`, which itself takes longer for one flag than all else in adding a step."""
    return bool(flags.any() if type(flags) is np.ndarray else flags)
