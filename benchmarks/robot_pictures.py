"""Shuffled steps of two 256x256 cameras, as PNGs in 12 Parquet files, resized to 224x224."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from robot_frames import RESIZE, feature, frames, sides, write_dataset

KEYS = ["image", "wrist_image"]


def png(frame: np.ndarray) -> dict:
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def write(folder: Path) -> None:
    cells = pa.array(map(png, frames(256, 256)))
    write_dataset(folder / "robot", 12, dict.fromkeys(KEYS, feature("image", 256, 256)), dict.fromkeys(KEYS, cells))


class PlainPictures:
    """With Pillow, and all files' bytes in memory."""

    def __init__(self, root: Path) -> None:
        self.table = pq.read_table(root / "data", columns=KEYS)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, step: int) -> dict[str, torch.Tensor]:
        pictures = {key: np.array(Image.open(io.BytesIO(self.table[key][step]["bytes"].as_py()))) for key in KEYS}
        return {key: RESIZE(torch.from_numpy(picture).permute(2, 0, 1)) for key, picture in pictures.items()}


SIDES = sides(KEYS, 640, PlainPictures, [None])
