"""Shuffled samples of 2 frames and 16 actions from a LeRobot v3.0 dataset, cache off, beside bare PyAV."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from measure import rates, report

import episodepipes as ep
from episodepipes.cli.demo_robots import write_lerobot

SAMPLES, BATCH = 1280, 32


def dataset(folder: Path) -> tuple[Path, str, Path]:
    """The one that $LEROBOT names, or a made-up one; its first camera, and that camera's first video."""
    if "LEROBOT" not in os.environ:
        write_lerobot(folder, [400] * 5, size=256)
    root = Path(os.environ.get("LEROBOT", folder))
    video = min(root.glob("videos/*/*/*.mp4"))
    return root, video.parents[1].name, video


def ours(root: Path, camera: str, executor: str) -> int:
    fields = {"frames": ep.Field(camera, [-1, 0], pad="edge"), "actions": ep.Field("action", range(16), pad="edge")}
    steps = ep.source([root]) | ep.read_lerobot() | ep.segment(None) | ep.shuffle() | ep.take(SAMPLES)
    batches = steps | ep.batch(BATCH) | ep.collate(fields, workers=2, executor=executor, cache_bytes=0)
    return sum(len(batch["frames"]) for batch in batches)


def bare(video: Path) -> int:
    """Seek, decode and convert two frames, on two threads that each keep the file open."""
    with av.open(str(video)) as container:
        times = sorted(packet.pts for packet in container.demux(video=0) if packet.size)
    own = threading.local()

    def sample(step: int) -> None:
        if not hasattr(own, "container"):
            own.container, own.reformatter = av.open(str(video)), VideoReformatter()
            own.container.streams.video[0].codec_context.thread_count = 1
        own.container.seek(times[step - 1], stream=own.container.streams.video[0])
        for frame in own.container.decode(video=0):
            if frame.pts >= times[step - 1]:
                own.reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            if frame.pts >= times[step]:
                return

    with ThreadPoolExecutor(2) as threads:
        return len(list(threads.map(sample, np.random.default_rng(0).integers(1, len(times), SAMPLES).tolist())))


def run(folder: Path) -> None:
    root, camera, video = dataset(folder)
    sides = {executor: partial(ours, root, camera, executor) for executor in ("threads", "processes")}
    report(rates({"bare PyAV": partial(bare, video), **sides}, rounds=7), "bare PyAV")
