"""Dreamer's buffer against a ring of arrays that stores both observations: memory, and cost at ten times the size."""

from functools import partial
from pathlib import Path

import numpy as np
import psutil
from contest import megabytes
from measure import rates, report

from episodepipes.recipes import dreamer

FRAMES = np.random.default_rng(0).integers(0, 256, (501, 3, 64, 64), np.uint8)
ACTION = np.zeros(6, np.float32)


def fill(buffer: dreamer.ReplayBuffer, episodes: int, stack: int = 1) -> int:
    for _ in range(episodes):
        for t in range(500):
            obs, after = (FRAMES[np.maximum(np.arange(u - stack, u) + 1, 0)].reshape(-1, 64, 64) for u in (t, t + 1))
            buffer.add(obs, ACTION, after, 0.0, t == 499)
    return 500 * episodes


def sample(buffer: dreamer.ReplayBuffer) -> int:
    return sum(buffer.sample()[3].shape[1] for _ in range(20))


def run(folder: Path) -> None:
    for stack in (1, 3):
        before = megabytes(psutil.Process())
        buffer = dreamer.ReplayBuffer(20_000, (3 * stack, 64, 64), 6, 50, 50, frame_stack=stack)
        fill(buffer, 60, stack)  # so that the ring has turned
        used, ring = megabytes(psutil.Process()) - before, 20_000 * (2 * stack * FRAMES[0].nbytes + 36) / 1e6
        print(f"  a stack of {stack}: {used:,.0f} MB, {used / ring:.2f} of the ring's {ring:,.0f} MB")
        del buffer
    buffers = {f"{size:,} steps": dreamer.ReplayBuffer(size, (3, 64, 64), 6, 50, 50) for size in (10_000, 100_000)}
    for buffer in buffers.values():
        fill(buffer, buffer.buffer.capacity // 500)
    for title, work in [("adding", partial(fill, episodes=2)), ("sampling", sample)]:
        found = rates({f"{title}, {name}": partial(work, buffer) for name, buffer in buffers.items()}, rounds=9)
        report(found, f"{title}, 10,000 steps")
