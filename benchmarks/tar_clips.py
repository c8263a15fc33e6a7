"""Shuffled windows of 8 steps from 200 clips of 60 frames of 128x128, in batches of 16, with the cache off."""

import tarfile
from functools import partial
from pathlib import Path

import numpy as np
from contest import INLINE, OURS
from measure import rows

import episodepipes as ep
from episodepipes.testing import write_tar


def write(folder: Path) -> None:
    write_tar(folder / "0.tar", [60] * 200, size=128)
    (folder / "files").mkdir()
    with tarfile.open(folder / "0.tar") as archive:
        for number in range(200):
            (folder / f"files/{number}.mp4").write_bytes(archive.extractfile(f"clip{number}.front.mp4").read())
            archive.extract(f"clip{number}.action.npy", folder / "arrays", filter="data")
            np.savez(folder / f"files/{number}.npz", action=np.load(folder / f"arrays/clip{number}.action.npy"))


def windows(name: str, folder: Path, workers: int = 2):
    batches = ep.open_dataset(folder / name) | ep.segment(8) | ep.shuffle() | ep.batch(16)
    return rows(batches | ep.collate(workers=workers, cache_bytes=0), "action")


SIDES = {
    "the same files, unpacked": partial(windows, "files"),
    OURS: partial(windows, "0.tar"),
    INLINE: partial(windows, "0.tar", workers=0),
}
