"""GR-1's windows of CALVIN, as it is published or from the LMDB that GR1-Training's `calvin2lmdb.py` writes.

Beyond what the manual lists, it differs from the original in these ways:

- The training stream waits for each batch's copy to the GPU, where the original can read one that is half copied.
- An unknown `action_mode` or too small a split is an error, rather than zero actions or a negative length.
- Pickles go through a restricted loader, so that a downloaded dataset cannot run code.
- Train and test pipes share one database handle, since lmdb refuses to open a database twice in a process.
"""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

import episodepipes as ep
from episodepipes.transforms import channels_first

__all__ = ["windows", "write"]

Url = str | os.PathLike[str]
OfText = Callable[[str], Any]

_ACTION_KEYS = {"ee_rel_pose": "rel_action", "ee_abs_pose": "abs_action"}
_IN_CALVIN = {"rel_action": "rel_actions", "abs_action": "actions"}
_MARKERS: dict[str, Any] = {"episode_key": "cur_episode_{step}", "last_step_key": "cur_step"}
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


def _add_text(functions: Mapping[str, OfText], episode: ep.Episode) -> ep.Episode:
    """Replace the meta with the instruction and each function's result for it, without CLIP's batch axis."""
    text = episode.meta["instruction"]
    made = {
        key: torch.as_tensor(function(text), device="cpu").squeeze(0).numpy(force=True)
        for key, function in functions.items()
    }
    meta = ep.Episode.from_arrays({"": []}, meta={"inst": text, **made}).meta_columns
    return replace(episode, meta_columns=meta)


def _open_episodes(
    url: Url, keys: list[str], functions: Mapping[str, OfText] | None, options: Mapping[str, Any] | None
) -> ep.Pipe[ep.Episode]:
    """Open episodes with the LMDB's keys. With `functions` of the instruction, they come from CALVIN itself."""
    if functions is not None:
        stored = {_IN_CALVIN.get(key, key): key for key in keys}
        calvin = ep.source([url]) | ep.read_calvin(list(stored), storage_options=options)
        return calvin | ep.rename(stored) | ep.map(partial(_add_text, functions))
    templates = {key: key + "_{step}" for key in keys} | {"inst_token": "inst_token_{episode}"}
    reader = ep.read_lmdb(templates, codecs=dict.fromkeys(_CAMERAS, ("pickle", "jpeg")), **_MARKERS)
    return ep.list_files(url, "data.mdb", storage_options=options) | reader


def write(
    url: Url,
    folder: Url,
    tokenizer: OfText,
    encoder: OfText | None = None,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ep.Report:
    """Convert CALVIN at `url` into the LMDB that the original reads, in the local `folder`.

    `tokenizer` and `encoder` make `inst_token` and `inst_emb` from an instruction.
    The original's loader needs only the tokens.
    """
    keys = [*_CAMERAS, *_IN_CALVIN, "robot_obs", "scene_obs"]
    functions = {"inst_token": tokenizer} | ({} if encoder is None else {"inst_emb": encoder})
    templates = {key: key + "_{step}" for key in keys} | {key: key + "_{episode}" for key in ("inst", *functions)}
    codecs: dict[str, Any] = dict.fromkeys([*keys, *functions], "tensor") | dict.fromkeys(_CAMERAS, ("tensor", "jpeg"))
    writer = ep.write_lmdb(
        folder, templates, codecs=codecs, done_key="done_{step}", overwrite=overwrite, workers=workers, **_MARKERS
    )
    unnamed = ep.declare([*_IN_CALVIN, "robot_obs"], names=[])  # or the database would have keys for their notes
    return (_open_episodes(url, keys, functions, storage_options) | unnamed | writer).run()


def windows(
    url: Url,
    *,
    batch_size: int,
    sequence_length: int = 10,
    chunk_size: int = 10,
    action_mode: str = "ee_rel_pose",
    start_ratio: float = 0.0,
    end_ratio: float = 1.0,
    shuffle: bool = True,
    tokenizer: OfText | None = None,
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
    `actions` is `[B, L, C, 7]` for chunks of C steps, with a float `mask` of `[B, L, C]`. `arm_state` is `[B, L, 6]`,
    `gripper_state` `[B, L, 2]` and `inst_token` `[B, 77]`. The images are `rgb_static` and `rgb_gripper`, in bytes.
    With a `tokenizer`, such as `clip.tokenize`, `url` is CALVIN's own folder, and its frames have lost nothing to JPEG.
    """
    if action_mode not in _ACTION_KEYS:
        raise ValueError(f'action_mode must be "ee_rel_pose" or "ee_abs_pose", not {action_mode!r}.')
    if not 0 <= start_ratio < end_ratio <= 1:
        raise ValueError(f"The ratios need 0 <= start_ratio < end_ratio <= 1, not {start_ratio} and {end_ratio}.")
    action, functions = _ACTION_KEYS[action_mode], None if tokenizer is None else {"inst_token": tokenizer}
    fields = {
        **{camera: ep.Field(camera, transform=channels_first if contiguous else ()) for camera in _CAMERAS},
        "inst_token": ep.Field("inst_token"),
        "arm_state": ep.Field("robot_obs", transform=_pose, dtype=torch.float32),
        "gripper_state": ep.Field("robot_obs", transform=_gripper_one_hot, dtype=torch.float32),
        "actions": ep.Field(action, range(chunk_size), transform=_gripper_from_zero, mask="mask"),
    }
    episodes = _open_episodes(url, [*_CAMERAS, "robot_obs", action], functions, storage_options)
    # With stride 1 and end padding, a window's position is its first step's number in the database.
    starts = episodes | ep.segment(sequence_length, stride=1, pad="end")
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
