"""GR-1's shuffled windows of 10 steps from an LMDB of JPEGs, in batches of 19, with the cache off."""

import pickle
from functools import partial
from pathlib import Path

import lmdb
import numpy as np
import simplejpeg
from contest import INLINE, OURS
from loaders import data_loader, grain_loader, padded
from measure import on_two_processes, rows

from episodepipes.recipes import gr1
from episodepipes.testing.made_research import write_gr1

LENGTHS = [65, 40, 65, 34, 65] * 20
ENDS = np.repeat(np.cumsum(LENGTHS), LENGTHS)
CAMERAS = {"rgb_static": 200, "rgb_gripper": 84}
BATCH, WINDOW = 19, 10


def write(folder: Path) -> None:
    write_gr1(folder, LENGTHS)


class Windows:
    """Tuned by hand: the small keys are held in memory, and JPEGs are decoded straight into the window."""

    def __init__(self, folder: Path) -> None:
        self.database = lmdb.open(str(folder), readonly=True, lock=False)
        self.states, self.actions = (
            np.stack([self.get(key, step) for step in range(len(ENDS))]).astype(np.float32)
            for key in ("robot_obs", "rel_action")
        )
        self.tokens = np.repeat([self.get("inst_token", number) for number in range(len(LENGTHS))], LENGTHS, 0)

    def get(self, key: str, number: int) -> np.ndarray:
        with self.database.begin() as reader:
            return pickle.loads(reader.get(f"{key}_{number}".encode())).numpy()

    def __len__(self) -> int:
        return len(ENDS)

    def __getitem__(self, start: int):
        stop, sample = min(start + WINDOW, ENDS[start]), {}
        for camera, size in CAMERAS.items():
            sample[camera] = frames = np.zeros((WINDOW, size, size, 3), np.uint8)
            for step in range(start, stop):
                simplejpeg.decode_jpeg(self.get(camera, step), buffer=frames[step - start])
        chunks = start + np.arange(WINDOW)[:, None] + np.arange(WINDOW)
        mask = (chunks < ENDS[start]).astype(np.float32)
        actions = self.actions.take(chunks, 0, mode="clip") * mask[..., None]
        state = padded(self.states[start:stop], WINDOW)
        return sample | {"actions": actions, "mask": mask, "state": state, "inst_token": self.tokens[start]}


def bare(folder: Path):
    stored = Windows(folder)
    jpegs = [[stored.get(camera, step) for camera in CAMERAS] for step in range(len(ENDS))]
    starts = np.random.default_rng(0).permutation(len(ENDS))[: len(ENDS) // BATCH * BATCH].reshape(-1, BATCH)

    def decode(worker: int) -> None:
        # At odd addresses, where the decoder is fastest.
        count = BATCH * WINDOW
        outs = [np.empty(count * size**2 * 3 + 1, np.uint8)[1:].reshape(count, -1) for size in CAMERAS.values()]
        for batch in starts[worker::2]:
            steps = {step for start in batch for step in range(start, min(start + WINDOW, ENDS[start]))}
            for row, step in enumerate(steps):
                for jpeg, out in zip(jpegs[step], outs, strict=True):
                    simplejpeg.decode_jpeg(jpeg, buffer=out[row])

    return lambda: on_two_processes(decode) or starts.size


def ours(folder: Path, **options):
    return rows(gr1.windows(folder, batch_size=BATCH, **{"workers": 2, "cache_bytes": 0, **options}), "mask")


SIDES = {
    "bare decoding": bare,
    OURS: ours,
    "episodepipes, threads": partial(ours, executor="threads"),
    INLINE: partial(ours, workers=0, end_ratio=0.3),
    "episodepipes, contiguous=True": partial(ours, contiguous=True, end_ratio=0.5),
    "episodepipes, threads, all cached": partial(ours, executor="threads", cache_bytes=2**31),
    "DataLoader, tuned": lambda at: rows(data_loader(Windows(at), BATCH, 40 * BATCH), "mask"),
    "Grain": lambda at: rows(grain_loader(Windows(at), BATCH, 30 * BATCH), "mask"),
}
