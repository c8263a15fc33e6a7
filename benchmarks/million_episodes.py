"""CPU seconds and memory to the first batch of a first and a second run. EPISODES sets the size, and KINDS the formats.

Each run is a new process that has imported its libraries. Its CPU time includes that of its helpers, and its memory is
what its peak lies above that start, with a cache of 64 MiB. The listing is `os.walk` and an `os.stat` of each file.
"""

import json
import multiprocessing
import os
import re
import resource
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import episodepipes as ep
from episodepipes.testing.made_formats import describe_rlds, record, tensor
from episodepipes.testing.made_research import write_mp4

STEPS, PER_FILE = 8, 1000
MARK = int.from_bytes(b"\0\0\0\0MARK", "little")
KEYS = ["action", *(f"state{k}" for k in range(7))]
STEP_VALUES = {key: np.ones((STEPS, 4), np.float32) for key in KEYS}


def write_npz(folder: Path, count: int) -> None:
    """Hard links to a few files, so that the disk need not hold them all."""
    for number in range(count):
        if number % 10_000:
            os.link(f"{folder}/{number - 1}.npz", f"{folder}/{number}.npz")
        else:
            np.savez(folder / f"{number}.npz", action=STEP_VALUES["action"], is_first=np.arange(STEPS) == 0)


def write_rlds(folder: Path, count: int) -> None:
    shards = count // PER_FILE
    names = [folder / f"ball-train.tfrecord-{number:05d}-of-{shards:05d}" for number in range(shards)]
    names[0].write_bytes(record({f"steps/{key}": values for key, values in STEP_VALUES.items()}) * PER_FILE)
    for name in names[1:]:
        name.hardlink_to(names[0])
    describe_rlds(folder, dict.fromkeys(KEYS, tensor("float32", 4)), {}, {"train": [PER_FILE] * shards})


def write_lerobot(folder: Path, count: int) -> None:
    """Version 3, with a row group for each episode as LeRobot writes it, and one camera.

    The data files are copies of one, in which the marked numbers of the episodes are overwritten.
    """
    for name in ("meta/episodes/chunk-000", "data", "videos"):
        (folder / name).mkdir(parents=True)
    write_mp4(folder / "videos/0.mp4", np.zeros((PER_FILE * STEPS, 16, 16, 3), np.uint8), {"g": "2"})
    numbers = np.arange(count)
    values = pa.FixedSizeListArray.from_arrays(np.ones(PER_FILE * STEPS * 4, np.float32), 4)
    marked = (numbers[:PER_FILE] + MARK).repeat(STEPS)
    rows = pa.table({"episode_index": marked, "task_index": marked * 0, **dict.fromkeys(KEYS, values)})
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(rows, folder / "data/0.parquet", row_group_size=STEPS, **plain)
    data = np.fromfile(folder / "data/0.parquet", np.uint8)
    places = np.add.outer([found.start() - 4 for found in re.finditer(b"MARK", data.tobytes())], np.arange(8))
    for file, own in enumerate(numbers.reshape(-1, PER_FILE)):
        data[places] = own.repeat(STEPS).view(np.uint8).reshape(-1, 8)
        data.tofile(folder / f"data/{file}.parquet")
        if file:
            (folder / f"videos/{file}.mp4").hardlink_to(folder / "videos/0.mp4")
    listed = {"episode_index": numbers, "length": np.full(count, STEPS), "tasks": [["pick"]] * count}
    for group in ("data", "videos/image"):
        listed |= {f"{group}/chunk_index": numbers * 0, f"{group}/file_index": numbers // PER_FILE}
    listed["videos/image/from_timestamp"] = numbers % PER_FILE * STEPS / 20
    pq.write_table(pa.table(listed), folder / "meta/episodes/chunk-000/file-000.parquet")
    pq.write_table(pa.table({"task_index": [0], "task": ["pick"]}), folder / "meta/tasks.parquet")
    features = {key: {"dtype": "float32", "shape": [4]} for key in KEYS}
    features["image"] = {"dtype": "video", "shape": [16, 16, 3]}
    paths = {"data_path": "data/{file_index}.parquet", "video_path": "videos/{file_index}.mp4"}
    info = {"codebase_version": "v3.0", "fps": 20, "features": features, **paths}
    (folder / "meta/info.json").write_text(json.dumps(info))


def write_hdf5(folder: Path, count: int) -> None:
    """As robomimic has it, with a tenth of the episodes, since one file has them all."""
    with h5py.File(folder / "all.hdf5", "w") as file:
        first = file.create_group("data/demo_0")
        first.attrs["num_samples"] = STEPS
        for key, values in STEP_VALUES.items():
            first[key if key == "action" else f"obs/{key}"] = values
        for number in range(1, count // 10):
            file.copy(first, f"data/demo_{number}")


def walk_hdf5(folder: Path) -> None:
    """Ask for each dataset's shape and dtype, and each group's attributes."""

    def walk(group: h5py.Group) -> list[object]:
        members = [walk(one) if isinstance(one, h5py.Group) else (one.shape, one.dtype) for one in group.values()]
        return [dict(group.attrs), members]

    with h5py.File(folder / "all.hdf5") as file:
        walk(file)


def list_folder(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            os.stat(f"{parent}/{name}")


def first_batch(folder: Path) -> None:
    windows = ep.open_dataset(folder) | ep.segment(4) | ep.shuffle()
    batches = windows | ep.batch(32) | ep.collate(workers=0, cache_bytes=64 * 2**20)
    assert next(iter(batches))["action"].sum() == 32 * 4 * 4


def costs(work: Callable[[Path], None], folder: Path) -> tuple[float, float, float]:
    """Seconds of CPU and of the clock, and megabytes."""
    memory, cpu, began = psutil.Process().memory_info().rss, sum(os.times()[:4]), time.perf_counter()
    work(folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return sum(os.times()[:4]) - cpu, time.perf_counter() - began, (peak - memory) / 1e6


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def run(folder: Path) -> None:
    count = int(float(os.environ.get("EPISODES", "1e6")))
    writers = {"npz": write_npz, "rlds": write_rlds, "lerobot": write_lerobot, "hdf5": write_hdf5}
    (ep.source([ep.Episode.from_arrays({"x": [0]})]) | ep.batch(1) | ep.collate()).peek()  # which imports torch
    for kind in os.environ.get("KINDS", " ".join(writers)).split():
        (own := folder / kind).mkdir()
        apart(writers[kind], own, count)
        bare = {"bare walk": walk_hdf5} if kind == "hdf5" else {"listing": list_folder}
        for name, work in (bare | {"first run": first_batch, "second run": first_batch}).items():
            cpu, clock, megabytes = apart(costs, work, own)
            print(f"  {kind:<9}{name:<12}{cpu:8.2f} CPU s{clock:8.2f} s{megabytes:7.0f} MB", flush=True)
        shutil.rmtree(own)
