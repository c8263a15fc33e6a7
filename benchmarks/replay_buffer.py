"""Dreamer's buffer against a ring of arrays that stores both observations: memory, and cost at ten times the size."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from measure import rates, report
from minerl_memory import megabytes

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
        before = megabytes(os.getpid())
        buffer = dreamer.ReplayBuffer(20_000, (3 * stack, 64, 64), 6, 50, 50, frame_stack=stack)
        fill(buffer, 60, stack)  # so that the ring has turned
        used, ring = megabytes(os.getpid()) - before, 20_000 * (2 * stack * FRAMES[0].nbytes + 36) / 1e6
        print(f"  a stack of {stack}: {used:,.0f} MB, {used / ring:.2f} of the ring's {ring:,.0f} MB")
        del buffer
    buffers = {f"{size:,} steps": dreamer.ReplayBuffer(size, (3, 64, 64), 6, 50, 50) for size in (10_000, 100_000)}
    for buffer in buffers.values():
        fill(buffer, buffer.buffer.capacity // 500)
    for title, work in [("adding", partial(fill, episodes=2)), ("sampling", sample)]:
        found = rates({f"{title}, {name}": partial(work, buffer) for name, buffer in buffers.items()}, rounds=9)
        report(found, f"{title}, 10,000 steps")
    ring, out = np.ones((10_000, FRAMES[0].size), np.uint8), np.ones((2, 2500, FRAMES[0].size), np.uint8)

    def bare() -> int:
        with ThreadPoolExecutor(2) as threads:
            for starts in np.random.default_rng(0).integers(0, 9900, (20, 50)):
                rows = (starts + np.arange(50)[:, None]).ravel()
                list(threads.map(lambda ahead, rows=rows: ring.take(rows + ahead, 0, out[ahead], "clip"), (0, 1)))
        return 1000

    sides = {"bare copying, 2 threads": bare, "sampling": partial(sample, buffers["10,000 steps"])}
    report(rates(sides, rounds=9), "bare copying, 2 threads")
