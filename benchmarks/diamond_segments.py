"""DIAMOND's random segments of 9 steps with full frames from HDF5, as floats, in batches of 16."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
from contest import INLINE, OURS
from loaders import data_loader, grain_loader
from measure import on_two_threads, rows

import episodepipes as ep
from episodepipes.recipes import diamond
from episodepipes.testing.made_research import write_diamond

BATCH, BATCHES, LENGTH, SIDE = 16, 100, 9, 204  # as many pixels as CS:GO's 150 by 280


def write(folder: Path) -> None:
    write_diamond(folder, [1000] * 2, full_size=SIDE)


def scale(frame: np.ndarray, out: np.ndarray) -> None:
    out[...] = np.ascontiguousarray(frame[..., ::-1].transpose(2, 0, 1))
    out /= 127.5
    out -= 1


def bare(folder: Path):
    """The full frames, from memory, in the order of their bytes in the file."""
    frames = np.ones((2000, SIDE, SIDE, 3), np.uint8)
    outs = np.ones((2, BATCH, LENGTH, 3, SIDE, SIDE), np.float32)
    starts = np.random.default_rng(0).integers(0, len(frames) - LENGTH, (BATCHES, BATCH))

    def convert(thread: int) -> None:
        for batch in starts[thread::2]:
            for start, row in zip(batch, outs[thread], strict=True):
                list(map(scale, frames[start : start + LENGTH], row))

    return lambda: on_two_threads(convert) or starts.size


class Segments:
    """Tuned by hand: the small episodes are held in memory, and the recordings are kept open."""

    def __init__(self, folder: Path) -> None:
        self.episodes = list(map(torch.load, sorted(folder.rglob("*.pt"))))
        self.files = [h5py.File(folder / "full_res" / e.pop("info")["original_file_id"]) for e in self.episodes]

    def __len__(self) -> int:
        return 2 * (1000 - LENGTH)

    def __getitem__(self, index: int):
        start, number = divmod(index, 2)
        sample = {key: steps[start : start + LENGTH].numpy() for key, steps in self.episodes[number].items()}
        full = np.empty((LENGTH, 3, SIDE, SIDE), np.float32)
        for step, out in enumerate(full, start):
            scale(self.files[number][f"frame_{step}_x"][()], out)
        return sample | {"obs": sample["obs"] / np.float32(127.5) - 1, "full_res": full}


def ours(folder: Path, **options):
    options = {"batch_size": BATCH, "seq_length": LENGTH, "full_res": folder / "full_res", "workers": 2, **options}
    return rows(diamond.sample(folder / "low_res", **options) | ep.take(BATCHES), "obs")


SIDES = {
    "bare scaling": bare,
    OURS: ours,
    "episodepipes, processes": partial(ours, executor="processes"),
    INLINE: partial(ours, workers=0),
    "DataLoader, tuned": lambda at: rows(data_loader(Segments(at), BATCH, 20 * BATCH), "obs"),
    "Grain": lambda at: rows(grain_loader(Segments(at), BATCH, 20 * BATCH), "obs"),
}
