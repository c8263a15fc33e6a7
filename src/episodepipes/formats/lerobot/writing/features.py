"""What each key becomes, which is settled for all episodes before anything is written."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import DataError, DataWarning, Episode, Layout, Lines, channel_axis, is_picture, quoted

COUNTED = {"timestamp": "float32", **dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], "int64")}
_TASK = re.compile(r"(.*[./])?(tasks?|(natural_)?(language_)?instruction|txt)")
_SMALLEST_VIDEO = 64  # pixels a side, in older releases of the AV1 encoder


class Feature(NamedTuple):
    key: str
    layout: Layout
    names: Sequence[str] | None

    @property
    def kind(self) -> str:
        """RGB pictures of a size that the encoder refuses are stored as PNGs."""
        shape, dtype = self.layout
        if dtype == np.uint8 and is_picture(shape) and shape[channel_axis(shape)] == 3:
            return "video" if all(side >= _SMALLEST_VIDEO and side % 2 == 0 for side in self.size) else "image"
        return "string" if dtype.kind in "OU" else dtype.name

    @property
    def size(self) -> tuple[int, ...]:
        """A picture's height and width."""
        return self.layout.shape[:2] if channel_axis(self.layout.shape) == -1 else self.layout.shape[1:]

    def upright(self, frames: Any) -> Any:
        return np.moveaxis(frames, channel_axis(self.layout.shape), -1)

    def declared(self) -> dict[str, Any]:
        if self.kind in ("video", "image"):
            return {"dtype": self.kind, "shape": [*self.size, 3], "names": ["height", "width", "channels"]}
        return {"dtype": self.kind, "shape": list(self.layout.shape) or [1], "names": self.names and list(self.names)}


def features_of(episodes: Sequence[Episode], names: Mapping[str, Sequence[str]]) -> dict[str, Feature]:
    """By their names in LeRobot. The error names every key that it cannot hold."""
    problems: dict[str, str] = {}
    features: dict[str, Feature] = {}
    for key in dict.fromkeys(key for episode in episodes for key in episode if not _made_anew(episode, key)):
        name = f"source.{key}" if key in COUNTED else key.replace("/", ".")
        try:
            if name in features:
                raise DataError(f'would have the same name as "{features[name].key}"')
            layout = _layout(episodes, key)
            own = names.get(key) or next(filter(None, (_names_of(episode, key) for episode in episodes)), None)
            if own is not None and (layout.shape or (1,)) != (len(own),):
                raise DataError(f"is {layout}, and is given {len(own)} names")
            features[name] = Feature(key, layout, own)
        except DataError as error:
            problems[key] = str(error)
    problems |= {key: "is in names=, but in no episode" for key in names if not any(key in one for one in episodes)}
    if problems:
        lines = (f'  "{key}" {problem}' for key, problem in problems.items())
        raise DataError(
            Lines.of("LeRobot cannot hold these keys; leave them out with select(), or conform() them:", *lines)
        )
    return features


def _names_of(episode: Episode, key: str) -> list[str] | None:
    names = episode.schema[key].names
    return list(names) if names and episode[key].step_shape == (len(names),) else None


def _made_anew(episode: Episode, key: str) -> bool:
    """A LeRobot set's own counts. Another's key of such a name holds data, and is kept."""
    return key == "task" or (key in COUNTED and "episode_index" in episode and "frame_index" in episode)


def _layout(episodes: Sequence[Episode], key: str) -> Layout:
    layouts: dict[Layout, str] = {}
    for episode in episodes:
        if key not in episode:
            raise DataError(f"is not in {episode.location}")
        layouts.setdefault(episode[key]._layout_(), episode.location)
        if episode[key].dtype.kind not in "biuf" and not isinstance(episode[key][0], str):
            raise DataError(f"holds {type(episode[key][0]).__name__}, which is neither numbers nor one text a step")
    (shape, dtype), *others = layouts
    if any(other.shape != shape or (other.dtype.kind in "OU") != (dtype.kind in "OU") for other in others):
        raise DataError("is " + ", but ".join(f"{layout} in {where}" for layout, where in layouts.items()))
    if len(shape) > 5 or 0 in shape:
        raise DataError(f"has the shape {list(shape)}")
    dtype = np.result_type(*(layout.dtype for layout in layouts))
    return Layout(shape, np.dtype(np.float32) if dtype == np.float16 else dtype)


def tasks_of(episode: Episode, task: str | None) -> list[str]:
    """Each step's. `task` is a key, or else the text itself."""
    keys = [*episode, *episode.meta_columns]
    if task is not None and task not in keys:
        return [task] * len(episode)
    for key in [task] if task else sorted(filter(_TASK.fullmatch, keys), key="task".__ne__):
        values = episode[key][: len(episode)].tolist() if key in episode else [episode.meta[key]] * len(episode)
        values = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]
        if all(isinstance(value, str | bytes) for value in values):
            return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]
    raise DataError(
        f"{episode.location}: has no text that says its task; pass task=, as a text or as the key with one."
    )


def warn_of_losses(episodes: Sequence[Episode], features: Mapping[str, Feature], task: str | None) -> None:
    meta = {key: None for episode in episodes for key in episode.meta_columns if not _TASK.fullmatch(key)}
    lost = [key for key in meta if key not in ("fps", "robot_type", task)]
    final = [one.key for one in features.values() if any(len(episode[one.key]) > len(episode) for episode in episodes)]
    parts = [f"the meta {quoted(lost)}"] * bool(lost) + [f"the final rows of {quoted(final)}"] * bool(final)
    if parts:
        warnings.warn(f"LeRobot has no place for {' or '.join(parts)}, and goes without.", DataWarning, stacklevel=1)
