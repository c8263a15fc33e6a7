"""openpi's training rows."""

from collections.abc import Sequence
from typing import Any

import torch

import episodepipes as ep
from episodepipes.recipes._robot_rows import WORKER_CACHE, RobotRows

__all__ = ["dataset"]


def dataset(
    episodes: ep.Pipe[ep.Episode],
    action_horizon: int,
    action_keys: Sequence[str] = ("actions",),
    *,
    cache_bytes: int = WORKER_CACHE,
) -> torch.utils.data.Dataset[dict[str, Any]]:
    """What openpi's `create_torch_dataset` gives, for any episodes: a row for each step, with its task as "prompt".

    Each of `action_keys` has the next `action_horizon` steps, with an episode's last repeated. Pictures are
    `[C, H, W]`, and bytes stay bytes. A "/" in a key becomes ".". `cache_bytes` is for each worker.

    >>> from episodepipes.testing import write_rlds
    >>> write_rlds(folder, [4, 6])
    >>> row = dataset(ep.open_dataset(folder) | ep.declare(task="follow"), 50, ["action"])[3]
    >>> row["action"].shape, row["observation.image"].shape, row["prompt"]
    (torch.Size([50, 2]), torch.Size([3, 64, 64]), 'follow')
    """
    rows, steps = RobotRows(episodes), ep.segment(None)
    offsets = dict.fromkeys(action_keys, range(action_horizon))
    batches = rows.collate(rows.episodes | steps | ep.batch(1), offsets, in_bytes=True, cache_bytes=cache_bytes)
    return (batches | ep.map(_rename_task)).dataset(rows=True)


def _rename_task(batch: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": batch["task"]} | {key: entry for key, entry in batch.items() if key != "task"}
