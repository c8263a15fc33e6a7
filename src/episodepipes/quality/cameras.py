"""Black and frozen cameras, from a thumbnail of each frame."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.core.inference import channel_axis
from episodepipes.core.schema import Meaning
from episodepipes.quality.findings import Finding, make_finding, mention_more
from episodepipes.quality.series import find_runs

_SIDE, _BLOCK = 64, 4  # pixels that are looked at along the shorter side, and that are averaged along each
# Shares of the range from black to white, for a thumbnail's most extreme pixel:
_STILL = 2 / 255  # what a codec changes in a picture that stays the same
_KEY_FRAME = 12 / 255  # and what it changes at a key frame
_DARK, _FLAT = 20 / 255, 8 / 255  # video's black may be 16
_SHORTEST_FREEZE = 8  # steps
_LONG_FREEZE = 20
_DRIFT = 8  # steps over which slow change is added up


class Film:
    """How one camera's frames change over one episode. It is given the frames in order, and keeps none."""

    def __init__(self, meaning: Meaning) -> None:
        self._meaning, self._rows = meaning, list[Array]()
        self._last: Array | None = None
        self._white: float | None = None
        self.look = np.zeros(0)
        """The mean of each row of the first and last thumbnails, by which a copy is known after a lossy codec."""

    def add(self, frames: Array) -> None:
        small = _shrink(frames, self._meaning)
        flat = small.reshape(len(small), -1)
        if self._last is None or self._last.shape[1] != flat.shape[1]:
            self._last, self._first = flat[:1].repeat(_DRIFT, 0), small[0]
        recent = np.concatenate([self._last, flat])
        changes, drifts = np.abs(flat - recent[_DRIFT - 1 : -1]), np.abs(flat - recent[:-_DRIFT]).max(1)
        speed = np.sqrt(np.square(changes).mean(1))
        self._rows.append(np.stack([speed, changes.max(1), drifts, flat.min(1), flat.max(1)]))
        self._last, self.look = recent[-_DRIFT:], np.concatenate([self._first.mean(1), small[-1].mean(1)], axis=None)
        self._white = 255 if frames.dtype == np.uint8 else None

    def finish(self, real: Array) -> None:
        """Set `speed` and `peaks`, the mean and the greatest change from each frame to the next, and `is_black`.

        `real` is false on stale and padded frames. A change is `lit` if both its frames are real and not black.
        """
        speed, peaks, drifts, low, high = np.concatenate(self._rows, axis=1)
        black = 0 if low.min() >= 0 else min(low.min(), -1)
        black, white = self._meaning.pixels or (black, self._white or max(high.max(), 1))
        span = white - black
        self.brightness, self._drifts = (high - black) / span, drifts / span
        dark = high <= 0 if self._meaning.kind == "depth" else (self.brightness <= _DARK) & (high - low <= _FLAT * span)
        self.is_black, shows = dark & real, real & ~dark
        self.lit = shows[1:] & shows[:-1]
        self.speed, self.peaks, self.look = speed[1:] * self.lit / span, peaks[1:] * self.lit / span, self.look / span

    def creeps(self, changes: range) -> bool:
        """Whether changes that are each too small to count add up, as in slow motion or a fade."""
        drifts = self._drifts[changes.start + _DRIFT : changes.stop + 1]
        return bool(len(drifts) and np.median(drifts) > 2 * _STILL)

    def mark_moving(self) -> Array:
        return np.asarray(self.peaks > _KEY_FRAME)

    def mark_still(self) -> Array:
        if self._meaning.kind == "depth":  # which is stored exactly, and whose range a far wall may stretch
            return np.asarray(self.peaks == 0)
        still = self.peaks <= _STILL
        beside = np.pad(still, 1, constant_values=True)
        marks: Array = still | (beside[:-2] & beside[2:] & (self.peaks <= _KEY_FRAME))
        return marks


def _shrink(frames: Array, meaning: Meaning) -> Array:
    """Give thumbnails as `[N, H, W, C]`. Averaging takes out most of a sensor's noise and a codec's."""
    if frames.ndim == 3:
        frames = frames[..., None]
    frames = np.moveaxis(frames, channel_axis(frames.shape, meaning.channels), -1)
    frames = frames.reshape(len(frames), -1, *frames.shape[-2:])  # a stack of views becomes one tall picture
    side = min(frames.shape[1:3])
    stride, block = max(side // _SIDE, 1), _BLOCK if side >= _BLOCK**2 else 1
    height, width = (size // stride // block * block for size in frames.shape[1:3])
    picked = frames[:, : height * stride : stride, : width * stride : stride].astype(np.float32)
    if frames.dtype.kind == "f":
        picked = np.nan_to_num(picked, nan=0, posinf=0, neginf=0).clip(-1e9, 1e9)
    rows = np.sum([picked[:, first::block] for first in range(block)], axis=0)
    small: Array = np.sum([rows[:, :, first::block] for first in range(block)], axis=0) / block**2
    return small


class Stillness(NamedTuple):
    """Changes of step at which a camera shows nothing new."""

    changes: range
    moved: Array
    """At how many of them each channel of the joints moves."""
    catches_up: bool
    """Whether a leap ends them. A scene that was at rest starts gently."""
    edge: float
    """The camera's speed just before or after them, as a share of its usual speed."""


class Footage:
    """What is kept of a film until all episodes are read. `moving` is `[change of step, channel of the joints]`."""

    def __init__(self, film: Film, moving: Array) -> None:
        self.count, self.look = len(film.is_black), film.look
        self.blacks = [run for run in find_runs(film.is_black) if _is_outage(film, run)]
        still, lit = film.mark_still(), film.lit
        self.moved, self.followed = moving[lit].sum(0), moving[lit & ~still].sum(0)
        runs = find_runs(still & lit)
        repeats = np.median([len(run) for run in runs]) if len(runs) >= 5 else 0  # of a camera slower than the steps
        shortest = max(min(_SHORTEST_FREEZE, self.count - 1), 4, 3 * repeats)
        usual = np.median(film.speed[~still]) if not still.all() else 0
        self.stills = []
        for run in (run for run in runs if len(run) >= shortest and not film.creeps(run)):
            before, after = film.speed[max(run.start - 1, 0) : run.start], film.speed[run.stop : run.stop + 8]
            catches_up = len(after) > 3 and after[:3].max() > max(2.5 * np.sort(after)[-2], 2 * usual)
            edge = max(before.max(initial=0), after[:1].max(initial=0)) / usual if usual else 0.5
            # A codec goes on sharpening a frozen picture, so the sudden stop may lie some steps back.
            earlier = film.speed[max(run.start - _DRIFT, 0) : run.start + 1]
            if any(speed > max(usual, 2.5 * earlier[k + 1 :].max()) for k, speed in enumerate(earlier[:-1])):
                edge = max(edge, 0.5)
            self.stills.append(Stillness(run, moving[run.start : run.stop].sum(0), catches_up, edge))
        self.is_blank = bool(film.is_black.all() or (self.stills and still.all()))


def _is_outage(film: Film, run: range) -> bool:
    """A picture that fades, as a wrist's does when it nears an object, is no outage unless it stays dark."""
    beside = film.brightness[max(run.start - 1, 0) : run.stop + 1]
    return bool(2 * len(run) > len(film.brightness) or beside.max() > 3 * _DARK)


class CameraNorms:
    """What is usual for one camera, over all episodes."""

    def __init__(self, key: str, cameras: Sequence[Footage]) -> None:
        self._key, self.never_changes = key, all(camera.is_blank for camera in cameras)
        # How much of the motion that this camera sees is each channel's: a wrist's camera does not see the other arm.
        self._seen: dict[int, Array] = {}
        for width in {len(camera.moved) for camera in cameras}:
            alike = [camera for camera in cameras if len(camera.moved) == width]
            judged = np.array([camera.moved >= min(_SHORTEST_FREEZE, camera.count / 3) for camera in alike])
            follows = np.array([camera.followed >= 0.8 * camera.moved for camera in alike])
            is_seen = 2 * (judged & follows).sum(0) >= np.maximum(judged.sum(0), 1)
            weights = is_seen * np.sum([camera.moved for camera in alike], axis=0)
            self._seen[width] = weights / max(weights.sum(), 1)

    def judge(self, location: str, camera: Footage, active: Array) -> Iterator[Finding]:
        """`active` marks the changes of step at which the robot is not idle."""
        if camera.blacks:
            text = f"is black{mention_more(len(camera.blacks))}"
            yield make_finding("black", location, self._key, max(camera.blacks, key=len), text)
        if frozen := [still.changes for still in camera.stills if self._is_frozen(camera, still, active)]:
            run, text = max(frozen, key=len), f"is frozen while the robot moves{mention_more(len(frozen))}"
            yield make_finding("frozen", location, self._key, range(run.start, run.stop + 1), text)

    def _is_frozen(self, camera: Footage, still: Stillness, active: Array) -> bool:
        busy, enough = active[still.changes.start : still.changes.stop].sum(), min(_LONG_FREEZE, camera.count / 2)
        if still.catches_up or busy < enough:
            return bool(still.catches_up and min(busy, still.moved.max(initial=0)) >= _SHORTEST_FREEZE / 2)
        missed = self._seen[len(still.moved)] @ (still.moved >= enough / 3)
        return self.never_changes or bool(missed > (0.3 if still.edge >= 1 else 0.6) and still.edge >= 0.25)
