"""Shuffled 50-step windows of 40 compressed npz episodes that fit in memory, in batches of 32."""

import os
from functools import cache, partial
from pathlib import Path

import numpy as np
from contest import INLINE, OURS
from loaders import data_loader, grain_loader
from measure import on_two_threads, rows

import episodepipes as ep
from episodepipes.testing.made_research import write_genrl

KEYS = ["observation", "action", "reward"]
EPISODES, STEPS, LENGTH, BATCH = 40, 501, 50, 32
STARTS = STEPS - LENGTH + 1
WINDOWS = EPISODES * STARTS


def write(folder: Path) -> None:
    write_genrl(folder, [STEPS] * EPISODES)


class Windows:
    def __init__(self, folder: Path, *, preload: bool = True) -> None:
        self.paths = sorted(folder.glob("*.npz"))
        self.episodes = [self.load(path) for path in self.paths] if preload else None

    def load(self, path: Path):
        with np.load(path) as arrays:
            return {key: arrays[key] for key in KEYS}

    def __len__(self) -> int:
        return WINDOWS

    def __getitem__(self, index: int):
        number, start = divmod(index, STARTS)
        episode = self.episodes[number] if self.episodes else self.load(self.paths[number])
        return {key: steps[start : start + LENGTH] for key, steps in episode.items()}


def bare(folder: Path):
    frames = np.concatenate([episode["observation"] for episode in Windows(folder).episodes])
    starts = np.random.default_rng(0).integers(0, len(frames) - LENGTH, (WINDOWS // BATCH, BATCH, 1))
    buffers = np.ones((2, 2, BATCH, LENGTH, *frames.shape[1:]), np.uint8)

    def copy(thread: int) -> None:
        for turn, steps in enumerate(starts[thread::2] + np.arange(LENGTH)):
            frames.take(steps, 0, buffers[thread, turn % 2], "clip")

    return lambda: on_two_threads(copy) or starts.size


def ours(folder: Path, workers: int = 2):
    windows = ep.list_files(folder, "*.npz") | ep.read_npz() | ep.segment(LENGTH, stride=1) | ep.shuffle()
    return rows(windows | ep.batch(BATCH) | ep.collate(KEYS, workers=workers), "reward")


def granular_side(folder: Path):
    """A record for each run of 50 steps, which is faster than one for each step."""
    import multiprocessing

    import granular

    episodes, runs = Windows(folder).episodes, -(-STEPS // LENGTH)
    with granular.DatasetWriter(folder / "granular", dict.fromkeys(KEYS, "array"), granular.encoders) as writer:
        for episode in episodes:
            for start in range(0, STEPS, LENGTH):
                writer.append({key: steps[start : start + LENGTH] for key, steps in episode.items()})
    del episodes
    opened = cache(lambda pid: granular.DatasetReader(folder / "granular", granular.decoders))
    order = np.random.default_rng(0).permutation(WINDOWS).tolist()

    def window(step: int):
        number, start = divmod(order[step % WINDOWS], STARTS)
        first, skip = number * runs + start // LENGTH, start % LENGTH
        pairs = opened(os.getpid())[range(first, first + 2)]
        return {key: np.concatenate([a[skip:], b[:skip]]) for key, (a, b) in pairs.items()}

    loader = granular.Loader(window, BATCH, 4, 2, recycle_after=4, mp=multiprocessing.get_context("fork"))
    batches = iter(loader)
    return lambda: sum(len(next(batches)["reward"]) for _ in range(150))


SIDES = {
    "bare copying": bare,
    OURS: ours,
    INLINE: partial(ours, workers=0),
    "DataLoader, np.load for each sample": lambda at: rows(data_loader(Windows(at, preload=False), 8, 128), "reward"),
    "DataLoader, preloaded, no workers": lambda at: rows(data_loader(Windows(at), BATCH, WINDOWS // 2, 0), "reward"),
    "DataLoader, preloaded": lambda at: rows(data_loader(Windows(at), BATCH, WINDOWS // 8), "reward"),
    "Grain, preloaded": lambda at: rows(grain_loader(Windows(at), BATCH, WINDOWS // 2), "reward"),
    "Granular, converted": granular_side,
}
