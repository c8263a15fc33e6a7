"""A Dreamer replay buffer, and the data handling that goes with it.

Beyond what the manual lists, it differs from the original in these ways:

- With `frame_stack` and `cross_episodes=False`, or just after a restore, the oldest steps are not drawn, since the
  earlier frames of their stacks have left. The original's windows always cross episodes.
- Both halves of whole episodes lose `shift` steps. The original always drops one from the first, and picks the newest
  episodes when told not to.
- Videos are decoded to the end, in subfolders too. The original reads one frame, and can delete a sound file.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import fsspec
import numpy as np
import torch

import episodepipes as ep
from episodepipes.recipes._listing import list_items

__all__ = ["ReplayBuffer", "corrupt_videos", "preprocess_obs", "preprocess_obs_bits"]

_KEYS = "obs", "action", "next_obs", "reward", "terminal"
Batch = dict[str, Any]


class ReplayBuffer:
    """The latest `size` transitions of one environment. `sample` gives `batch_size` windows of `seq_len`, time first.

    Windows cross from one episode to the next, unless `cross_episodes` is False. If an observation is a stack of
    `frame_stack` frames along its first axis, only the newest is stored. `options` go to `ep.ReplayBuffer`, which is
    `buffer`.
    """

    def __init__(
        self,
        size: int,
        obs_shape: Sequence[int],
        action_size: int,
        seq_len: int,
        batch_size: int,
        *,
        seed: int = 0,
        cross_episodes: bool = True,
        frame_stack: int = 1,
        **options: Any,
    ) -> None:
        if seq_len > size:
            raise ValueError(f"A window of {seq_len} steps does not fit a buffer of {size}.")
        if frame_stack < 1 or obs_shape[0] % frame_stack:
            raise ValueError(f"An observation of shape {list(obs_shape)} is not a stack of {frame_stack} frames.")
        self.buffer = ep.ReplayBuffer(
            size, dtypes={"obs": "uint8", "action": "float32", "reward": "float32"}, **options
        )
        self._shapes, self._stack, self._batch_size = (tuple(obs_shape), (action_size,)), frame_stack, batch_size
        self._latest: Any = None  # the stack that the last step led to
        self._rng, self._crosses = np.random.default_rng(seed), cross_episodes
        stacks = {"obs": range(1 - frame_stack, 1), "next_obs": range(2 - frame_stack, 2)}
        plain = {"action": "action", "reward": "reward", "terminal": "is_terminal"}
        self._fields = {
            name: ep.Field("obs", offsets, pad="edge", stack=True) for name, offsets in stacks.items()
        } | plain
        if cross_episodes:
            episodes = self.buffer | ep.concat({name: ("obs", offsets) for name, offsets in stacks.items()})
        else:
            episodes = self.buffer.episodes()
        fields = {name: name for name in stacks} | plain if cross_episodes else self._fields
        self.batches = (
            episodes | ep.sample(seq_len, seed=seed) | ep.batch(batch_size) | ep.collate(fields, time_first=True)
        )
        self._iterator: Iterator[Batch] | None = None

    def add(self, obs: Any, action: Any, next_obs: Any, reward: float, done: bool) -> None:
        """An `obs` that is not the last `next_obs` begins a new episode, as after a time limit."""
        obs, next_obs = np.asarray(obs), np.asarray(next_obs)
        for name, value, shape in zip(_KEYS, (obs, action, next_obs), (*self._shapes, self._shapes[0]), strict=False):
            if tuple(np.shape(value)) != shape:
                raise ep.DataError(f"{name} has shape {list(np.shape(value))}, not {list(shape)}.")
        depth = len(obs) // self._stack
        if self._stack > 1 and self._latest is None and (obs[depth:] != obs[:-depth]).any():
            self._latest = self._stored_stack()
        first = self._stack > 1 and not np.array_equal(obs, self._latest)
        if (first and (obs[depth:] != obs[:-depth]).any()) or (obs[depth:] != next_obs[:-depth]).any():
            raise ep.DataError(
                f"The observations are not stacks of the last {self._stack} frames, oldest first, "
                "that begin each episode with copies of its first frame."
            )
        step = {"obs": obs[-depth:], "action": action, "reward": reward, "is_first": first}
        following = {"obs": next_obs[-depth:]}
        try:
            self.buffer.add(step, following=following, terminated=done)
        except ep.DataError:
            if not self._crosses or self._stack > 1:
                raise
            # Where episodes begin then changes no window, so unrelated transitions are taken, as by the original.
            self.buffer.add(step | {"is_first": True}, following=following, terminated=done)
        self._latest = next_obs.copy() if self._stack > 1 and not done else None

    def _stored_stack(self) -> Any:
        """What the last step led to, in a buffer that was loaded in the middle of an episode."""
        for episode in list(self.buffer.episodes())[-1:]:
            if not episode["is_last"][-1]:
                return np.concatenate(episode["obs"][np.maximum(np.arange(-self._stack, 0) + len(episode) + 1, 0)])
        return None

    def sample(self) -> tuple[torch.Tensor, ...]:
        """obs, action, next_obs, reward and terminal, each `[seq_len, batch_size, ...]`."""
        iterator, self._iterator = self._iterator or iter(self.batches), None  # after most errors one cannot go on
        batch, self._iterator = next(iterator), iterator
        return _as_original(batch)

    def sample_episodes(
        self, *, shift: int = 1, newest: bool = False
    ) -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...], torch.Tensor]:
        """`batch_size` whole episodes, at random or the newest: without their last `shift` steps, without their first,
        each as `sample` gives it, and a `[T, B]` mask that is false where a shorter episode is padded.
        """
        whole = [e for e in self.buffer.episodes() if e["is_first"][0] and e["is_last"][-1] and len(e) > shift >= 0]
        if len(whole) < self._batch_size:
            raise ep.DataError(
                f"The buffer has {len(whole)} whole episodes of more than {shift} steps, and needs {self._batch_size}."
            )
        count = self._batch_size
        chosen = range(-count, 0) if newest else self._rng.choice(len(whole), count, replace=False)
        rows = [[ep.Segment(whole[n], start, len(whole[n]) - shift) for n in chosen] for start in (0, shift)]
        earlier, later = list_items(ep.source(rows) | ep.collate(self._fields, time_first=True, workers=0))
        return _as_original(earlier), _as_original(later), earlier["mask"]

    def __len__(self) -> int:
        return len(self.buffer)


def _as_original(batch: Batch) -> tuple[torch.Tensor, ...]:
    return tuple(batch[key].float() if key == "terminal" else batch[key] for key in _KEYS)


def preprocess_obs(obs: torch.Tensor) -> torch.Tensor:
    """Pixels from [0, 255] to [-0.5, 0.5]."""
    return obs / 255.0 - 0.5


def preprocess_obs_bits(obs: torch.Tensor, bits: int = 5, *, generator: torch.Generator | None = None) -> torch.Tensor:
    """Pixels cut to their top `bits` bits and scaled to [-0.5, 0.5), with uniform noise that fills each bin."""
    if not 1 <= bits <= 8:
        raise ValueError(f"bits must be from 1 to 8, not {bits}.")
    noise = torch.rand(obs.shape, generator=generator, device=obs.device)
    return (torch.floor(obs.float() / (1 << 8 - bits)) + noise) / (1 << bits) - 0.5


def corrupt_videos(
    folder: str | os.PathLike[str],
    *,
    delete: bool = False,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, ep.DataError]:
    """The mp4 files below `folder` of which any frame does not decode, each with its error.

    With `delete` they are removed, once all are checked. A missing codec or an unreadable file is raised before that.
    """

    def check(file: ep.File) -> ep.DataError | None:
        frames = ep.source([file]) | ep.read_video() | ep.segment(16, pad="end") | ep.batch(1)
        try:
            (frames | ep.collate(workers=0, cache_bytes=0)).run(progress=False)
        except ep.DataError as error:
            return error
        return None

    files = ep.list_files(folder, "**/*.[mM][pP]4", storage_options=storage_options)
    corrupt = {file: error for file, error in zip(files, files | ep.map(check, workers=workers), strict=True) if error}
    if delete:
        for file in corrupt:
            _delete_file(file, storage_options)
    return {file.url: error for file, error in corrupt.items()}


def _delete_file(file: ep.File, storage_options: Mapping[str, Any] | None) -> None:
    with file.open():  # which refuses a file that has changed since, such as a recording that has now ended
        pass
    if "://" in file.url:
        store, path = fsspec.url_to_fs(file.url, **storage_options or {})
        store.rm_file(path)  # rm would take brackets for a pattern
    else:
        os.remove(file)
