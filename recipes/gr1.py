"""GR-1's windows of CALVIN, from the LMDB that GR1-Training's `calvin2lmdb.py` writes."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

import episodepipes as ep
from episodepipes.transforms import channels_first

__all__ = ["windows"]

_ACTION_KEYS = {"ee_rel_pose": "rel_action_{step}", "ee_abs_pose": "abs_action_{step}"}
_CAMERAS = ("rgb_static", "rgb_gripper")


def _pose(robot_obs: NDArray[Any]) -> NDArray[Any]:
    return robot_obs[:, :6]


def _gripper_one_hot(robot_obs: NDArray[Any]) -> NDArray[Any]:
    one_hot: NDArray[Any] = np.eye(2)[((robot_obs[:, -1] + 1) / 2).astype(np.int64)]
    return one_hot


def _gripper_from_zero(actions: NDArray[Any]) -> NDArray[Any]:
    actions = actions.astype(np.float32)
    actions[:, -1] = (actions[:, -1] + 1) / 2
    return actions


def _as_original(batch: dict[str, Any], contiguous: bool) -> dict[str, Any]:
    """A float mask, and images with the channel axis first. Moving their bytes too would add a quarter to the time."""
    images = {camera: batch[camera] if contiguous else batch[camera].movedim(-1, 2) for camera in _CAMERAS}
    return {**batch, **images, "mask": batch["mask"].float()}


def windows(
    url: str | os.PathLike[str],
    *,
    batch_size: int,
    sequence_length: int = 10,
    chunk_size: int = 10,
    action_mode: str = "ee_rel_pose",
    start_ratio: float = 0.0,
    end_ratio: float = 1.0,
    shuffle: bool = True,
    contiguous: bool = False,
    seed: int = 0,
    workers: int | None = None,
    executor: Literal["threads", "processes"] | Executor = "processes",
    device: torch.device | str | int | None = None,
    cache_bytes: int = 2 * 2**30,
    storage_options: Mapping[str, Any] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    remainder: Literal["drop", "pad", "uneven"] = "drop",
) -> ep.Pipe[dict[str, Any]]:
    """Batches of the original's seven keys, with one window for each start between the two ratios of all steps.

    As in the original, the last `sequence_length + chunk_size` starts of that range are unused. Images are
    `[B, L, 3, H, W]` with channels last in memory, as the decoder writes them, unless `contiguous` is set.
    """
    if action_mode not in _ACTION_KEYS:
        raise ValueError(f'action_mode must be "ee_rel_pose" or "ee_abs_pose", not {action_mode!r}.')
    if not 0 <= start_ratio < end_ratio <= 1:
        raise ValueError(f"The ratios need 0 <= start_ratio < end_ratio <= 1, not {start_ratio} and {end_ratio}.")
    keys = {camera: camera + "_{step}" for camera in _CAMERAS}
    keys |= {"robot_obs": "robot_obs_{step}", "action": _ACTION_KEYS[action_mode], "inst_token": "inst_token_{episode}"}
    fields = {
        **{camera: ep.Field(camera, transform=channels_first if contiguous else ()) for camera in _CAMERAS},
        "inst_token": ep.Field("inst_token"),
        "arm_state": ep.Field("robot_obs", transform=_pose, dtype=torch.float32),
        "gripper_state": ep.Field("robot_obs", transform=_gripper_one_hot, dtype=torch.float32),
        "actions": ep.Field("action", range(chunk_size), transform=_gripper_from_zero, mask="mask"),
    }
    jpegs = dict.fromkeys(_CAMERAS, ("pickle", "jpeg"))

    # With stride 1 and end padding, a window's position is its first step's number in the database.
    starts = (
        ep.list_files(url, "data.mdb", storage_options=storage_options)
        | ep.read_lmdb(keys, codecs=jpegs, episode_key="cur_episode_{step}", last_step_key="cur_step")
        | ep.segment(sequence_length, stride=1, pad="end")
    )
    first, last = int(len(starts) * start_ratio), int(len(starts) * end_ratio) - sequence_length - chunk_size
    if last <= first:
        raise ep.DataError(
            f"{url}: {start_ratio} to {end_ratio} of its {len(starts)} steps leaves no window; "
            f"a split needs more than {sequence_length + chunk_size} steps."
        )
    split = starts | ep.take(first, last)
    batches = (
        (split | ep.shuffle(seed) if shuffle else split)
        | ep.shard(remainder, rank=rank, world_size=world_size)
        | ep.batch(batch_size)
        | ep.collate(fields, mask=None, segment_id=None, workers=workers, executor=executor, cache_bytes=cache_bytes)
        | ep.map(partial(_as_original, contiguous=contiguous))
    )
    return batches if device is None else batches | ep.prefetch(device)
