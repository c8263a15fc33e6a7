"""Shuffled samples of 2 frames, 2 states and 16 actions from Zarr 2, in batches of 32, with no frame cached.

$CODEC is "lz4" or "zstd" for 96x96 in chunks of 50, as diffusion_policy has them, or "jpegxl" for UMI's 224x224.
"""

import os
from functools import partial
from pathlib import Path

import imagecodecs
import numcodecs
import numpy as np
import zarr
from contest import INLINE, OURS
from loaders import data_loader
from measure import on_two_threads, rows

import episodepipes as ep
from episodepipes.testing.made_robots import made_up

CODEC, STEPS, BATCH = os.environ.get("CODEC", "lz4"), 30_000, 32
SIDE, CHUNK, SAMPLES = (224, 1, 320) if CODEC == "jpegxl" else (96, 50, 3200)


class JpegXl(numcodecs.abc.Codec):
    codec_id = "imagecodecs_jpegxl"

    def encode(self, buf):
        return imagecodecs.jpegxl_encode(buf[0], level=99)

    def decode(self, buf, out=None):
        return numcodecs.compat.ndarray_copy(imagecodecs.jpegxl_decode(buf, numthreads=1), out)


numcodecs.register_codec(JpegXl)
numcodecs.blosc.use_threads = False
PACKER = JpegXl() if CODEC == "jpegxl" else numcodecs.Blosc(CODEC, 5, 2 * (CODEC == "zstd"))


def write(folder: Path) -> None:
    """A few chunks are encoded, and copied to every place."""
    root, scene = (
        zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2),
        made_up(np.random.default_rng(0), 600, SIDE)[0],
    )
    root.create_array("meta/episode_ends", data=np.arange(200, STEPS + 1, 200))
    for key in ("state", "action"):
        root.create_array(f"data/{key}", data=np.ones((STEPS, 2), np.float32), chunks=(STEPS, 2))
    step = scene.shape[1:]
    root.create_array("data/img", shape=(STEPS, *step), dtype="u1", chunks=(CHUNK, *step), compressors=PACKER)
    chunks = [PACKER.encode(scene[first : first + CHUNK]) for first in range(0, 600, 50)]
    for number in range(STEPS // CHUNK):
        (folder / f"a.zarr/data/img/{number}.0.0.0").write_bytes(chunks[number % len(chunks)])


def bare(folder: Path):
    chunks = [(folder / f"a.zarr/data/img/{number}.0.0.0").read_bytes() for number in range(12)]

    def decode(thread: int) -> None:
        for count in range(round(SAMPLES / 2 * (1 + 1 / CHUNK))):  # the two frames may lie in two chunks
            PACKER.decode(chunks[count % len(chunks)])

    return lambda: on_two_threads(decode) or SAMPLES


def ours(folder: Path, workers: int = 2, **options):
    fields = [
        *(ep.Field(key, [-1, 0], pad="edge") for key in ("img", "state")),
        ep.Field("action", range(16), pad="edge"),
    ]
    steps = ep.open_dataset(folder / "a.zarr") | ep.segment(None) | ep.shuffle() | ep.take(SAMPLES)
    return rows(steps | ep.batch(BATCH) | ep.collate(fields, workers=workers, cache_bytes=2**21, **options), "action")


class Sliced:
    def __init__(self, folder: Path) -> None:
        self.arrays = dict(zarr.open_group(folder / "a.zarr/data", mode="r").arrays())

    def __len__(self) -> int:
        return STEPS - 16

    def __getitem__(self, step: int):
        return {key: array[step : step + (16 if key == "action" else 2)] for key, array in self.arrays.items()}


SIDES = {
    "bare decoding": bare,
    OURS: ours,
    "episodepipes, processes": partial(ours, executor="processes"),
    INLINE: partial(ours, workers=0),
    "zarr, in a DataLoader": lambda at: rows(data_loader(Sliced(at), BATCH, SAMPLES // 4), "action"),
}
