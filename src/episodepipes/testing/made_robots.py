"""Small made-up datasets in the layouts of robot learning."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.libraries import h5py, pa, pq
from episodepipes.testing.made_research import frames_along, wander, write_mp4


def made_up(rng: np.random.Generator, length: int, size: int) -> tuple[Array, Array, Array]:
    """Make up frames, states, and the actions that lead on from them."""
    path = wander(rng, length + 1).astype(np.float32)
    return frames_along(rng, path[:-1], size), path[:-1], np.diff(path, axis=0)


def write_lerobot(folder: Path, lengths: Sequence[int], seed: int = 0, size: int = 64) -> None:
    """Write a made-up LeRobot v3.0 dataset, with all episodes in one Parquet file and one video."""
    rng, camera, count = np.random.default_rng(seed), "observation.images.top", len(lengths)
    frames, states, actions = map(np.concatenate, zip(*(made_up(rng, n, size) for n in lengths), strict=True))
    owners, firsts = np.repeat(np.arange(count), lengths), np.cumsum([0, *lengths])[:-1]
    texts = [f"follow ball {number}" for number in range(count)]
    episodes: dict[str, Any] = {"episode_index": range(count), "length": lengths, "tasks": [[text] for text in texts]}
    episodes |= {
        f"{group}/{part}_index": [0] * count for group in ("data", f"videos/{camera}") for part in ("chunk", "file")
    }
    rows: dict[str, Any] = {"observation.state": list(states), "action": list(actions)}
    rows |= {"episode_index": owners, "task_index": owners}
    rows |= {"index": np.arange(len(owners)), "frame_index": (steps := np.arange(len(owners)) - firsts[owners])}
    rows |= {"timestamp": (steps / 20).astype(np.float32)}
    episodes |= {"dataset_from_index": firsts, "dataset_to_index": firsts + lengths}
    tables = {
        "data/chunk-000/file-000.parquet": rows,
        "meta/episodes/chunk-000/file-000.parquet": {**episodes, f"videos/{camera}/from_timestamp": firsts / 20},
        "meta/tasks.parquet": {"task_index": range(count), "task": texts},
    }
    for name, columns in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / name)
    (video := folder / f"videos/{camera}/chunk-000/file-000.mp4").parent.mkdir(parents=True, exist_ok=True)
    write_mp4(video, frames, {"g": "2"})  # as LeRobot has it
    features = {key: {"dtype": str(steps[0].dtype), "shape": [np.size(steps[0])]} for key, steps in rows.items()}
    info = {
        "codebase_version": "v3.0",
        "fps": 20,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": {camera: {"dtype": "video", "shape": [size, size, 3]}, **features},
        "total_episodes": count,
        "total_frames": len(owners),
        "total_tasks": count,
    }
    (folder / "meta/info.json").write_text(json.dumps(info))


def write_robomimic(path: Path, lengths: Sequence[int], seed: int = 0) -> None:
    """Write a made-up robomimic file, whose first episode is the subset "valid" and whose others are "train"."""
    rng, names = np.random.default_rng(seed), [f"demo_{number}" for number in range(len(lengths))]
    with h5py.File(path, "w") as file:
        for name, length in zip(names, lengths, strict=True):
            group = file.create_group(f"data/{name}")
            group["obs/image"], group["obs/position"], group["actions"] = made_up(rng, length, 48)
            group.attrs["num_samples"] = length
        file["data"].attrs.update(total=sum(lengths), env_args='{"env_name": "Ball"}')
        file["mask/valid"], file["mask/train"] = np.array(names[:1], "S"), np.array(names[1:], "S")


def write_calvin(folder: Path, lengths: Sequence[int], seed: int = 0) -> None:
    """Write a made-up split of CALVIN: a file a step, with a step that has no annotation before each episode."""
    rng, ranges, step = np.random.default_rng(seed), [], 358_000
    (folder / "lang_annotations").mkdir(parents=True, exist_ok=True)
    for length in lengths:
        ranges.append((np.int64(step + 1), np.int64(step + length)))
        for frame in made_up(rng, length + 1, 200)[0]:
            widths = {"actions": 7, "rel_actions": 7, "robot_obs": 15, "scene_obs": 24}
            arrays = {name: np.append(rng.uniform(-1, 1, n - 1), rng.choice([-1, 1])) for name, n in widths.items()}
            arrays |= {"rgb_static": frame, "rgb_gripper": frame[58:142, 58:142]}
            np.savez_compressed(folder / f"episode_{step:07d}.npz", allow_pickle=False, **arrays)
            step += 1
    texts = [f"follow ball {number}" for number in range(len(lengths))]
    language = {"ann": texts, "task": ["follow"] * len(texts), "emb": rng.random((len(texts), 1, 8), np.float32)}
    annotations = np.array({"language": language, "info": {"episodes": [], "indx": ranges}})
    np.save(folder / "lang_annotations/auto_lang_ann.npy", annotations)
