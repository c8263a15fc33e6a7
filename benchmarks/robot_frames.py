"""Shuffled steps of a LeRobot v3.0 dataset, with every camera at 224x224. Three contests share this."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from contest import INLINE, OURS
from loaders import data_loader
from measure import rows
from PIL import Image
from torchvision.transforms import v2

import episodepipes as ep

FPS, LENGTH, EPISODES, BATCH = 30, 150, 4, 16  # episodes in each file
STEPS = LENGTH * EPISODES
RESIZE = v2.Resize((224, 224))
SMALL = [ep.transforms.channels_first, ep.transforms.resize(224, 224)]


def frames(height: int, width: int):
    """A camera that pans over a textured scene."""
    rng, size = np.random.default_rng(0), (width + STEPS, height)
    layers = (Image.fromarray(rng.integers(0, 256, (n, 2 * n, 3), np.uint8)).resize(size) for n in (6, 40, 200))
    scene = sum(weight * np.asarray(layer) for weight, layer in zip((0.7, 0.2, 0.1), layers, strict=True))
    return (scene[:, step : step + width].astype(np.uint8) for step in range(STEPS))


def write_table(path: Path, columns: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def write_dataset(root: Path, files: int, cameras: dict[str, dict], pictures: dict[str, pa.Array]) -> None:
    """All but the videos. `cameras` has their features, and `pictures` one file's cells, for those in Parquet."""
    numbers, steps = np.arange(files * EPISODES), np.arange(STEPS)
    for file in range(files):
        columns = {"index": file * STEPS + steps, "episode_index": file * EPISODES + steps // LENGTH}
        columns |= {
            "frame_index": steps % LENGTH,
            "timestamp": np.float32(steps % LENGTH / FPS),
            "task_index": 0 * steps,
        }
        write_table(root / f"data/chunk-000/file-{file:03d}.parquet", columns | pictures)
    episodes = {"episode_index": numbers, "length": 0 * numbers + LENGTH, "tasks": [["look"]] * len(numbers)}
    episodes |= {"dataset_from_index": numbers * LENGTH, "dataset_to_index": (numbers + 1) * LENGTH}
    for group in ["data", *(f"videos/{key}" for key in cameras if key not in pictures)]:
        episodes |= {f"{group}/chunk_index": 0 * numbers, f"{group}/file_index": numbers // EPISODES}
        if group != "data":
            begins = numbers % EPISODES * LENGTH / FPS
            episodes |= {f"{group}/from_timestamp": begins, f"{group}/to_timestamp": begins + LENGTH / FPS}
    write_table(root / "meta/episodes/chunk-000/file-000.parquet", episodes)
    write_table(root / "meta/tasks.parquet", {"task_index": [0], "task": ["look"]})
    features = {key: {"dtype": str(column.dtype), "shape": [1]} for key, column in columns.items()} | cameras
    info = {"codebase_version": "v3.0", "fps": FPS, "features": features, "total_tasks": 1}
    info |= {"total_episodes": len(numbers), "total_frames": files * STEPS}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (root / "meta/info.json").write_text(json.dumps(info))


def feature(dtype: str, height: int, width: int) -> dict:
    return {"dtype": dtype, "shape": [height, width, 3], "names": ["height", "width", "channels"]}


def write_videos(root: Path, files: int, keys: list[str], codec: str, options: dict[str, str]) -> None:
    """One video of 480x640 is encoded, and copied to every place."""
    os.environ["SVT_LOG"] = "1"
    write_dataset(root, files, dict.fromkeys(keys, feature("video", 480, 640)), {})
    with av.open(first := root.parent / "first.mp4", "w") as container:
        stream = container.add_stream(codec, FPS, options, width=640, height=480, pix_fmt="yuv420p")
        for frame in frames(480, 640):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    for key in keys:
        (folder := root / f"videos/{key}/chunk-000").mkdir(parents=True)
        for file in range(files):
            (folder / f"file-{file:03d}.mp4").write_bytes(first.read_bytes())


class PlainVideos:
    """What one would write with PyAV: keep each file open, seek, decode and resize."""

    def __init__(self, root: Path) -> None:
        self.cameras = {key.name: sorted(key.glob("*/*.mp4")) for key in root.glob("videos/*")}
        self.opened = {}

    def __len__(self) -> int:
        return len(next(iter(self.cameras.values()))) * STEPS

    def frame(self, path: Path, step: int) -> torch.Tensor:
        if path not in self.opened:
            self.opened[path] = av.open(path)
            self.opened[path].streams.video[0].codec_context.thread_count = 1
        container = self.opened[path]
        time = round(step / FPS / (stream := container.streams.video[0]).time_base)
        container.seek(time, stream=stream)
        frame = next(frame for frame in container.decode(stream) if frame.pts >= time)
        return RESIZE(torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1))

    def __getitem__(self, step: int) -> dict[str, torch.Tensor]:
        return {key: self.frame(paths[step // STEPS], step % STEPS) for key, paths in self.cameras.items()}


def shuffled(episodes: ep.Pipe, fields: list, samples: int, **options) -> ep.Pipe:
    return (
        episodes | ep.segment(None) | ep.shuffle() | ep.take(samples) | ep.batch(BATCH) | ep.collate(fields, **options)
    )


def sides(keys: list[str], samples: int, plain: Callable[[Path], object], back_ends: list[str | None]) -> dict:
    def ours(folder: Path, **options):
        fields = [ep.Field(key, transform=SMALL) for key in keys]
        return rows(shuffled(ep.open_dataset(folder / "robot"), fields, samples, **options), keys[0])

    def lerobot_side(folder: Path, back_end: str | None):
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        dataset = LeRobotDataset("local/robot", folder / "robot", image_transforms=RESIZE, video_backend=back_end)
        return rows(data_loader(dataset, BATCH, samples), keys[0])

    return {
        "the plain loop, in a DataLoader": lambda at: rows(data_loader(plain(at / "robot"), BATCH, samples), keys[0]),
        OURS: ours,
        INLINE: partial(ours, workers=0),
        **{f"LeRobot, {each}" if each else "LeRobot": partial(lerobot_side, back_end=each) for each in back_ends},
    }
