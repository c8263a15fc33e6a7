"""Lists whose items may be steps or episodes."""

import json
import pickle
from collections import deque

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import episodepipes as ep
from support import contents

SAVE = {
    "pkl": lambda path, value: path.write_bytes(pickle.dumps(value)),
    "pt": lambda path, value: torch.save(value, path),
    "npz": lambda path, value: np.savez(path, np.array(value, object)),
    "json": lambda path, value: path.write_text(json.dumps(value, default=np.ndarray.tolist)),
    "parquet": lambda path, value: pq.write_table(pa.Table.from_pylist(value), path),
}
NAMES = ["observation", "action", "reward", "next_observation", "done"]
TUPLES = [(np.zeros(3), np.full(7, t / 2), 0.0, np.zeros(3), t in (2, 7)) for t in range(8)]


def saved(folder, value, suffix="pkl"):
    SAVE[suffix](path := folder / f"demos.{suffix}", value)
    return path


def shapes(path, key="action", **options):
    return [episode[key].shape for episode in ep.open_dataset(path, **options)]


@pytest.mark.parametrize("suffix", SAVE)
def test_transitions_are_cut_at_their_flags(tmp_path, suffix):
    names = ["observations", "Actions", "rewards", "next_observations", "dones"]
    steps = [dict(zip(names, step, strict=True)) for step in TUPLES]
    assert shapes(saved(tmp_path, steps, suffix), "Actions") == [(3, 7), (5, 7)]


@pytest.mark.parametrize(
    ("suffix", "argument"), [("pkl", "fields"), ("pt", "fields"), ("npz", "fields"), ("json", "header")]
)
def test_tuples_need_names(tmp_path, suffix, argument):
    path = saved(tmp_path, TUPLES, suffix)
    with pytest.raises(ep.DataError, match=rf'{argument}=\["observation", "action", "reward"'):
        shapes(path)
    assert shapes(path, **{argument: NAMES}) == [(3, 7), (5, 7)]


def test_other_holders_of_steps(tmp_path):
    steps = [dict(zip(NAMES, step, strict=True)) for step in TUPLES]
    assert shapes(saved(tmp_path, deque(steps, 10))) == [(3, 7), (5, 7)]
    assert shapes(saved(tmp_path, {"transitions": steps, "seed": 1}, "pt")) == [(3, 7), (5, 7)]
    assert shapes(saved(tmp_path, [TUPLES[:3], TUPLES[3:]]), fields=NAMES) == [(3, 7), (5, 7)]
    for value in ([steps[:3], steps[3:]], [{"steps": steps[:3]}, {"steps": steps[3:]}]):
        assert shapes(saved(tmp_path, value, "json")) == [(3, 7), (5, 7)]


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"obs": np.zeros(16), "action": np.zeros(7)}, [(3, 7)]),
        ({"obs": np.zeros(7), "action": np.zeros(7), "terminated": False}, [(3, 7)]),
        ({"obs": np.zeros((1, 9)), "action": np.zeros((1, 7)), "reward": np.zeros(1)}, [(3, 1, 7)]),
        ({"obs": np.zeros(9), "action": np.zeros((4, 7)), "rewards": 0.0}, [(3, 4, 7)]),
        ({"image": np.zeros((64, 64, 3), "u1"), "qpos": np.zeros(7), "action": np.zeros(7), "time": 0.1}, [(3, 7)]),
        ({"image": np.zeros((3, 64, 64)), "observation": np.zeros(7), "action": np.zeros(7)}, [(3, 7)]),
        ({"obs": np.zeros((7, 2)), "action": np.zeros(7)}, [(7,)] * 3),
        ({"obs": np.zeros((8, 2)), "action": np.zeros(7, int), "terminal": True}, [(7,)] * 3),
        ({"obs": np.zeros(7), "action": np.zeros(7), "rews": np.zeros(7), "done": True}, [(7,)] * 3),
        ({"obs": np.zeros((7, 2)), "action": np.zeros((7, 3)), "reward": 9.0}, [(7, 3)] * 3),
    ],
)
def test_shapes_tell_steps_from_episodes(tmp_path, item, expected):
    assert shapes(saved(tmp_path, [item] * 3)) == expected


def test_shapes_that_fit_both_are_asked_about(tmp_path):
    path = saved(tmp_path, [{"obs": np.zeros(7), "action": np.zeros(7)}] * 3)
    with pytest.raises(ep.DataError, match='items="steps"'):
        shapes(path)
    assert (shapes(path, items="steps"), shapes(path, items="episodes")) == ([(3, 7)], [(7,)] * 3)


def test_steps_with_no_usual_name(tmp_path):
    step = {"joint_positions": np.zeros(7), "control": np.zeros(7)}
    assert shapes(saved(tmp_path, [step | {"wrist_rgb": np.zeros((48, 64, 3), "u1")}] * 5), "control") == [(5, 7)]
    with pytest.raises(ep.DataError, match='items="steps"'):
        shapes(path := saved(tmp_path, [step | {"force": np.zeros(3)}] * 5))
    assert shapes(path, "control", length_from="control") == [(7,)] * 5


@pytest.mark.parametrize("suffix", ["pkl", "pt", "npz", "h5"])
@pytest.mark.parametrize(("name", "lengths"), [("demo_", [4] * 11), ("Trajectory", [3, 5]), ("ep-", [3, 5])])
def test_an_entry_for_each_episode(tmp_path, suffix, name, lengths):
    array = torch.zeros if suffix == "pt" else np.zeros
    groups = {f"{name}{k}": {"obs": array((n + 1, 3)), "action": array((n, 2)) + k} for k, n in enumerate(lengths)}
    paths = {f"{group}/{key}": value for group, arrays in groups.items() for key, value in arrays.items()}
    if suffix == "npz":
        np.savez(tmp_path / "a.npz", **paths)
    elif suffix == "h5":
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.update(paths)
    else:
        saved(tmp_path, groups, suffix)
    assert [(len(e), e["action"][0][0]) for e in ep.open_dataset(tmp_path)] == [(n, k) for k, n in enumerate(lengths)]


@pytest.mark.parametrize(("suffix", "array"), [("pkl", np.array), ("pt", torch.tensor)])
def test_the_steps_of_a_vector_environment(tmp_path, suffix, array):
    steps = [{"action": array([t, 10 + t]), "done": array([t in (0, 2), t == 2])} for t in range(3)]
    with pytest.raises(ep.DataError, match="a step of 2 environments"):
        shapes(path := saved(tmp_path, steps, suffix))
    assert [episode["action"][:].tolist() for episode in ep.open_dataset(path, items="steps")] == [
        [0],
        [1, 2],
        [10, 11, 12],
    ]


def test_keys_that_only_some_steps_have(tmp_path):
    steps = [{"action": 0, "infos": {}}, {"action": 1, "infos": {"won": True}}]
    assert contents(ep.open_dataset(saved(tmp_path, steps)).peek()) == {"action": [0, 1], "infos/won": [None, True]}
    steps[0]["note"] = "first"
    with pytest.raises(ep.DataError, match=r'"note".*keys='):
        shapes(saved(tmp_path, steps))
    assert shapes(saved(tmp_path, steps), keys=["action"]) == [(2,)]


@pytest.mark.parametrize("suffix", ["json", "parquet", "pkl", "pt"])
def test_rows_that_are_episodes(tmp_path, suffix, workers):
    rows = [{"obs": list(range(n + 1)), "action": [[n, t] for t in range(n)], "seed": n} for n in (2, 3)]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    episodes = ep.open_dataset(saved(tmp_path, rows if suffix in ("json", "parquet") else columns, suffix))
    assert [contents(episode) | dict(episode.meta) for episode in episodes] == rows
    batch = (episodes | ep.segment(None) | ep.batch(5) | ep.collate(["obs"], **workers)).peek()
    assert batch["obs"].tolist() == [0, 1, 0, 1, 2]
