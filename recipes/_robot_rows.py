"""Any episodes as the rows of a `LeRobotDataset`, which both LeRobot's trainer and openpi's take."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import episodepipes as ep
from episodepipes.extending import Array, LazyColumns, Meaning, Rows
from episodepipes.transforms import channels_first, scale_pixels

WORKER_CACHE = 2**29  # bytes. Each worker of a trainer's DataLoader has a cache of its own.
POLICY_KEYS = ("observation", "action")
"""How the names start that LeRobot takes for a policy's inputs and outputs."""


@dataclass(eq=False)
class name_task(ep.Map[ep.Episode, ep.Episode]):
    """Give each step its instruction as "task". `keys` has, for each sort of episode, the key or meta that holds it."""

    keys: Mapping[Hashable, str]
    constant = True

    def apply(self, episode: ep.Episode, context: ep.Context) -> ep.Episode:
        key = self.keys.get(_sort_of(episode)) or _find_task(episode)
        task = episode[key] if key in episode else Rows(episode.meta_columns[key], np.zeros(len(episode), np.int64))
        columns = LazyColumns(dict.fromkeys([*episode, "task"]), lambda name: task if name == "task" else episode[name])
        meta = {name: column for name, column in episode.meta_columns.items() if name != "task"}
        schema = episode.schema.declare({"task": Meaning(kind="text", role="task")})
        return replace(episode, columns=columns, meta_columns=meta, schema=schema)


def _sort_of(episode: ep.Episode) -> Hashable:
    """What tells the datasets of a mix apart without opening a file. One episode of each sort is looked into."""
    return episode.source, tuple(episode), tuple(episode.meta)


def _find_task(episode: ep.Episode) -> str:
    for key in sorted([*episode, *episode.meta], key=lambda key: key != "task"):
        meaning = episode.schema[key] if episode.schema[key].is_image else episode.meaning(key)  # it may have no file
        if meaning.kind == "text" and (key == "task" or meaning.role == "task"):
            return key
    raise ep.DataError(
        f'{episode.location}: has no text that says its task; add ep.declare(task="..."), or, if a key has it, '
        'ep.declare(KEY, role="task").'
    )


def _check_fresh(episode: ep.Episode) -> None:
    for key in episode:
        if not (fresh := episode.fresh(key)).all():
            raise ep.DataError(
                f'{episode.location}: "{key}" has no fresh value at step {fresh.argmin()}, and a trainer has no mask '
                "for that. select() the keys you need, and add ep.cut(fresh=True) to keep the stretches in which all "
                f'are fresh. If it is sent only when it changes, add ep.declare("{key}", on_change=True).'
            )
    if len(ep.source([episode]) | ep.cut(fresh=True)) > 1:
        raise ep.DataError(
            f"{episode.location}: the stream that its steps follow drops out, and a trainer takes them to be evenly "
            "spaced. Add ep.cut(fresh=True) to divide it there."
        )


class RobotRows:
    """The keys that all of some episodes have alike, by their names in LeRobot, where a "/" is a "."."""

    def __init__(self, episodes: ep.Pipe[ep.Episode]) -> None:
        self.held = ep.describe(episodes)
        self.lengths: list[int] = []
        samples: dict[Hashable, ep.Episode] = {}
        for episode in episodes | ep.shard(rank=0, world_size=1):
            self.lengths.append(len(episode))
            if any(episode.schema[key].clock for key in episode):
                _check_fresh(episode)
            if len(episode):
                samples.setdefault(_sort_of(episode), episode)
        tasks = {sort: _find_task(episode) for sort, episode in samples.items()}
        is_named = all(tasks[sort] == "task" and "task" in episode for sort, episode in samples.items())
        self.episodes = episodes if is_named else episodes | name_task(tasks)
        unlike = self._find_unlike(list(samples.values()))
        if needed := [f'"{key}" {why}' for key, why in unlike.items() if key.startswith(POLICY_KEYS)]:
            raise ep.DataError(f"{'; '.join(needed)}. Make the episodes alike with conform(), rename() or select().")
        self.keys = {key.replace("/", "."): key for key in self.held.keys if key not in unlike and key != "task"}

    def _find_unlike(self, episodes: Sequence[ep.Episode]) -> dict[str, str]:
        """The keys that one of these episodes lacks or has in another shape, each with how."""
        unlike: dict[str, str] = {}
        for episode in episodes:
            unlike |= {
                key: f"is not in {episode.location}" for other in episodes for key in other if key not in episode
            }
            for key, (shape, _, _) in self.held.keys.items():
                if key in episode and (own := episode[key].step_shape) != shape:
                    unlike[key] = f"is {list(shape)}, but {list(own)} in {episode.location}"
        return unlike

    def is_video(self, name: str) -> bool:
        """Whether a camera is from one of LeRobot's videos, which have no axis for a single offset."""
        details = self.held.schema.get(self.keys.get(name, name), Meaning()).details or {}
        return bool(details.get("lerobot", {}).get("dtype") == "video")

    def collate(
        self, rows: ep.Pipe[Any], offsets: Mapping[str, Sequence[int]], *, in_bytes: bool, **options: Any
    ) -> ep.Pipe[dict[str, Any]]:
        """Read lists of steps as LeRobot's batches. Pictures in bytes stay so if `in_bytes`."""
        fields = {name: self.make_field(name, in_bytes) for name in self.keys} | {"task": ep.Field("task")}
        if unknown := [name for name in offsets if name not in fields]:
            raise ValueError(f"Offsets are asked of {unknown}, but the episodes have {list(fields)}.")
        for name, own in offsets.items():
            fields[name] = replace(fields[name], offsets=own, pad="edge", mask=f"{name}_is_pad")
        lone = [name for name, own in offsets.items() if len(own) == 1 and self.is_video(name)]

        def as_in_lerobot(batch: dict[str, Any]) -> dict[str, Any]:
            frames = {name: batch[name].squeeze(1) for name in lone}
            return batch | frames | {f"{name}_is_pad": ~batch[f"{name}_is_pad"] for name in offsets}

        return rows | ep.collate(fields, mask=None, segment_id=None, **options) | ep.map(as_in_lerobot)

    def make_field(self, name: str, in_bytes: bool) -> ep.Field:
        """How one step of a key is read: numbers as float32 or int64, and a camera as `[C, H, W]`."""
        key = self.keys[name]
        (shape, dtype, _), meaning = self.held.keys[key], self.held.schema[key]
        if key not in self.held.cameras:
            return ep.Field(key, dtype={"f": "float32", "i": "int64", "u": "int64"}.get(dtype.kind))
        steps: list[Any] = []
        if len(shape) == 2:
            steps.append(partial(np.expand_dims, axis=1))
        elif meaning.channels != "first":
            steps.append(channels_first)
        if dtype == np.uint8:
            return ep.Field(key, transform=steps if in_bytes else [*steps, scale_pixels(0, 1)])
        if meaning.kind == "picture" and meaning.pixels is not None:
            steps.append(partial(_to_fractions, *meaning.pixels))
        elif meaning.kind == "picture" and dtype.kind == "f":
            raise ep.DataError(
                f'"{key}" has pictures in floats; say which values are black and white, as in '
                f'ep.declare("{key}", pixels=(0, 1)).'
            )
        return ep.Field(key, transform=steps, dtype="float32")


def _to_fractions(black: float, white: float, pictures: Array) -> Array:
    return (pictures.astype(np.float32) - black) / (white - black)
