"""Batches of 256 single steps of small vectors, with next observations, from a million in npz files or in HDF5."""

from functools import partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import torch
from measure import rates, report

import episodepipes as ep

STEPS, EPISODE, BATCH, BATCHES = 1_000_000, 1000, 256, 5000


def transitions() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    shapes = {"observation": (17,), "action": (6,), "reward": ()}
    arrays = {key: rng.random((STEPS, *shape), np.float32) for key, shape in shapes.items()}
    return arrays | {"terminal": np.arange(1, STEPS + 1) % EPISODE == 0}


def write(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    for first in range(0, STEPS, EPISODE):
        np.savez(folder / f"{first}.npz", **{key: array[first : first + EPISODE] for key, array in arrays.items()})
    with h5py.File(folder / "flat.hdf5", "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, chunks=True if key == "action" else None)


def indexed(arrays: dict[str, np.ndarray]):
    rng = np.random.default_rng(0)
    while True:
        rows = rng.integers(STEPS - 1, size=BATCH)
        batch = {key: torch.from_numpy(array[rows]) for key, array in arrays.items()}
        yield batch | {"next": torch.from_numpy(arrays["observation"][rows + 1])}


def count(batches) -> int:
    return sum(1 for _ in islice(batches, BATCHES))


def run(folder: Path) -> None:
    write(folder, arrays := transitions())
    collated = ep.batch(BATCH) | ep.collate({key: key for key in arrays} | {"next": ep.Field("observation", 1)})
    npz, flat = (ep.open_dataset(folder, layout=name) for name in ("npz", "hdf5"))
    sides = {
        "NumPy's indexing": indexed(arrays),
        "sampled": npz | ep.sample(None, margin=(0, 1)) | collated,
        "shuffled": npz | ep.segment(None, margin=(0, 1)) | ep.shuffle() | ep.shard() | ep.repeat() | collated,
        "sampled from one HDF5 file": flat | ep.sample(None, margin=(0, 1)) | collated,
    }
    rounds = {name: partial(count, iter(batches)) for name, batches in sides.items()}
    rates(rounds, 1)
    report(rates(rounds, 7), "NumPy's indexing")
