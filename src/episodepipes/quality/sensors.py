"""Spikes, jumps and dead channels. One episode gives the suspects, and the others show which are so by nature."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.core.inference import infer_quantity
from episodepipes.core.schema import Meaning
from episodepipes.quality.findings import Finding, make_finding, mention_more
from episodepipes.quality.series import average_nearby

_SPIKE = 3  # the most steps that a spike lasts
_OVER_OWN, _OVER_OTHERS = 6, 3  # how many times a suspect exceeds its episode's large changes, and others' largest
_ABSURD = 100  # times a key's range, which no channel does by nature
_SHORTEST_STALL, _BRIEF_REST = 15, 2  # steps
_FEWEST_CHANGES = 20  # from which an episode shows what is large for it
_MOST_LEAPS = 20  # that are kept of one key in one episode


class Trace:
    """One key's channels over one episode, as `[step, channel]`, without the leaps of angles and rotations."""

    def __init__(self, key: str, meaning: Meaning, values: Array) -> None:
        self.meaning, self.quantity = meaning, infer_quantity(key)
        self.stored = values.reshape(len(values), -1).astype(np.float64)
        width = self.stored.shape[1]
        self.names = list(meaning.names) if meaning.names and len(meaning.names) == width else None
        self.quantities = np.array(
            [infer_quantity(name) or self.quantity for name in self.names or [""] * width], object
        )
        self.values = _unwrap(_hold_last_finite(self.stored))
        finite = np.isfinite(self.stored)
        self.known = finite[1:] & finite[:-1]
        self.changes = np.diff(self.values, axis=0) * self.known
        trim, ordered = min(_SPIKE, len(values) // 4), np.sort(self.values, axis=0)
        self.spans = ordered[-1 - trim] - ordered[trim]
        self.sizes = np.abs(self.changes)

    @property
    def is_position(self) -> bool:
        """Whether it may say where the robot is, as opposed to what it was told or what it feels."""
        return self.meaning.role != "action" and self.quantity in (None, "gripper")

    @property
    def is_counter(self) -> bool:
        """Whether it is one number that rises at every step at a steady pace, as a frame's number or a time does."""
        if self.changes.shape[1] > 1 or self.meaning.role or len(rises := self.changes[self.known]) < _FEWEST_CHANGES:
            return False
        low, high = np.quantile(rises, [0.1, 0.9])
        return bool(0 < high < 1.5 * low)

    def measure_efforts(self) -> Array:
        """Each channel's speed as a share of its own high speed. It is 0 for noise, and for a channel that creeps."""
        high = np.maximum(np.quantile(self.sizes, 0.95, axis=0), self.sizes.max(0) / 10)
        travels = _goes_somewhere(self.values, self.sizes) & (self.spans > self.spans.max() / 50)
        travels &= (self.quantities != "force") & (self.quantities != "rate")
        efforts: Array = np.minimum(self.sizes / np.where(travels, high, np.inf), 1.5)
        return efforts

    def measure_speed(self) -> Array:
        """The key's speed in its own units, over a few steps so that noise cancels."""
        speed: Array = np.linalg.norm(average_nearby(self.changes[:, self.quantities != "force"], 2), axis=1)
        return speed


def _hold_last_finite(values: Array) -> Array:
    finite = np.isfinite(values)
    rows = np.maximum.accumulate(np.where(finite, np.arange(len(values))[:, None], finite.argmax(0)), axis=0)
    held = np.take_along_axis(values, rows, 0)
    return np.asarray(np.nan_to_num(held, nan=0, posinf=0, neginf=0).clip(-1e30, 1e30))  # so that speeds stay finite


def _unwrap(values: Array) -> Array:
    """Undo what only looks like a leap. The numbers show it, since few datasets declare their angles."""
    for width, length in (4, 1), (3, math.pi):  # a quaternion or a half turn means the same with the other sign
        for first in range(values.shape[1] - width + 1):
            part = values[:, first : first + width]
            fits = np.abs(np.linalg.norm(part, axis=1) / length - 1) < (0.01 if width == 4 else 0.1)
            flips = fits[1:] & fits[:-1] & ((part[1:] * part[:-1]).sum(1) < -0.8 * length**2)
            if flips.any() and (width == 3 or fits.mean() > 0.9):
                part[1:] *= np.cumprod(np.where(flips, -1, 1))[:, None]
    for period in 2 * math.pi, 360:
        changes = np.diff(values, axis=0)
        wraps = (np.abs(changes) > 0.85 * period) & (np.ptp(values, axis=0) < 1.01 * period)
        values[1:] -= np.cumsum(wraps * np.sign(changes), axis=0) * period
    return values


def _goes_somewhere(values: Array, sizes: Array) -> Array:
    """Whether channels range further than noise does, which is about 4 of its larger changes."""
    further: Array = np.ptp(values, axis=0) > 6 * np.quantile(sizes, 0.75, axis=0)
    return further


class Leap(NamedTuple):
    """A change far beyond the others of its episode. A spike comes back, and a jump does not."""

    kind: str
    channel: int
    steps: range
    size: float
    before: float
    after: float
    may_be_natural: bool


class Sensor:
    """What is kept of a trace until all episodes are read. `commands` is the action with the same channels, if any.

    `activity` marks the changes of step at which another key or a camera moves.
    """

    def __init__(self, trace: Trace, commands: Trace | None, activity: Array) -> None:
        self.names, self.role, self.count = trace.names, trace.meaning.role, len(trace.changes)
        self.spans, self.largest = trace.spans, trace.sizes.max(0)
        self.leaps = sorted(_find_leaps(trace), key=lambda leap: -leap.size)[:_MOST_LEAPS]
        # The longest rest of each channel, and in the last place that of all together.
        still = np.column_stack([trace.sizes == 0, ~trace.sizes.any(1)])
        places = np.arange(1, self.count + 1)[:, None]
        rested = places - np.maximum.accumulate(np.where(still, 0, places), axis=0)
        self.rests, self.ends = rested.max(0), rested.argmax(0) + 1
        during = (places > self.ends - self.rests) & (places <= self.ends)
        self.missed = (during & activity[:, None] & np.column_stack([trace.known, trace.known.any(1)])).sum(0)
        self.is_force = bool((trace.quantities == "force").all())  # which may be 0 until something is touched
        self.commanded: Array | None = None
        if commands is not None:
            told = np.ma.masked_array(commands.values[1:], ~during[:, :-1])
            self.commanded = (told.max(0) - told.min(0)).filled(0)


def _find_leaps(trace: Trace) -> Iterator[Leap]:
    count = len(trace.sizes)
    rank = min(max(2 * _SPIKE + 1, count // 30), (count + 1) // 2)
    large = np.sort(trace.sizes, axis=0)[-rank]
    suspect = (trace.sizes > _OVER_OWN * large) & (trace.quantities != "force")
    for channel in np.flatnonzero(suspect.any(0)).tolist():
        changes, stored = trace.changes[:, channel], trace.stored[:, channel]
        ordinary = np.where(suspect[:, channel], 0, changes)
        is_switch = not _goes_somewhere(np.cumsum(ordinary), np.abs(ordinary))
        # Euler angles swing near their poles, and a gripper, a velocity or a target changes as fast as it likes.
        is_abrupt = channel in (trace.meaning.rotations or ()) or trace.quantities[channel] in (
            "gripper",
            "rate",
            "command",
        )
        is_abrupt |= count < _FEWEST_CHANGES
        done = 0
        for place in np.flatnonzero(suspect[:, channel]).tolist():
            if place < done:
                continue
            size, later = abs(changes[place]), np.cumsum(changes[place : place + _SPIKE + 1])
            back = np.flatnonzero(np.abs(later) < size / 3)
            ends = float(stored[place]), float(stored[place + 1])
            if len(back):
                done = place + int(back[0]) + 1
                yield Leap("spike", channel, range(place + 1, done), size, *ends, is_abrupt or not large[channel])
            elif place in (0, count - 1):
                row = 0 if place == 0 else count
                is_dummy = not trace.stored[row].any()  # as the action is that comes with the first observation
                natural = is_abrupt or is_dummy or not large[channel]
                yield Leap("spike", channel, range(row, row + 1), size, *(ends if row else ends[::-1]), natural)
            elif not (is_abrupt or is_switch) and size > 3 * np.abs(changes[[place - 1, place + 1]]).max():
                yield Leap("jump", channel, range(place + 1, place + 2), size, *ends, may_be_natural=False)


def _raise_to_median(scales: Array) -> Array:
    """A channel that hardly moves must not be held to its own small scale."""
    return np.maximum(scales, np.median(scales[scales > 0])) if scales.any() else scales


class SensorNorms:
    """What is usual for one key, over all episodes."""

    def __init__(self, key: str, sensors: Sequence[Sensor]) -> None:
        self._key = key
        self._spans = np.median([sensor.spans for sensor in sensors], axis=0)
        self._rests = np.median([sensor.rests for sensor in sensors], axis=0)
        self._rest_shares = np.quantile([sensor.rests / sensor.count for sensor in sensors], 0.5, 0, method="lower")
        largest = np.quantile([sensor.largest for sensor in sensors], 0.75, axis=0, method="lower")
        usual = _OVER_OTHERS * _raise_to_median(largest) if len(sensors) > 1 else 0
        self._limits = np.maximum(_raise_to_median(self._spans) / 4, usual)
        self.never_changes = not any(sensor.largest.any() for sensor in sensors)

    def judge(self, location: str, sensor: Sensor) -> Iterator[Finding]:
        def name(channel: int) -> str:
            return f'"{sensor.names[channel]}"' if sensor.names else f"element {channel}"

        for kind, verb in ("spike", "spikes"), ("jump", "jumps"):
            if leaps := [leap for leap in sensor.leaps if leap.kind == kind and self._is_fault(leap)]:
                leap, more = leaps[0], mention_more(len({leap.steps.start for leap in leaps}))
                what = f"{name(leap.channel)} {verb}" if len(sensor.spans) > 1 else verb
                text = f"{what} from {leap.before:.4g} to {leap.after:.4g}{more}"
                yield make_finding(kind, location, self._key, leap.steps, text)
        if len(dead := np.flatnonzero(self._mark_dead(sensor))):
            whole = dead[-1] == len(sensor.spans)
            first = dead[-1] if whole else dead[0]
            what = "is dead" if whole else f"is dead in {', '.join(map(name, dead.tolist()))}"
            steps = range(int(sensor.ends[first] - sensor.rests[first]), int(sensor.ends[first]) + 1)
            yield make_finding("dead", location, self._key, steps, f"{what}: it stays the same while the robot moves.")

    def _is_fault(self, leap: Leap) -> bool:
        if leap.kind == "spike" and leap.size > _ABSURD * (self._spans.max() or 1):
            return True
        return not leap.may_be_natural and leap.size > self._limits[leap.channel]

    def _mark_dead(self, sensor: Sensor) -> Array:
        """A channel may rest because nobody uses it. So it must be told to move, or be one that never rests."""
        whole = sensor.rests == sensor.count
        unusual = (sensor.rests > 4 * self._rests) | (whole & (self._rest_shares < 0.25))
        dead: Array = unusual & (sensor.missed >= min(_SHORTEST_STALL, max(sensor.count // 2, 4)))
        several = len(sensor.spans) > 1 and not sensor.is_force
        if sensor.role == "action":
            dead &= np.append(np.zeros(len(sensor.spans), bool), whole[-1] and several)
        elif sensor.commanded is None:
            dead &= np.append(self._rests[:-1] <= _BRIEF_REST, several or self._rests[-1] <= _BRIEF_REST)
        else:
            told = sensor.commanded > self._spans / 4
            dead &= np.append(told, told.any() or whole[-1])
        return dead
