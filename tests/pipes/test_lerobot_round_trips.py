"""What a dataset held is still there after `write_lerobot`, or the write is refused before it starts."""

import json
import os
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import episodepipes as ep
from episodepipes.formats.lerobot.writing import files
from episodepipes.recipes import lerobot as recipe

CAMERA, DEPTH, SAID = "observation.images.top", "observation.images.depth", "annotation.human.action"


def written(episodes, folder, **options):
    episodes = ep.source(episodes) if isinstance(episodes, list) else episodes
    (episodes | ep.write_lerobot(folder, workers=0, **{"fps": 10} | options)).run()
    return ep.open_dataset(folder)


def episode(meta=None, **arrays):
    arrays = {key.replace("__", "."): value for key, value in arrays.items()}
    arrays.setdefault("action", np.zeros((3, 2), np.float32))
    return ep.Episode.from_arrays(arrays, length_from="action", meta={"task": "push"} | (meta or {}))


def described(folder, name="info"):
    return json.loads((folder / f"meta/{name}.json").read_text())


def greys(levels, side=64):
    """Frames of one level each, which video keeps."""
    return np.broadcast_to(np.uint8(levels)[:, None, None, None], (len(levels), side, side, 3))


def levels(frames):
    return (np.rint(frames[:].mean((1, 2, 3)) / 20) * 20).tolist()


def test_final_rows_come_back_and_lerobot_counts_no_step_for_them(tmp_path, monkeypatch):
    def made(first, rows):
        steps = first + np.arange(rows)
        arrays = {"state": np.float32(steps[:, None] * [1, -1]), "clock": steps, "note": steps.astype(str)}
        return episode(video=greys(20 * steps), png=greys(20 * steps, 8), grid=np.ones((rows, 2, 2)), **arrays)

    monkeypatch.setattr(files, "_FEWEST", 6)
    source = [made(0, 4), made(4, 4), made(8, 3)]  # the second data file has no final row
    once = written(source, tmp_path / "a")
    for back in (once, written(once, tmp_path / "b")):
        for ours, theirs in zip(source, back, strict=True):
            assert len(theirs) == 3 and levels(theirs["video"]) == levels(ours["video"])
            for key in ("state", "clock", "note", "png", "grid"):
                assert theirs[key][:].tolist() == ours[key][:].tolist()
    assert len({min(tmp_path.glob(f"{name}/videos/*/*/*")).read_bytes() for name in "ab"}) == 1
    assert described(tmp_path / "a")["total_frames"] == len(pq.read_table(tmp_path / "a/data")) == 9
    assert len({str(pq.read_schema(path)) for path in tmp_path.glob("a/meta/episodes/*/*")}) == 1
    last = (once | ep.segment(None) | ep.batch(3) | ep.collate([ep.Field("clock", 1)])).peek()
    assert last["clock"].tolist() == [1, 2, 3]
    batch = recipe.batches(tmp_path / "a", 3, delta_timestamps={"clock": [0.1]}, shuffle=False).peek()
    assert batch["clock"].tolist() == [[1], [2], [2]] and batch["clock_is_pad"].tolist() == [[0], [0], [1]]


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_meta_comes_back(tmp_path, version):
    first = {"success": True, "goal": np.float32([[0.1, 2]]), "seed": np.uint64(2**63 + 1), "scene/name": "hall"}
    first |= {"parts": [{"start": 0, "text": "reach"}], "words": ["a"], "raw": b"\xff", "odd": 1, "robot_type": "arm"}
    second = {"success": False, "seed": 3, "odd": "one", "length": 7, "robot_type": "leg"}
    back = written([episode(first), episode(second)], tmp_path / "a", version=version)
    for one, two in (back, written(back, tmp_path / "b", version=version)):
        assert one.meta["goal"].dtype == np.float32 and np.array_equal(one.meta["goal"], first["goal"])
        assert all(one.meta[key] == value for key, value in first.items() if key != "goal")
        assert [two.meta[key] for key in ("success", "seed", "odd", "source.length")] == [False, 3, "one", 7]
        assert "goal" not in two.meta and two.meta["robot_type"] == "leg"
    assert list(back[0]) == ["action", "timestamp", "frame_index", "episode_index", "index", "task_index", "task"]
    with pytest.raises(ep.DataError, match=r'meta "handle".*select'):
        written([episode({"handle": object()})], tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_a_task_that_is_not_the_one_written_is_kept(tmp_path):
    back = written([episode({"instruction": "go left"})], tmp_path / "a", task="instruction")[0]
    assert (back["task"][0], back.meta["source.task"], back.meta["instruction"]) == ("go left", "push", "go left")


def groot(folder, texts, used, groups=None):
    """A v2.0 dataset, whose episodes have the tasks `used`, and an annotation that gives the next text."""
    (folder / "meta").mkdir(parents=True), (folder / "data").mkdir()
    features = {key: {"dtype": "int64", "shape": [1]} for key in (SAID, "subtask_index", "task_index")}
    features["action"] = {"dtype": "float32", "shape": [2], "names": {"motors": ["pan", "lift"]}}
    info = {"codebase_version": "v2.0", "fps": 10, "data_path": "data/{episode_index}.parquet", "features": features}
    modality = {"action": groups or {"arm": {"start": 0, "end": 2}}, "video": {}, "annotation": {"human.action": {}}}
    lines = {
        "info.json": [info],
        "modality.json": [modality],
        "tasks.jsonl": [{"task_index": index, "task": text} for index, text in enumerate(texts)],
        "episodes.jsonl": [
            {"episode_index": index, "tasks": [texts[task], "reworded"], "length": 2, "take": index}
            for index, task in enumerate(used)
        ],
    }
    for name, rows in lines.items():
        (folder / "meta" / name).write_text("\n".join(map(json.dumps, rows)))
    subtasks = {"subtask_index": [0, 1], "subtask": [f"start {texts[0]}", "finish"]}
    pq.write_table(pa.table(subtasks), folder / "meta/subtasks.parquet")
    for index, task in enumerate(used):
        rows = {"action": [[0.0, 1.0]] * 2, SAID: [task + 1, -1], "task_index": [task] * 2, "subtask_index": [0, 1]}
        pq.write_table(pa.table(rows), folder / f"data/{index}.parquet")
    return ep.open_dataset(folder)


def texts_of(episodes, key):
    return [[one.meaning(key).texts.get(index, index) for index in one[key][:].tolist()] for one in episodes]


def test_indices_keep_their_texts(tmp_path):
    a, b = groot(tmp_path / "a", ["pear", "salt", "meat"], [1, 0]), groot(tmp_path / "b", ["cup", "pear"], [0])
    assert texts_of(a, SAID) == [["meat", -1], ["salt", -1]]
    names = {SAID: "said", "subtask_index": "phase", "action": "joints"}
    chains = {"same": a, "merged": ep.merge([a, b]), "filtered": a | ep.filter(lambda one: one.number == 1)}
    for name, source in (chains | {"renamed": chains["merged"] | ep.rename(names)}).items():
        back = written(source, tmp_path / name)
        for key in names.values() if name == "renamed" else names:
            if key not in ("action", "joints"):
                assert texts_of(back, key) == texts_of(source, key)
        for ours, theirs in zip(source, back, strict=True):
            assert all(theirs.meta[key] == ours.meta[key] for key in ("tasks", "take"))
            assert theirs["task"][:].tolist() == ours["task"][:].tolist() and "source.task_index" not in theirs
    old = written(chains["merged"], tmp_path / "old", version="2.1")
    assert all(texts_of(old, key) == texts_of(chains["merged"], key) for key in (SAID, "subtask_index"))
    assert described(tmp_path / "old", "modality") == described(tmp_path / "a", "modality") | {"state": {}}
    assert described(tmp_path / "same", "modality") == described(tmp_path / "a", "modality")
    assert described(tmp_path / "same")["features"]["action"]["names"] == {"motors": ["pan", "lift"]}
    assert pq.read_table(tmp_path / "merged/meta/subtasks.parquet")["subtask"].to_pylist()[2] == "start cup"
    moved = described(tmp_path / "renamed", "modality")
    assert moved["action"]["arm"]["original_key"] == "joints"
    assert moved["annotation"]["human.action"] == {"original_key": "said"}
    again = ep.open_dataset(tmp_path / "renamed") | ep.select("phase", "task")
    assert texts_of(written(again, tmp_path / "renamed", overwrite=True), "phase")[2] == ["start cup", "finish"]
    assert described(tmp_path / "renamed", "modality") == {"action": {}, "video": {}, "annotation": {}}


def test_sources_that_disagree_are_refused_first(tmp_path):
    a = groot(tmp_path / "a", ["pear", "salt"], [0])
    b = groot(tmp_path / "b", ["cup", "pear"], [0], groups={"pan": {"start": 0, "end": 1}})
    textless = groot(tmp_path / "c", ["cup"], [0])
    for episodes, message in [
        ([*a, *b], "modality="),
        ([*a, *textless], f'"{SAID}" holds 1'),
        ([*a, *(a | ep.declare("action", names=["lift", "pan"]))], '"action" has the names'),
        ([*(a | ep.declare("action", unit="rad")), *(a | ep.declare("action", unit="deg"))], "has the unit"),
    ]:
        with pytest.raises(ep.DataError, match=message):
            written(episodes, tmp_path / "new")
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c"]
    assert written([*a, *b], tmp_path / "new", modality={}) and not (tmp_path / "new/meta/modality.json").exists()


def test_what_was_declared_comes_back(tmp_path):
    source = ep.source([episode(turn=np.zeros((3, 4)))])
    source = source | ep.declare("action", unit="rad", names=["x", "y"]) | ep.declare("turn", rotations=range(4))
    back = written(source | ep.conform({"action": (3,)}), tmp_path)[0]
    assert (back.meaning("action").unit, back.meaning("action").names) == ("rad", ("x", "y", "padding_2"))
    assert back.meaning("turn").rotations == (0, 1, 2, 3)


def test_float_cameras_are_cameras(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3))
    pixels[0] = 0
    source = [episode(image=np.float32(values)) for values in (pixels, pixels / 255)]
    back = written(source, tmp_path / "a")
    assert all(np.array_equal(one["image"][:], pixels) for one in back)
    signed = ep.source([episode(image=np.moveaxis(pixels, -1, 1) / 127.5 - 1)])
    with pytest.raises(ep.DataError, match=r'declare\("image", pixels='):
        written(signed, tmp_path / "b")
    assert np.array_equal(written(signed | ep.declare("image", pixels=(-1, 1)), tmp_path / "b")[0]["image"][:], pixels)


def test_grey_pictures_have_statistics_in_bytes(tmp_path):
    back = written([episode(image=np.full((3, 8, 8, 1), 51, np.uint8))], tmp_path)
    assert described(tmp_path, "stats")["image"]["mean"] == [[[0.2]]]
    assert back[0]["image"][:].max() == 51 and ep.describe(back).stats["image"].mean.item() == pytest.approx(51)


@pytest.mark.parametrize(("dtype", "unit", "factor"), [("u2", "mm", 1), ("f4", "m", 1000), ("f4", None, 1)])
def test_depth_is_depth(tmp_path, dtype, unit, factor):
    depth = np.random.default_rng(0).uniform(1, 3000, (4, 6, 8)).astype(dtype)
    source = ep.source([episode(**{DEPTH: depth, CAMERA: greys([20, 40, 60], 8), "touch": np.ones((3, 4, 5, 3))})])
    back = written(source | ep.declare(DEPTH, kind="depth", unit=unit), tmp_path)
    assert described(tmp_path)["features"][DEPTH]["info"] == {"is_depth_map": True, "depth_unit": unit}
    assert np.array_equal(back[0][DEPTH][:], depth[..., None] * depth.dtype.type(factor))
    assert ep.describe(back).stats[DEPTH].mean.item() == pytest.approx(depth[1].mean() * factor)
    options = {"image_transforms": torch.zeros_like, "delta_timestamps": {CAMERA: [0]}, "shuffle": False}
    batch = recipe.batches(tmp_path, 2, **options).peek()
    assert batch[DEPTH].dtype == torch.float32 and np.array_equal(batch[DEPTH][:, 0], back[0][DEPTH][:2, ..., 0])
    assert batch[CAMERA].shape == (2, 1, 3, 8, 8) and not batch[CAMERA].any() and batch["touch"].shape == (2, 4, 5, 3)


def test_a_derived_key_is_computed_once(tmp_path):
    calls = []

    def count(name, make):
        return ep.derive(name, lambda action: calls.append(name) or make(len(action)), "action")

    source = ep.source([replace(episode(), id=str(number), meta_columns={}) for number in range(4)])
    source |= count("embedding", np.ones)
    source |= count("task", lambda steps: np.full(steps, "go"))
    written(source | count("image", lambda steps: greys([20] * steps)), tmp_path)
    assert len(calls) == 12
