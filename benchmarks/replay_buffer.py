"""50 windows of 50 steps of 3x64x64 frames, with next observations, from a buffer of 20,000 steps."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from contest import INLINE, OURS
from replay_growth import FRAMES, fill

from episodepipes.recipes import dreamer

SIZE, LENGTH, BATCH, BATCHES = 20_000, 50, 50, 100
RNG = np.random.default_rng(0)


def write(folder: Path) -> None:
    """Each side fills its own."""


def drawn() -> np.ndarray:
    return RNG.integers(0, SIZE - LENGTH, BATCH) + np.arange(LENGTH)[:, None]


def bare(folder: Path):
    frames, out = FRAMES[np.arange(SIZE) % 500], np.ones((2, LENGTH, BATCH, *FRAMES.shape[1:]), np.uint8)

    def work() -> int:
        with ThreadPoolExecutor(2) as threads:
            for steps in (drawn() for _ in range(BATCHES)):
                list(threads.map(lambda ahead, steps=steps: frames.take(steps + ahead, 0, out[ahead], "clip"), (0, 1)))
        return BATCH * BATCHES

    return work


def ours(folder: Path):
    fill(buffer := dreamer.ReplayBuffer(SIZE, FRAMES.shape[1:], 6, LENGTH, BATCH), SIZE // 500)
    return lambda: sum(buffer.sample()[3].shape[1] for _ in range(BATCHES))


def on_one_core(folder: Path):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return ours(folder)


def arrays() -> dict[str, np.ndarray]:
    steps = np.arange(SIZE) % 500
    small = {"action": np.zeros((SIZE, 6), np.float32), "reward": np.zeros(SIZE, np.float32), "done": steps == 499}
    return {"obs": FRAMES[steps], "next_obs": FRAMES[steps + 1], **small}


def ring(folder: Path):
    stored = arrays()

    def sample(steps: np.ndarray):
        return {key: array[steps] for key, array in stored.items()}

    return lambda: sum(sample(drawn())["reward"].shape[1] for _ in range(BATCHES // 2))


def torchrl_side(folder: Path):
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

    steps = TensorDict({**arrays(), "episode": torch.arange(SIZE) // 500}, [SIZE])
    sampler = SliceSampler(slice_len=LENGTH, traj_key="episode", cache_values=True, truncated_key=None)
    buffer = ReplayBuffer(storage=LazyTensorStorage(SIZE), sampler=sampler, batch_size=LENGTH * BATCH)
    buffer.extend(steps)
    return lambda: sum(len(buffer.sample()) // LENGTH for _ in range(BATCHES // 4))


SIDES = {"bare copying": bare, OURS: ours, INLINE: on_one_core, "a ring of NumPy arrays": ring, "TorchRL": torchrl_side}
