"""Frames a second in writing 12 episodes of 200 steps, with two 256x256 cameras, as AV1 with LeRobot's settings."""

import os
import shutil
from functools import partial
from pathlib import Path

import av
import numpy as np
from contest import INLINE, OURS
from measure import on_two_threads
from robot_frames import frames

import episodepipes as ep

EPISODES, LENGTH, KEYS = 12, 200, ["observation.images.top", "observation.images.wrist"]
FRAMES = EPISODES * LENGTH * len(KEYS)
os.environ["SVT_LOG"] = "1"


def write(folder: Path) -> None:
    np.save(folder / "frames.npy", np.stack(list(frames(256, 256))[:LENGTH]))


def steps(folder: Path) -> dict[str, np.ndarray]:
    return dict.fromkeys(KEYS, np.load(folder / "frames.npy")) | {"action": np.zeros((LENGTH, 7), np.float32)}


def bare(folder: Path):
    pictures = steps(folder)[KEYS[0]]

    def encode(camera: int) -> None:
        with av.open(folder / f"{camera}.mp4", "w") as container:
            stream = container.add_stream(
                "libsvtav1", 30, {"g": "2", "crf": "30", "preset": "12"}, width=256, height=256
            )
            for step in range(EPISODES * LENGTH):
                container.mux(stream.encode(av.VideoFrame.from_numpy_buffer(pictures[step % LENGTH], "rgb24")))
            container.mux(stream.encode())

    return lambda: on_two_threads(encode) or FRAMES


def ours(folder: Path, workers: int | None = None):
    episodes = ep.source([ep.Episode.from_arrays(steps(folder))] * EPISODES)
    writing = episodes | ep.write_lerobot(folder / "ours", fps=30, task="look", overwrite=True, workers=workers)
    return lambda: writing.run() and FRAMES


def lerobot_side(folder: Path, **options):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    arrays = steps(folder)
    features = {
        key: {"dtype": "video", "shape": (256, 256, 3), "names": ["height", "width", "channels"]} for key in KEYS
    }
    features["action"] = {"dtype": "float32", "shape": (7,), "names": None}

    def work() -> int:
        shutil.rmtree(folder / "theirs", ignore_errors=True)
        dataset = LeRobotDataset.create("local/theirs", 30, features, root=folder / "theirs", **options)
        for _ in range(EPISODES):
            for step in range(LENGTH):
                dataset.add_frame({key: array[step] for key, array in arrays.items()} | {"task": "look"})
            dataset.save_episode(parallel_encoding=False)  # its processes can hang when forked beside its threads
        dataset.finalize()
        return FRAMES

    return work


SIDES = {
    "bare encoding": bare,
    OURS: ours,
    INLINE: partial(ours, workers=0),
    "LeRobot": partial(lerobot_side, image_writer_threads=4),
}
