"""LeRobot v2.1, as `write_lerobot` writes it. `environments/test lerobot-v2` runs this file beside that LeRobot."""

import json
from importlib import metadata

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.formats.lerobot.writing import files
from episodepipes.recipes import lerobot as recipe
from episodepipes.recipes import openpi
from episodepipes.testing import made_robots, write_rlds

CAMERA, SMALL, DEPTH = (f"observation.images.{name}" for name in ("top", "small", "depth"))


def made(*lengths, final=0, depth=False):
    rng, episodes = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        frames, states, actions = made_robots.made_up(rng, length + final, 64)
        arrays = {CAMERA: frames, SMALL: frames[:, :7, :9], "observation.state": states, "action": actions[:length]}
        arrays |= {"observation.grip": states[:length, 0], "note": np.array([f"é{t}" for t in range(length)])}
        arrays |= {"observation.image_ok": np.ones(length, bool), "grid": np.ones((length, 2, 3), np.float32)}
        arrays |= {DEPTH: np.full((length, 6, 8), 900, np.uint16)} if depth else {}
        meta = {"fps": 20, "task": f"task {number % 2}", "raw": b"\xff", "score": [0.5, np.nan][number % 2]}
        episodes.append(ep.Episode.from_arrays(arrays, id=str(number), meta=meta, length_from="action"))
    return ep.source(episodes)


def written(episodes, folder, version="2.1", **options):
    (episodes | ep.write_lerobot(folder, version=version, workers=0, **options)).run()
    return ep.open_dataset(folder)


def lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def described(folder, name):
    return json.loads((folder / f"meta/{name}.json").read_text())


def test_each_episode_has_its_own_files_and_all_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "IN_CHUNK", 2)
    monkeypatch.setattr("episodepipes.formats.lerobot.writing.description.IN_CHUNK", 2)
    source = made(5, 1, 4, final=1, depth=True)
    for ours, theirs in zip(source, written(source, tmp_path), strict=True):
        assert np.abs(theirs[CAMERA][:].astype(int) - ours[CAMERA][:]).mean() < 6
        for key in ours.keys() - {CAMERA}:
            assert theirs[key][:].ravel().tolist() == ours[key][:].ravel().tolist()
        assert theirs["task"][0] == ours.meta["task"] and theirs.meta["raw"] == b"\xff"
        np.testing.assert_equal(theirs.meta["score"], ours.meta["score"])
    info = described(tmp_path, "info")
    assert [info[name] for name in ("codebase_version", "total_videos", "total_chunks")] == ["v2.1", 3, 2]
    assert pq.read_table(tmp_path / "data/chunk-001/episode_000002.parquet")["index"].to_pylist() == [6, 7, 8, 9]
    assert (tmp_path / f"videos/chunk-001/{CAMERA}/episode_000002.mp4").exists()
    assert [(row["length"], row["tasks"]) for row in lines(tmp_path / "meta/episodes.jsonl")][1] == (1, ["task 1"])
    assert lines(tmp_path / "meta/tasks.jsonl")[1] == {"task_index": 1, "task": "task 1"}
    stats = lines(tmp_path / "meta/episodes_stats.jsonl")[2]["stats"]
    assert {name for name in stats if "image" in name} == {CAMERA, SMALL} and stats["action"]["count"] == [4]
    assert np.allclose(stats["action"]["mean"], source[2]["action"][:].mean(0))
    actions = np.concatenate([episode["action"][:] for episode in source])
    assert np.allclose(described(tmp_path, "stats")["action"]["q99"], np.quantile(actions, 0.99, axis=0))


def test_a_modality_is_made_and_follows_the_keys(tmp_path):
    once = written(made(3), tmp_path / "a")
    modality = {
        "state": {
            "state": {"start": 0, "end": 2, "original_key": "observation.state"},
            "grip": {"start": 0, "end": 1, "original_key": "observation.grip"},
        },
        "action": {"action": {"start": 0, "end": 2, "original_key": "action"}},
        "video": {"top": {"original_key": CAMERA}},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }
    written(once, tmp_path / "b", "3.0")
    assert described(tmp_path / "a", "modality") == described(tmp_path / "b", "modality") == modality
    for width in (1, 4):
        changed = once | ep.derive("action", lambda action, n=width: np.tile(action, 2)[:, :n], "action")
        written(changed, tmp_path / "c", overwrite=True)
        assert described(tmp_path / "c", "modality")["action"]["action"]["end"] == width
    written(once, tmp_path / "d", modality={})
    assert not (tmp_path / "d/meta/modality.json").exists()


def test_only_a_video_of_one_episode_is_copied(tmp_path):
    shared = written(made(4, 3), tmp_path / "a", "3.0")
    written(written(shared, tmp_path / "b"), tmp_path / "c")
    videos = {name: [path.read_bytes() for path in sorted(tmp_path.glob(f"{name}/videos/*/*/*"))] for name in "abc"}
    assert len(videos["a"]) == 1 and len(videos["b"]) == 2 and videos["b"] == videos["c"]


def test_one_version_replaces_the_other_whole(tmp_path):
    def listing(name):
        return sorted(path.relative_to(tmp_path / name) for path in (tmp_path / name).rglob("*.*") if path.is_file())

    for version in ("3.0", "2.1"):
        written(made(3, 2), tmp_path / version, version, modality={})
    for version in ("3.0", "2.1", "2.1", "3.0"):
        written(made(3, 2), tmp_path / "both", version, modality={}, overwrite=True)
        assert listing("both") == listing(version)


def test_what_lerobot_would_refuse_is_refused_first(tmp_path):
    long = ep.source([ep.Episode.from_arrays({"action": np.zeros(70_000)}, meta={"fps": 30, "task": "wait"})])
    with pytest.raises(ep.DataError, match=r"70,000 steps.*cut\(\)"):
        written(long, tmp_path / "new")
    with pytest.raises(ValueError, match="version"):
        ep.write_lerobot(tmp_path / "new", version="2.0")
    assert not list(tmp_path.iterdir())


def test_convert_writes_it(tmp_path):
    write_rlds(tmp_path / "rlds", [3, 4])
    options = ["--to", "lerobot-v2.1", "--fps", "5", "--task", "follow"]
    assert main(["convert", str(tmp_path / "rlds"), str(tmp_path / "new"), *options]) == 0
    assert [row["length"] for row in lines(tmp_path / "new/meta/episodes.jsonl")] == [3, 4]
    assert described(tmp_path / "new", "modality")["video"] == {"image": {"original_key": "observation.image"}}


# With LeRobot itself.


@pytest.fixture
def their_dataset(monkeypatch, tmp_path):
    if not any(one.version.startswith("0.3.") for one in metadata.distributions(name="lerobot")):
        pytest.skip("needs LeRobot 0.3")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / ".hf"))
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return lambda root, **options: LeRobotDataset("local/new", root, video_backend="pyav", **options)


@pytest.mark.parametrize(("codec", "final"), [("av1", 0), ("h264", 1)])
def test_lerobot_reads_it_as_the_recipe_does(tmp_path, their_dataset, codec, final):
    source = made(5, 9, 1, 7, final=final)
    written(source, tmp_path / "new", codec=codec)
    deltas = {"action": [-0.05, 0, 0.2], CAMERA: [-0.1, 0]}
    theirs = their_dataset(tmp_path / "new", delta_timestamps=deltas)
    batches = recipe.batches(tmp_path / "new", 4, shuffle=False, delta_timestamps=deltas)
    for ours, expected in zip(batches, torch.utils.data.DataLoader(theirs, 4), strict=True):
        assert [ours.pop(key) for key in ("task", "note")] == [expected.pop(key) for key in ("task", "note")]
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    found = ep.stats(source, ["action"])["action"]
    assert np.allclose([theirs.meta.stats["action"][name] for name in ("mean", "std")], [found.mean, found.std])


def test_lerobot_opens_a_dataset_with_depth(tmp_path, their_dataset):
    written(made(2, depth=True), tmp_path / "new")
    assert their_dataset(tmp_path / "new")[1][DEPTH].unique().tolist() == [900]


def test_the_rows_for_openpi_are_those_that_it_asks_of_lerobot(tmp_path, their_dataset):
    ours = openpi.dataset(written(made(5, 3), tmp_path / "new"), 4, ["action"])
    theirs = their_dataset(tmp_path / "new", delta_timestamps={"action": [step / 20 for step in range(4)]})
    assert len(ours) == len(theirs) == 8
    for row, expected in ((ours[index], theirs[index]) for index in range(8)):
        assert (row.pop("prompt"), row.pop("note")) == (expected.pop("task"), expected.pop("note"))
        torch.testing.assert_close(row | {key: row[key] / 255 for key in (CAMERA, SMALL)}, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("form", "groups"),
    [
        ("quat_wxyz", {"position": (1, 4, None), "rotation": (4, 8, "quaternion"), "from_8": (8, 9, None)}),
        ("quat_xyzw", {"position": (1, 4, None), "rotation": (4, 8, None), "from_8": (8, 9, None)}),
        ("rotvec", {"pose": (1, 7, None), "from_7": (7, 9, None)}),
    ],
)
def test_a_modality_divides_a_vector_at_its_poses(form, groups, tmp_path):
    poses = (ep.Pose(position=1, rotation=4, form=form),)
    episodes = ep.source([ep.Episode.from_arrays({"action": np.ones((3, 9))}, meta={"fps": 10, "task": "go"})])
    once = written(episodes | ep.declare("action", poses=poses), tmp_path / "a")
    assert written(once, tmp_path / "b").peek().meaning("action").poses == poses
    for folder in "ab":
        found = described(tmp_path / folder, "modality")["action"]
        found = {name[7:]: (one["start"], one["end"], one.get("rotation_type")) for name, one in found.items()}
        assert found == {"from_0": (0, 1, None)} | groups
