"""Shuffled rows of one camera and 16 numbers, in batches of 32: a pipe, and a DataLoader over its single rows.

Each side has two worker processes, which the DataLoader spawns. The cache holds few of the frames.
"""

import os
from pathlib import Path

import torch
from measure import rates, report, rows
from robot_frames import write_videos

import episodepipes as ep
from episodepipes.testing.made_robots import write_lerobot

SAMPLES, BATCH, CAMERA = 768, 32, "observation.images.top"
CACHE = 2**26  # bytes for each worker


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
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=SAMPLES)
    return torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, **options)


def compare(root: Path, size: int | None) -> None:
    fields = {"image": CAMERA, "time": "timestamp", "chunk": ep.Field("frame_index", range(16), pad="edge")}
    episodes = ep.open_dataset(root)
    steps = (episodes | ep.conform({CAMERA: (size, size, 3)}) if size else episodes) | ep.segment(None)
    read = ep.collate(fields, workers=2, executor="processes", cache_bytes=2 * CACHE)
    dataset = (steps | ep.batch(BATCH) | ep.collate(fields, cache_bytes=CACHE)).dataset(rows=True)
    sides = {
        "a pipe": rows(steps | ep.shuffle() | ep.take(SAMPLES) | ep.batch(BATCH) | read, "time"),
        "dataset(rows=True)": rows(loader(dataset), "time"),
        "the same, a row at a time": rows(loader(OneByOne(dataset)), "time"),
    }
    rates(sides, 1)  # starts the workers
    report(rates(sides, int(os.environ.get("ROUNDS", 3))), "a pipe")


def run(folder: Path) -> None:
    write_videos(folder / "large", 4, [CAMERA], "libsvtav1", {"g": "2", "crf": "30", "preset": "12"})
    write_lerobot(folder / "small", [400] * 5, size=256)
    for title, name, size in [
        ("480x640 AV1, to 224", "large", 224),
        ("480x640 AV1, at that size", "large", None),
        ("256x256 H.264", "small", None),
    ]:
        print(title)
        compare(folder / name, size)
