"""Shuffled 50-step windows of 40 cached npz episodes, batch 32, against np.stack over arrays in memory."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from measure import rates, report

import episodepipes as ep
from episodepipes.cli.demo_data import write_genrl

KEYS = ["observation", "action", "reward"]
LENGTH, BATCH = 50, 32


def run(folder: Path) -> None:
    write_genrl(folder, [501] * 40)
    episodes = [{key: np.load(path)[key] for key in KEYS} for path in folder.iterdir()]
    windows = [(episode, start) for episode in episodes for start in range(501 - LENGTH + 1)]

    def stacked() -> int:
        order, count = np.random.default_rng(0).permutation(len(windows)).tolist(), 0
        for first in range(0, len(order), BATCH):
            rows = [windows[index] for index in order[first : first + BATCH]]
            batch = {key: torch.from_numpy(np.stack([e[key][s : s + LENGTH] for e, s in rows])) for key in KEYS}
            count += len(batch["reward"])
        return count

    def ours(workers: int):
        references = ep.list_files(folder) | ep.read_npz() | ep.segment(LENGTH, stride=1) | ep.shuffle()
        batches = references | ep.batch(BATCH) | ep.collate(KEYS, workers=workers)

        def epoch() -> int:
            return sum(len(batch["reward"]) for batch in batches)

        epoch()  # fills the cache
        return epoch

    frames = np.concatenate([episode["observation"] for episode in episodes])
    starts = np.random.default_rng(0).integers(0, len(frames) - LENGTH, (len(windows) // BATCH, BATCH, 1))
    buffers = np.ones((2, 2, BATCH, LENGTH, *frames.shape[1:]), np.uint8)

    def copy(thread: int) -> None:
        for turn, steps in enumerate(starts[thread::2] + np.arange(LENGTH)):
            frames.take(steps, 0, buffers[thread, turn % 2], "clip")

    def bare() -> int:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(copy, (0, 1)))
        return starts.size

    sides = {
        "bare copying, 2 threads": bare,
        "np.stack": stacked,
        "collate, 2 threads": ours(2),
        "collate, inline": ours(0),
    }
    report(rates(sides, rounds=25), "np.stack")
