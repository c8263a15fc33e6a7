"""GenRL's training sequences, from its folders of npz episodes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

import episodepipes as ep

__all__ = ["sequences"]


def sequences(
    url: str | os.PathLike[str],
    *,
    batch_size: int,
    length: int,
    keys: Sequence[str] | None = None,
    seed: int = 0,
    workers: int | None = None,
    executor: Literal["threads", "processes"] = "threads",
    device: torch.device | str | int | None = None,
    cache_bytes: int = 8 * 2**30,
    storage_options: Mapping[str, Any] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> ep.Pipe[dict[str, Any]]:
    """Endless `[B, L, ...]` batches of every per-step key, or of `keys`, as stored.

    Each row is a uniform episode, then a uniform start in it. Like the original, it is meant for episodes that fit
    in memory once decoded: set `cache_bytes` to their size.
    """
    batches = (
        ep.list_files(url, "**/*.npz", storage_options=storage_options)
        | ep.read_npz(keys=keys, length_from="action")
        | ep.sample(length, "episodes", seed=seed)
        | ep.shard(rank=rank, world_size=world_size)
        | ep.batch(batch_size)
        | ep.collate(keys, mask=None, segment_id=None, workers=workers, executor=executor, cache_bytes=cache_bytes)
    )
    return batches if device is None else batches | ep.prefetch(device)
