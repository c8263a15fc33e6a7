"""GenRL's training sequences and its embedding job, on its folders of npz episodes.

Beyond what the manual lists, it differs from the original in these ways:

- Episodes are decoded on first use, and there is no cap on steps.
- An episode shorter than `length` is left out with a warning, where the original raises when it happens to draw one.
- A damaged file is an error, where the original prints a line and goes on.
- The job takes a file without the key, which is what GenRL's collector writes, and gives zeros to an episode shorter
  than a window. The original raises on both.
- The job refuses a result of the wrong length, goes on after a failed file, and waits for locked ones.
"""

import math
import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

import episodepipes as ep

__all__ = ["add_embeddings", "sequences"]


def sequences(
    url: str | os.PathLike[str],
    *,
    batch_size: int,
    length: int,
    keys: Sequence[str] | None = None,
    seed: int = 0,
    workers: int | None = None,
    executor: Literal["threads", "processes"] | Executor | None = None,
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


def _lacks_embedding(key: str, episode: ep.Episode) -> bool:
    """Whether the key is missing or a placeholder: a scalar, one number or an array of another length."""
    shape = episode.meta_columns[key].step_shape if key in episode.meta else ()
    return shape[:1] != (len(episode),) or math.prod(shape) <= 1


class _OneAtATime:
    """The encoder for worker threads, which inherit neither the caller's GPU nor its `no_grad`."""

    def __init__(self, encoder: Callable[[NDArray[Any]], Any]) -> None:
        self._encoder, self._turn = encoder, threading.Lock()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def __call__(self, frames: NDArray[Any]) -> Any:
        with self._turn, torch.no_grad(), torch.cuda.device(self._gpu):
            result = self._encoder(frames)
            return result.clone() if isinstance(result, torch.Tensor) else np.array(result)  # it may reuse its output

    def __reduce__(self) -> tuple[Any, ...]:
        return _OneAtATime, (self._encoder,)


def _choose_executor(executor: Any, workers: int) -> AbstractContextManager[Any]:
    """Spawn processes, on the caller's GPU, once CUDA has started here: a forked one could not use it."""
    if executor != "processes" or not workers or not torch.cuda.is_initialized():
        return nullcontext(executor)
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(workers, spawn, torch.cuda.set_device, (torch.cuda.current_device(),))


def add_embeddings(
    url: str | os.PathLike[str],
    encoder: Callable[[NDArray[Any]], Any],
    *,
    key: str = "clip_video",
    source: str = "observation",
    overwrite: bool = False,
    workers: int = 3,
    executor: Literal["threads", "processes"] | Executor = "threads",
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    max_errors: int = 0,
) -> ep.Report:
    """Add `encoder(episode[source])`, which is `[T, D]`, to each npz file below `url` that lacks it, as `key`.

    Several processes may share a folder, and a run that was stopped is finished by the next. `workers` files are in
    hand at once, of which one is with the encoder. `overwrite=True` replaces finished columns too. `url` is on a disk
    or on S3. With an `executor`, such as a Dask cluster's, each of its processes gets a copy of the encoder.
    If more than `max_errors` files fail, the job ends with a `JobError`.
    """
    if key == source:
        raise ValueError(f'key and source are both "{key}", which would replace the frames.')
    embed = (
        ep.read_npz([source], meta=[key], optional=[key], length_from=source)
        | ep.derive(key, _OneAtATime(encoder), source, overwrite=overwrite or partial(_lacks_embedding, key))
        | ep.write_npz()
    )
    files = ep.list_files(url, "**/*.npz", storage_options=storage_options)
    with _choose_executor(executor, workers) as safe:
        return (files | ep.locked(embed, workers=workers, executor=safe, max_errors=max_errors)).run(progress=progress)
