"""Shuffled rows of one camera and 16 actions, in batches of 32: a pipe, and a DataLoader over its single rows.

Each side has two workers, and the cache holds few of the frames. $SIZE is the side of a frame, by default 480.
"""

import os
from pathlib import Path

import torch
from measure import rates, report, rows

import episodepipes as ep
from episodepipes.testing.made_robots import write_lerobot

SAMPLES, BATCH, CAMERA = 1280, 32, "observation.images.top"


class OneByOne:
    """Hides `__getitems__`, as openpi's wrapper does."""

    def __init__(self, dataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int):
        return self.dataset[index]


def loader(dataset):
    options = {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
    return torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, **options)


def run(folder: Path) -> None:
    write_lerobot(folder / "robot", [SAMPLES // 4] * 4, size=int(os.environ.get("SIZE", 480)))
    fields = {"image": CAMERA, "state": "observation.state", "action": ep.Field("action", range(16), pad="edge")}
    steps = ep.open_dataset(folder / "robot") | ep.segment(None)
    read = ep.collate(fields, workers=2, executor="processes", cache_bytes=2**24)
    dataset = (steps | ep.batch(BATCH) | ep.collate(fields, cache_bytes=2**23)).dataset(rows=True)
    sides = {
        "a pipe": rows(steps | ep.shuffle() | ep.batch(BATCH) | read, "action"),
        "dataset(rows=True), spawned": rows(loader(dataset), "action"),
        "the same, a row at a time": rows(loader(OneByOne(dataset)), "action"),
    }
    rates(sides, 1)  # starts the workers
    report(rates(sides, int(os.environ.get("ROUNDS", 3))), "a pipe")
