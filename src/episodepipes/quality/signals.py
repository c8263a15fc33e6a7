"""What one episode shows of its quality, gathered as its columns are read."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.core.episode import Episode
from episodepipes.core.inference import infer_quantity
from episodepipes.quality.cameras import Film, Footage
from episodepipes.quality.lag import Lag, correlate, settle_lag
from episodepipes.quality.sensors import Sensor, Trace

_WIDEST = 128  # elements of a sensor; more are an embedding or a cloud of points
_FEWEST_STEPS = 5


@dataclass
class Signals:
    """All that is kept of one episode. `speeds` has the robot's over time, by its state and by its actions."""

    sensors: dict[str, Sensor] = field(default_factory=dict)
    cameras: dict[str, Footage] = field(default_factory=dict)
    speeds: dict[str, Array] = field(default_factory=dict)
    curves: dict[str, Array] = field(default_factory=dict)
    """Each camera's correlation with the joints, at each lag."""
    lags: dict[str, Lag] = field(default_factory=dict)
    digest: bytes | None = None
    lacks_task: bool = False


class Watcher:
    """Takes an episode's steps from whoever reads them, so that nothing is read twice."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._films: dict[str, Film] = {}
        self._numbers: dict[str, list[Array]] = {}
        self._tasks: list[Array] = []

    def watch(self, key: str) -> Callable[[Array], None] | None:
        """The function that wants this key's steps in order, if any does."""
        meaning = self._episode.meaning(key)
        if meaning.role == "task" and meaning.kind == "text":
            return self._tasks.append
        if key not in self._episode or meaning.role not in (None, "observation", "action"):
            return None
        shape, dtype = self._episode[key].step_shape, self._episode[key].dtype
        if dtype.kind not in "iuf" or 0 in shape:
            return None
        if meaning.is_image and len(shape) > 1:
            return self._films.setdefault(key, Film(meaning)).add
        is_label = dtype.kind != "f" and math.prod(shape) == 1
        is_measured = infer_quantity(key) not in ("time", "count") and math.prod(shape) <= _WIDEST
        if meaning.kind == "vector" and is_measured and (meaning.role == "action" or not is_label):
            return self._numbers.setdefault(key, []).append
        return None

    def forget(self, key: str) -> None:
        """Leave out a key that could not be read to its end."""
        self._films.pop(key, None)
        self._numbers.pop(key, None)

    def finish(self) -> Signals:
        texts = [text for steps in self._tasks for step in steps for text in np.ravel(np.asarray(step, object))]
        found = Signals(lacks_task=bool(self._tasks) and not any(_is_worded(text) for text in texts))
        traces = {key: self._make_trace(key) for key in self._numbers} if len(self._episode) >= _FEWEST_STEPS else {}
        traces = {key: trace for key, trace in traces.items() if not trace.is_counter}
        for key, film in self._films.items():
            film.finish(self._mark_real(key).reshape(len(self._episode), -1).max(1))
        changes = len(self._episode) - 1
        joints = _choose_joints(traces)
        actions = [key for key, trace in traces.items() if trace.meaning.role == "action"]
        for name, keys in ("state", joints), ("action", actions):
            if keys:
                speeds = [traces[key].measure_speed() for key in keys]
                found.speeds[name] = np.linalg.norm(speeds, axis=0).astype(np.float32)
        efforts = {key: traces[key].measure_efforts() for key in (*joints, *actions)}
        moving = np.column_stack([np.zeros((changes, 0)), *(efforts[key] for key in joints or actions)]) > 0.3
        joint_speeds = [np.linalg.norm(efforts[key], axis=1) for key in joints if traces[key].spans.size > 1]
        if singles := [efforts[key] for key in joints if traces[key].spans.size == 1]:  # a table's column for each
            joint_speeds.append(np.linalg.norm(np.hstack(singles), axis=1))
        for key, film in self._films.items():
            if fits := [correlate(film.speed, speed) for speed in joint_speeds]:
                best = max(fits, key=lambda parts: parts.mean(0).max())
                found.curves[key] = best.mean(0)
                if lag := settle_lag(best, changes, doubt=3):
                    found.lags[key] = lag
            found.cameras[key] = Footage(
                film, np.roll(moving, found.lags[key].steps if key in found.lags else 0, axis=0)
            )
        busy = {key: (effort > 0.3).any(1) for key, effort in efforts.items()}
        seen = np.any([np.zeros(changes, bool), *(film.mark_moving() for film in self._films.values())], axis=0)
        for key, trace in traces.items():
            activity = np.any([np.zeros(changes, bool), *(busy[other] for other in busy if other != key)], axis=0)
            commands = next((traces[name] for name in actions if _commands(traces[name], trace)), None)
            found.sensors[key] = Sensor(trace, commands, activity if activity.any() else seen)
        found.digest = self._digest(traces)
        return found

    def _mark_real(self, key: str) -> Array:
        """Mark what is neither stale nor padding, by step or by element."""
        episode, mask = self._episode, self._episode.schema[key].mask
        fresh = episode.fresh(key)[: len(episode)]
        return (episode[mask][: len(episode)].T & fresh).T if mask and mask in episode else fresh

    def _make_trace(self, key: str) -> Trace:
        values = np.where(self._mark_real(key).T, np.concatenate(self._numbers[key]).T, np.nan).T
        return Trace(key, self._episode.meaning(key), values)

    def _digest(self, traces: dict[str, Trace]) -> bytes | None:
        """Name the episode by its numbers, which outlast a new codec; by its frames if those never change."""
        arrays = [trace.stored for _, trace in sorted(traces.items())]
        if not any(trace.sizes.any() for trace in traces.values()):
            arrays += [film.speed for film in self._films.values()]
            if not any(film.speed.any() for film in self._films.values()):
                return None
        return hashlib.blake2b(b"".join(array.tobytes() for array in arrays), digest_size=16).digest()


def _is_worded(text: object) -> bool:
    return bool(text.strip() if isinstance(text, str | bytes) else text is not None)


def _choose_joints(traces: dict[str, Trace]) -> list[str]:
    """The keys that say where the robot is: observations, or else those with no role."""
    positions = [key for key, trace in traces.items() if trace.is_position]
    return [key for key in positions if traces[key].meaning.role] or positions


def _commands(action: Trace, state: Trace) -> bool:
    """Whether each channel of the action goes with the same channel of the state."""
    if not state.is_position or action.stored.shape != state.stored.shape:
        return False
    return not (action.names and state.names) or action.names == state.names
