"""Rows a second through `augment`, for 64 rows of 2 frames of 3x96x96, on the CPU."""

from pathlib import Path

import torch
from measure import rates, report, rows
from torchvision.transforms import v2

import episodepipes as ep

PAIRS = {
    ep.transforms.random_crop(84, 84): v2.RandomCrop(84),
    ep.transforms.random_shift(4): v2.RandomCrop(96, padding=4, padding_mode="edge"),
    ep.transforms.random_resized_crop(84, 84, scale=(0.8, 1.0)): v2.RandomResizedCrop(84, scale=(0.8, 1.0)),
    ep.transforms.color_jitter(0.3, 0.3, 0.3, 0.05): v2.ColorJitter(0.3, 0.3, 0.3, 0.05),
}


def run(folder: Path) -> None:
    batches = ep.source([{"image": torch.randint(256, (64, 2, 3, 96, 96), dtype=torch.uint8)}] * 10)
    for whole, by_row in PAIRS.items():
        sides = {"torchvision, row by row": by_row, type(whole).__name__: whole}
        sides = {label: rows(batches | ep.augment(each, ["image"]), "image") for label, each in sides.items()}
        report(rates(sides, 7), "torchvision, row by row")
