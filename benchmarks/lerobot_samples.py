"""Shuffled samples of 2 frames and 16 actions from a LeRobot v3.0 dataset, in batches of 32, with the cache off."""

import os
import threading
from functools import partial
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
from av.video.reformatter import VideoReformatter
from contest import INLINE, OURS
from loaders import data_loader, grain_loader
from measure import on_two_threads, rows

import episodepipes as ep
from episodepipes.testing.made_robots import write_lerobot

SAMPLES, BATCH = 1280, 32


def write(folder: Path) -> None:
    """$LEROBOT may name a real one, whose first camera has all episodes in one video."""
    if "LEROBOT" in os.environ:
        (folder / "robot").symlink_to(Path(os.environ["LEROBOT"]).absolute())
    else:
        write_lerobot(folder / "robot", [400] * 5, size=256)


def first_video(folder: Path) -> tuple[str, Path]:
    video = min(folder.glob("robot/videos/*/*/*.mp4"))
    return video.parents[1].name, video


class Samples:
    """Tuned by hand: actions are held in memory, and each worker keeps the video open. Episodes' ends are ignored."""

    def __init__(self, folder: Path) -> None:
        self.video, self.own = first_video(folder)[1], threading.local()
        self.actions = np.stack(pq.read_table(min(folder.glob("robot/data/*/*.parquet")))["action"].to_numpy())
        with av.open(str(self.video)) as container:
            self.times = sorted(packet.pts for packet in container.demux(video=0) if packet.size)

    def frames(self, step: int):
        own, times = self.own, self.times
        if not hasattr(own, "container"):
            own.container, own.reformatter = av.open(str(self.video)), VideoReformatter()
            own.container.streams.video[0].codec_context.thread_count = 1
        own.container.seek(times[step], stream=own.container.streams.video[0])
        for frame in own.container.decode(video=0):
            if frame.pts >= times[step]:
                yield own.reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            if frame.pts >= times[step + 1]:
                return

    def __len__(self) -> int:
        return len(self.times) - 1

    def __getitem__(self, step: int):
        actions = self.actions.take(step + np.arange(1, 17), 0, mode="clip")
        return {"frames": np.stack(list(self.frames(step))), "action": actions}


def bare(folder: Path):
    samples = Samples(folder)
    steps = np.random.default_rng(0).integers(0, len(samples), (2, SAMPLES // 2)).tolist()
    outs = np.ones((2, BATCH, 2, *next(samples.frames(0)).shape), np.uint8)

    def decode(thread: int) -> None:
        for row, step in enumerate(steps[thread]):
            for place, frame in enumerate(samples.frames(step)):
                outs[thread, row % BATCH, place] = frame

    return lambda: on_two_threads(decode) or SAMPLES


def ours(folder: Path, workers: int = 2, **options):
    frames = ep.Field(first_video(folder)[0], [-1, 0], pad="edge")
    fields = {"frames": frames, "action": ep.Field("action", range(16), pad="edge")}
    steps = ep.open_dataset(folder / "robot") | ep.segment(None) | ep.shuffle() | ep.take(SAMPLES)
    return rows(steps | ep.batch(BATCH) | ep.collate(fields, workers=workers, cache_bytes=0, **options), "action")


def lerobot_side(folder: Path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata

    fps = LeRobotDatasetMetadata("local/robot", folder / "robot").fps
    offsets = {first_video(folder)[0]: [-1 / fps, 0], "action": [step / fps for step in range(16)]}
    samples = LeRobotDataset("local/robot", folder / "robot", delta_timestamps=offsets, video_backend="torchcodec")
    return rows(data_loader(samples, BATCH, SAMPLES // 2), "action")


SIDES = {
    "bare decoding": bare,
    OURS: ours,
    "episodepipes, processes": partial(ours, executor="processes"),
    INLINE: partial(ours, workers=0),
    "DataLoader, tuned": lambda at: rows(data_loader(Samples(at), BATCH, SAMPLES), "action"),
    "Grain": lambda at: rows(grain_loader(Samples(at), BATCH, SAMPLES), "action"),
    "LeRobot": lerobot_side,
}
