"""LeRobot's training batches, and the dataset that its trainer takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch

import episodepipes as ep
from episodepipes.recipes._robot_rows import POLICY_KEYS, WORKER_CACHE, RobotRows

__all__ = ["Dataset", "Metadata", "batches"]

_TOLERANCE = 1e-4  # seconds
_SAMPLED_FRAMES = 256
_Deltas = Mapping[str, Sequence[float]] | None


def batches(
    url: Any,
    batch_size: int,
    *,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    episodes: Iterable[int] | None = None,
    image_transforms: Callable[[torch.Tensor], torch.Tensor] | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int = 0,
    device: Any = "cpu",
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ep.Pipe[dict[str, Any]]:
    """What a `DataLoader` gives over a `LeRobotDataset` with these arguments, and sharded among the ranks.

    Pictures are float32 `[C, H, W]` from 0 to 1. A key of `delta_timestamps` gains an axis, and a key "..._is_pad".
    Depth is float32 `[1, H, W]` in millimetres. `image_transforms` gets each other camera of each row on its own.

    `url` may also be any pipe of episodes. A "/" in a key then becomes ".", and the instruction becomes "task".

    >>> from episodepipes.testing import write_lerobot
    >>> write_lerobot(folder, [4, 6])
    >>> batch = batches(folder, 2, delta_timestamps={"action": [0, 0.05, 0.15]}, shuffle=False).peek()
    >>> batch["action"].shape, batch["action_is_pad"].tolist()
    (torch.Size([2, 3, 2]), [[False, False, False], [False, False, True]])
    """
    if isinstance(url, ep.Pipe):
        if episodes is not None or storage_options is not None:
            raise TypeError("episodes= and storage_options= go with a URL; a pipe chooses its episodes with filter().")
        rows = RobotRows(url)
    else:
        reader = ep.read_lerobot(episodes=episodes, final_rows=False, storage_options=storage_options)
        rows = RobotRows(ep.source([url]) | reader)
    offsets = _to_offsets(rows, delta_timestamps)
    steps = rows.episodes | ep.segment(None)
    lists = (steps | ep.shuffle(seed) if shuffle else steps) | ep.shard() | ep.batch(batch_size, drop_last=drop_last)
    pipe = rows.collate(lists, offsets, in_bytes=False, workers=workers)
    for name in _list_cameras(rows, "picture"):
        pipe |= ep.declare(name, kind="picture", channels="first", pixels=(0, 1))
        if image_transforms is not None:
            pipe |= ep.augment(image_transforms, [name], channels="first", seed=seed)
    return pipe if device == "cpu" else pipe | ep.prefetch(device)


class Metadata:
    """What LeRobot's trainer reads of a dataset's `meta`, for any episodes: `features`, `fps`, `stats` and the rest.

    `stats` are computed from these episodes when first asked for: of a camera from 256 frames, and else from all steps.
    """

    has_language_columns = False

    def __init__(self, episodes: ep.Pipe[ep.Episode]) -> None:
        self._rows_ = rows = RobotRows(episodes)
        self.fps = _find_rate(rows)
        self.camera_keys, self.depth_keys = _list_cameras(rows, "picture", "depth"), _list_cameras(rows, "depth")
        masks = {meaning.mask for meaning in rows.held.schema.values()}  # or they would be inputs and outputs
        self.features = {
            name: self._describe_feature(name)
            for name, key in rows.keys.items()
            if key not in masks and rows.held.keys[key].dtype.kind in "biuf"
        }
        unnamed = [name for name in self.camera_keys if not name.startswith("observation.")]
        if unnamed or "action" not in self.features:
            old, new = (rows.keys[unnamed[0]], "observation.images.NAME") if unnamed else ("KEY", "action")
            raise ep.DataError(
                f'LeRobot needs a key "action", and cameras that start with "observation.", but the episodes have '
                f'{list(rows.keys.values())}; add ep.rename({{"{old}": "{new}"}}).'
            )
        bounds = [0, *accumulate(rows.lengths)]
        self.episodes = {"dataset_from_index": bounds[:-1], "dataset_to_index": bounds[1:]}

    def _describe_feature(self, name: str) -> dict[str, Any]:
        rows = self._rows_
        (shape, dtype, names), meaning = rows.held.keys[rows.keys[name]], rows.held.schema[rows.keys[name]]
        if name not in self.camera_keys:
            return {"dtype": dtype.name, "shape": shape or (1,), "names": names}
        shape = (*shape[1:], shape[0]) if len(shape) == 3 and meaning.channels == "first" else (*shape, 1)[:3]
        kind = "video" if rows.is_video(name) else "image"
        return {"dtype": kind, "shape": shape, "names": ["height", "width", "channels"]}

    @cached_property
    def stats(self) -> dict[str, dict[str, Any]]:
        """In LeRobot's layout. A camera's are `[C, 1, 1]`, and from 0 to 1 for a picture."""
        rows, stats = self._rows_, {}
        numbers = [name for name in self.features if name.startswith(POLICY_KEYS) and name not in self.camera_keys]
        for name, summary in ep.stats(rows.episodes, {name: rows.keys[name] for name in numbers}).items():
            stats[name] = _lay_out(summary, self.features[name]["shape"])
        if self.camera_keys:
            steps = rows.episodes | ep.segment(None) | ep.shuffle() | ep.take(_SAMPLED_FRAMES)
            fields = {name: rows.make_field(name, in_bytes=False) for name in self.camera_keys}
            for name, summary in ep.stats(steps | ep.map(_as_episode), fields, pictures=self.camera_keys).items():
                stats[name] = _lay_out(summary, (-1, 1, 1))
        return stats


class Dataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Any episodes in the place of a `LeRobotDataset`: a row of `batches` for each step, and a `Metadata` as `meta`.

    `delta_timestamps` may be a function of that `meta`. `image_transforms` draws from torch's global generator, as in
    LeRobot. With `return_uint8`, pictures in bytes stay so. `cache_bytes` is for each worker.

    A "/" in a key becomes ".". A key that some episodes lack is left out, or refused if it is an observation or an
    action.

    >>> from episodepipes.testing import write_rlds
    >>> write_rlds(folder, [4, 6])
    >>> episodes = ep.open_dataset(folder) | ep.declare(fps=5, task="follow")
    >>> dataset = Dataset(episodes, delta_timestamps={"action": [0, 0.2]})
    >>> len(dataset), dataset[3]["action_is_pad"].tolist(), dataset.meta.stats["observation.image"]["mean"].shape
    (10, [False, True], (3, 1, 1))
    """

    episodes = absolute_to_relative_idx = None
    """All episodes are used, and `meta.episodes` counts their own rows."""

    def __init__(
        self,
        episodes: ep.Pipe[ep.Episode],
        *,
        delta_timestamps: _Deltas | Callable[[Metadata], _Deltas] = None,
        image_transforms: Callable[[torch.Tensor], torch.Tensor] | None = None,
        return_uint8: bool = False,
        cache_bytes: int = WORKER_CACHE,
    ) -> None:
        self.meta, self.image_transforms = Metadata(episodes), image_transforms
        rows = self.meta._rows_
        self.num_frames, self.num_episodes = sum(rows.lengths), len(rows.lengths)
        offsets = _to_offsets(rows, delta_timestamps(self.meta) if callable(delta_timestamps) else delta_timestamps)
        lists = rows.episodes | ep.segment(None) | ep.batch(1)
        self._rows = rows.collate(lists, offsets, in_bytes=return_uint8, cache_bytes=cache_bytes).dataset(rows=True)
        self._pictures = _list_cameras(rows, "picture")

    def __len__(self) -> int:
        return self.num_frames

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        rows = self._rows.__getitems__(indices)
        for index, row in zip(indices, rows, strict=True):
            row.setdefault("index", torch.tensor(index % len(self)))
            if self.image_transforms is not None:
                row |= {name: self.image_transforms(row[name]) for name in self._pictures}
        return rows

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no use for `meta`, whose pipe may hold functions that `pickle` refuses."""
        return {name: value for name, value in vars(self).items() if name != "meta"}


def _list_cameras(rows: RobotRows, *kinds: str) -> list[str]:
    return [name for name, key in rows.keys.items() if rows.held.schema[key].kind in kinds]


def _as_episode(step: ep.Segment) -> ep.Episode:
    return step.episode[step.start : step.start + 1]


def _lay_out(summary: Any, shape: Sequence[int]) -> dict[str, Any]:
    arrays = {name: getattr(summary, name) for name in ("min", "max", "mean", "std")}
    arrays |= {f"q{round(100 * share):02d}": values for share, values in summary.quantiles.items()}
    return {name: values.reshape(shape) for name, values in arrays.items()} | {"count": np.array([summary.samples])}


def _find_rate(rows: RobotRows) -> float:
    if rows.held.fps is None:
        raise ep.DataError(
            "LeRobot needs one rate for all episodes. Add ep.declare(fps=...) to those that say none, and "
            "ep.resample(fps) to those that have another."
        )
    return rows.held.fps


def _to_offsets(rows: RobotRows, deltas: _Deltas) -> dict[str, list[int]]:
    offsets = {}
    for name, seconds in (deltas or {}).items():
        fps = _find_rate(rows)
        offsets[name] = [round(time * fps) for time in seconds]
        if any(abs(step / fps - time) > _TOLERANCE for step, time in zip(offsets[name], seconds, strict=True)):
            raise ValueError(f'The delta_timestamps of "{name}" must be multiples of 1/{fps:g}, not {list(seconds)}.')
    return offsets
