"""Judging each episode beside the others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.quality.cameras import CameraNorms
from episodepipes.quality.findings import Finding, make_finding
from episodepipes.quality.lag import Lag, settle_lag
from episodepipes.quality.reading import EpisodeReading, find_differences
from episodepipes.quality.report import EpisodeQuality, Quality
from episodepipes.quality.sensors import SensorNorms

K = TypeVar("K")
T = TypeVar("T")

_SHORT = 0.2  # of the median length
_RESTING = 0.1  # of the usual high speed
_MOSTLY_IDLE, _MORE_IDLE = 0.8, 0.3  # shares of the steps: in all, and above the median episode's
_FEWEST_POOLED, _MOST_POOLED = 4, 2000  # episodes
_SAME_LOOK = 3 / 255


def judge(readings: Sequence[EpisodeReading]) -> Quality:
    """Make the report of episodes that were read with their signals."""
    norms = _Norms(readings)
    differences = _group([{finding.location: finding} for finding in find_differences(readings)])
    rows = []
    for reading, copy in zip(readings, _find_copies(readings), strict=True):
        idle, lags = norms.measure_idle(reading), norms.choose_lags(reading)
        damage = [finding for finding in reading.findings if finding.key not in norms.absent]
        findings = [*damage, *differences.get(reading.location, ()), *norms.judge(reading, idle, lags), *copy]
        steps = {key: lag.steps for key, lag in lags.items()}
        rows.append(EpisodeQuality(reading.id, reading.number, reading.steps, idle, steps, findings))
    notes = [f'"{key}" is constant within every episode.' for key in norms.unused]
    notes += [f'"{key}" has no file for any episode.' for key in norms.absent]
    return Quality(rows, {key: lag.steps for key, lag in norms.lags.items()}, notes)


def _group(mappings: Iterable[Mapping[K, T]]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            groups[key].append(value)
    return dict(groups)


class _Norms:
    """What is usual in a dataset."""

    def __init__(self, readings: Sequence[EpisodeReading]) -> None:
        signals = [reading.signals for reading in readings]
        sensors = _group({(key, len(one.spans)): one for key, one in each.sensors.items()} for each in signals)
        self._sensors = {place: SensorNorms(place[0], group) for place, group in sensors.items()}
        self._cameras = {key: CameraNorms(key, group) for key, group in _group(s.cameras for s in signals).items()}
        self._resting = {
            name: _RESTING * np.median([np.quantile(speed, 0.95) for speed in group])
            for name, group in _group(each.speeds for each in signals).items()
        }
        self._length = int(np.median([reading.steps for reading in readings] or 0))
        self._idle = np.median([idle for idle in map(self.measure_idle, readings) if idle is not None] or 0)
        self.lags: dict[str, Lag] = {}
        self._sees_robot: set[str] = set()
        for key, group in _group(each.curves for each in signals).items():
            curves = np.array([curve for curve in group[:: len(group) // _MOST_POOLED + 1] if curve.any()])
            if len(curves) >= _FEWEST_POOLED and (
                lag := settle_lag(curves, len(curves) * max(self._length, 1), doubt=2)
            ):
                self.lags[key] = lag
            peaks = np.argmax(group, axis=1)
            agree = np.mean(np.abs(peaks - np.median(peaks)) <= 2) >= 0.5
            if agree or 4 * sum(key in each.lags for each in signals) >= len(group):
                self._sees_robot.add(key)  # or else its few firm estimates are flukes
        # Beside a camera that works, one that never does is a placeholder.
        blank = [key for key, norms in self._cameras.items() if norms.never_changes]
        absent = _group(dict.fromkeys(reading.absent) for reading in readings)
        one_works = len(blank) < len(self._cameras)
        self.absent = [key for key, group in absent.items() if one_works and len(group) == len(readings)]
        self.unused = blank if one_works else []
        self.unused += [key for (key, _), norms in self._sensors.items() if norms.never_changes]

    def _mark_active(self, reading: EpisodeReading) -> Array:
        marks = [speed > self._resting[name] for name, speed in reading.signals.speeds.items()]
        active: Array = np.any([np.zeros(max(reading.steps - 1, 0), bool), *marks], axis=0)
        return active

    def measure_idle(self, reading: EpisodeReading) -> float | None:
        return round(1 - float(self._mark_active(reading).mean()), 3) if reading.signals.speeds else None

    def choose_lags(self, reading: EpisodeReading) -> dict[str, Lag]:
        """An episode's own firm lags; and the dataset's, where the episode's motion fits that well enough."""
        curves = reading.signals.curves
        lags = {key: lag for key, lag in reading.signals.lags.items() if key in self._sees_robot}
        for key, shared in self.lags.items():
            is_like = key not in lags or abs(lags[key].steps - shared.steps) < lags[key].doubt
            if is_like and shared.is_fault and key in curves and shared.suits(curves[key]):
                lags[key] = shared
            elif key in lags and abs(shared.steps) == 1 and lags[key].steps == 2 * shared.steps:
                lags[key] = shared  # as an estimate may be a step off
        return lags

    def judge(self, reading: EpisodeReading, idle: float | None, lags: Mapping[str, Lag]) -> Iterator[Finding]:
        location, signals = reading.location, reading.signals
        if 0 < reading.steps < _SHORT * self._length:
            text = f"is very short, with {reading.steps} steps where the median is {self._length:g}."
            yield make_finding("short", location, None, None, text)
        if signals.lacks_task:
            yield make_finding("no task", location, None, None, "its task is empty.")
        if idle is not None and idle >= max(_MOSTLY_IDLE, min(self._idle + _MORE_IDLE, 1)):
            yield make_finding("idle", location, None, None, f"the robot is idle in {idle:.0%} of its steps.")
        for key, camera in signals.cameras.items():
            if key not in self.unused:
                yield from self._cameras[key].judge(location, camera, self._mark_active(reading))
        for key, lag in lags.items():
            if lag.is_fault:
                side = "behind" if lag.steps > 0 else "ahead of"
                text = f"has a lag of {lag.steps}: it is {abs(lag.steps)} frames {side} the joints."
                yield make_finding("lag", location, key, None, text)
        for key, sensor in signals.sensors.items():
            yield from self._sensors[key, len(sensor.spans)].judge(location, sensor)


def _find_copies(readings: Sequence[EpisodeReading]) -> Iterator[list[Finding]]:
    """For each episode, the finding that it repeats an earlier one. The same motion in another scene is no copy."""
    earlier: dict[bytes | None, list[tuple[str, Array]]] = {}
    for reading in readings:
        look = np.concatenate([np.zeros(0), *(camera.look for _, camera in sorted(reading.signals.cameras.items()))])
        alike = earlier.setdefault(reading.signals.digest, []) if reading.signals.digest else []
        same = (name for name, other in alike if other.shape == look.shape and np.allclose(other, look, 0, _SAME_LOOK))
        if (original := next(same, None)) is None:
            alike.append((reading.location, look))
            yield []
        else:
            yield [make_finding("copy", reading.location, None, None, f"is a copy of {original}.")]
