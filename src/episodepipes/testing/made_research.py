"""Small made-up datasets, laid out as the original projects lay out theirs."""

import json
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from episodepipes.core.arrays import Array
from episodepipes.formats.common.jpeg import encode_jpeg
from episodepipes.libraries import av, h5py, lmdb


def wander(rng: np.random.Generator, steps: int) -> Array:
    """[steps, 2]: a smooth wander within the unit square."""
    angles = rng.uniform(0, 2 * np.pi, 2) + np.arange(steps)[:, None] * rng.uniform(0.1, 0.25, 2)
    return np.asarray(0.5 + 0.35 * np.sin(angles))


def frames_along(rng: np.random.Generator, path: Array, size: int) -> Array:
    """[steps, size, size, 3]: a ball that follows the path over a tiled floor."""
    tiles = rng.integers(30, 110, 3) + rng.integers(0, 70, (13, 13, 1))
    cell = np.arange(size) * 13 // size
    frames = np.repeat(tiles[cell[:, None], cell].astype(np.uint8)[None], len(path), axis=0)
    y, x = np.mgrid[:size, :size] / size
    colour = rng.permutation([255, 200, 60])
    for frame, (centre_y, centre_x) in zip(frames, path, strict=True):
        frame[np.hypot(y - centre_y, x - centre_x) < 0.12] = colour
    return frames


def write_genrl(folder: Path, lengths: Sequence[int], seed: int = 0) -> None:
    """One compressed npz an episode. A row's action is the one that led to it."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for counter, length in enumerate(lengths, 1):
        path, steps = wander(rng, length), np.arange(length)
        np.savez_compressed(
            folder / f"{counter}-20240101T000000-{rng.bytes(16).hex()}-{length}.npz",
            observation=np.ascontiguousarray(frames_along(rng, path, 64).transpose(0, 3, 1, 2)),
            action=np.diff(path, axis=0, prepend=path[:1]).astype(np.float32),
            reward=(path[:, :1] * (steps[:, None] > 0)).astype(np.float32),
            discount=np.ones((length, 1), np.float32),
            is_first=steps == 0,
            is_last=steps == length - 1,
            is_terminal=np.zeros(length, bool),
        )


def write_gr1(folder: Path, lengths: Sequence[int], seed: int = 0) -> None:
    """One LMDB of pickles, with each JPEG inside a pickled tensor."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    values: dict[str, Any] = {"cur_step": sum(lengths) - 1}
    step = 0
    for episode, length in enumerate(lengths):
        path = wander(rng, length)
        cameras = {"rgb_static": frames_along(rng, path, 200), "rgb_gripper": frames_along(rng, path, 84)}
        values[f"inst_{episode}"] = f"follow ball {episode}"
        values[f"inst_token_{episode}"] = torch.from_numpy(rng.integers(0, 49408, 77, np.int32))
        values[f"inst_emb_{episode}"] = torch.from_numpy(rng.random(512).astype(np.float16))
        for t in range(length):
            values |= {f"cur_episode_{step}": episode, f"done_{step}": t == length - 1}
            for name, frames in cameras.items():
                jpeg = encode_jpeg(frames[t])
                values[f"{name}_{step}"] = torch.frombuffer(bytearray(jpeg), dtype=torch.uint8)
            for name, width in {"abs_action": 7, "rel_action": 7, "robot_obs": 15, "scene_obs": 24}.items():
                gripper = rng.choice([-1.0, 1.0])
                values[f"{name}_{step}"] = torch.from_numpy(np.append(rng.uniform(-1, 1, width - 1), gripper))
            step += 1
    size = 2**22 + step * 2**16
    with lmdb.open(str(folder), map_size=size, lock=False) as database, database.begin(write=True) as writer:
        for key, value in values.items():
            writer.put(key.encode(), pickle.dumps(value, protocol=4))


def write_diamond(folder: Path, lengths: Sequence[int], seed: int = 0, full_size: int = 128) -> None:
    """The CS:GO layout: small frames in `low_res`, one torch file an episode, and large ones in `full_res`."""
    rng = np.random.default_rng(seed)
    (folder / "full_res/1-200").mkdir(parents=True, exist_ok=True)
    for id, length in enumerate(lengths):
        frames, recording = frames_along(rng, wander(rng, length), full_size), f"1-200/hdf5_dm_{id + 1}.hdf5"
        actions = rng.integers(0, 2, (length, 51)).astype(np.float64)
        with h5py.File(folder / "full_res" / recording, "w") as file:
            for step, frame in enumerate(frames):
                file[f"frame_{step}_x"], file[f"frame_{step}_y"] = frame[..., ::-1], actions[step]
        episode = {
            "obs": torch.from_numpy(frames[:, ::4, ::4].transpose(0, 3, 1, 2).copy()),
            "act": torch.from_numpy(actions),
            "rew": torch.zeros(length),
            "end": torch.zeros(length, dtype=torch.uint8),
            "trunc": torch.zeros(length, dtype=torch.uint8),
            "info": {"original_file_id": recording},
        }
        path = folder / f"low_res/{id % 1000 // 100}00/{id % 100 // 10}0/{id % 10}/{id}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(episode, path)


def write_mp4(path: Path, frames: Array, options: dict[str, str] | None = None) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 20, options, height=frames.shape[1], width=frames.shape[2])
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            container.mux(stream.encode(frame))


def write_minerl(folder: Path, lengths: Sequence[int], seed: int = 0) -> None:
    """One folder a recording, with a video that starts a little before its `univ.json` does."""
    rng = np.random.default_rng(seed)
    for number, length in enumerate(lengths):
        (recording := folder / f"g1_stream_{number}").mkdir(parents=True, exist_ok=True)
        path = wander(rng, length + 3)
        write_mp4(recording / "recording.mp4", frames_along(rng, path, 64))
        ticks = {
            str(tick): {
                "compass": {"angle": y, "distance": x},
                "custom_action": {"actions": {"17": ""} if tick % 3 else {}, "cameraYaw": turn},
            }
            for tick, ((y, x), turn) in enumerate(zip(path[3:].tolist(), np.diff(path[2:, 0]).tolist(), strict=True))
        }
        (recording / "univ.json").write_text(json.dumps(ticks))
