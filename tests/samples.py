"""Small datasets in the layouts that `episodepipes.testing` has no writer for."""

import json

import gymnasium
import h5py
import minari
import numpy as np
import pyarrow.parquet as pq
import pytest
from minari.data_collector import EpisodeBuffer
from PIL import Image

from episodepipes.testing.made_research import write_mp4
from robots import write_lerobot


def write_minari(folder, kind="arrow"):
    rng, spaces = np.random.default_rng(0), gymnasium.spaces
    pair = spaces.Tuple([spaces.Box(0, 1, (2, 3)), spaces.Discrete(3)])
    space = spaces.Dict(pair=pair, image=spaces.Box(0, 255, (32, 32, 3), np.uint8))
    buffers = [
        EpisodeBuffer(
            observations={
                "pair": (rng.random((n + 1, 2, 3), np.float32), rng.integers(0, 3, n + 1)),
                "image": rng.integers(0, 255, (n + 1, 32, 32, 3), np.uint8),
            },
            actions=rng.random((n, 1), np.float32),
            rewards=rng.random(n),
            terminations=np.arange(n) == n - 1,
            truncations=np.zeros(n, bool),
            infos={"depth": rng.random((n + 1, 2, 2))},
        )
        for n in (3, 5)
    ]
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning):  # of the authors that it is not given
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        spaces = {"observation_space": space, "action_space": spaces.Box(0, 1, (1,))}
        return minari.create_dataset_from_buffers("ball-v0", buffers, data_format=kind, **spaces)


def write_pictures(folder, count):
    folder.mkdir()
    for number in range(count):
        Image.new("RGB", (4, 2), (40 * number,) * 3).save(folder / f"{number}.jpg")


def write_tub(folder):
    write_pictures(folder / "images", 6)
    catalogues = {"paths": ["catalog_0.catalog", "catalog_1.catalog"], "deleted_indexes": [1]}
    (folder / "manifest.json").write_text("\n".join(map(json.dumps, [["cam"], ["image_array"], {}, {}, catalogues])))
    rows = [json.dumps({"_index": n, "_session_id": f"s{n // 5}", "cam": f"{n}.jpg"}) for n in range(6)]
    for number, name in enumerate(catalogues["paths"]):
        (folder / name).write_text("\n".join(rows[3 * number : 3 * number + 3]))


def write_udacity(folder):
    write_pictures(folder / "IMG", 3)
    rows = [", ".join([rf"C:\Users\me\run\IMG\{n}.jpg"] * 3) + f",0.{n},1,0,30.1\n" for n in range(3)]
    (folder / "driving_log.csv").write_text("".join(rows))


def write_maniskill(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        for number, length in enumerate([3, 3]):
            file[f"traj_{number}/actions"], file[f"traj_{number}/obs"] = np.arange(length), np.arange(length + 1)


def write_videos_with_npz(folder):
    for number in range(2):
        write_mp4(folder / f"{number}.mp4", np.zeros((3, 16, 16, 3), np.uint8))
        np.savez(folder / f"{number}.npz", action=np.arange(3))


def write_stale_lerobot(folder):
    """The table of episodes says that all are in the first file."""
    write_lerobot(folder, [3, 4, 2])
    table = pq.read_table(path := next(folder.glob("meta/episodes/*/*.parquet")))
    place = table.schema.get_field_index("data/file_index")
    assert max(table[place].to_pylist()) > 0
    pq.write_table(table.set_column(place, "data/file_index", [[0] * len(table)]), path)


def write_d4rl(path, with_next=True):
    """Three episodes of Pendulum's shapes, of which the second terminates. An observation is 100 * episode + step."""
    x = np.float32([100 * number + t for number, length in enumerate([5, 3, 4]) for t in range(length)])[:, None]
    with h5py.File(path, "w") as file:
        file.update({"observations": x.repeat(3, 1), "actions": x, "rewards": x[:, 0], "infos/qpos": x})
        file.update({"terminals": x[:, 0] == 102, "timeouts": np.isin(x[:, 0], [4, 203])})
        if with_next:
            file["next_observations"] = x.repeat(3, 1) + 1
    return path
