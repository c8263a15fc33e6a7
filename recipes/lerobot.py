"""LeRobot's training batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import episodepipes as ep

__all__ = ["batches"]

_TOLERANCE = 1e-4  # seconds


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

    >>> from episodepipes.testing import write_lerobot
    >>> write_lerobot(folder, [4, 6])
    >>> batch = batches(folder, 2, delta_timestamps={"action": [0, 0.05, 0.15]}, shuffle=False).peek()
    >>> batch["action"].shape, batch["action_is_pad"].tolist()
    (torch.Size([2, 3, 2]), [[False, False, False], [False, False, True]])
    """
    dataset = ep.source([url]) | ep.read_lerobot(episodes=episodes, final_rows=False, storage_options=storage_options)
    held, deltas = ep.describe(dataset), delta_timestamps or {}
    if unknown := [key for key in deltas if key not in held.keys]:
        raise ValueError(f"delta_timestamps names {unknown}, but the dataset has {list(held.keys)}.")

    fields = {}
    for key, (_, dtype, _) in held.keys.items():
        options: dict[str, Any] = {"dtype": {"f": "float32", "i": "int64", "u": "int64"}.get(dtype.kind)}
        if key in held.cameras:
            scale = [ep.transforms.scale_pixels(0, 1)] if dtype == np.uint8 else []
            options = {"transform": [ep.transforms.channels_first, *scale], "dtype": None if scale else "float32"}
        if key in deltas:
            options |= {"offsets": _to_offsets(key, deltas[key], held.fps or 0), "pad": "edge", "mask": f"{key}_is_pad"}
        fields[key] = ep.Field(key, **options)

    videos = [key for key in held.cameras if (held.schema[key].details or {})["lerobot"]["dtype"] == "video"]
    lone = [key for key in videos if len(deltas.get(key, ())) == 1]  # a video has no axis for one frame
    pictures = [key for key in held.cameras if held.schema[key].kind == "picture"]

    def as_in_lerobot(batch: dict[str, Any]) -> dict[str, Any]:
        frames = {key: batch[key].squeeze(1) for key in lone}
        return batch | frames | {f"{key}_is_pad": ~batch[f"{key}_is_pad"] for key in deltas}

    steps = dataset | ep.segment(None)
    rows = (steps | ep.shuffle(seed) if shuffle else steps) | ep.shard() | ep.batch(batch_size, drop_last=drop_last)
    pipe = rows | ep.collate(fields, mask=None, segment_id=None, workers=workers) | ep.map(as_in_lerobot)
    for key in pictures:
        if key in lone:
            pipe |= ep.declare(key, kind="picture", channels="first", pixels=(0, 1))
        if image_transforms is not None:
            pipe |= ep.augment(image_transforms, [key], channels="first", seed=seed)
    return pipe if device == "cpu" else pipe | ep.prefetch(device)


def _to_offsets(key: str, seconds: Sequence[float], fps: float) -> list[int]:
    steps = [round(time * fps) for time in seconds]
    if any(abs(step / fps - time) > _TOLERANCE for step, time in zip(steps, seconds, strict=True)):
        raise ValueError(f'The delta_timestamps of "{key}" must be multiples of 1/{fps:g}, not {list(seconds)}.')
    return steps
