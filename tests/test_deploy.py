"""The file for a robot gives what the pipe gave, and the way back."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.core.rotations import SIZES
from episodepipes.deploy import Deployment
from episodepipes.transforms import channels_first, flip_channels, resize, scale_pixels
from poses import as_rotation, make_robot

SAMPLE = Path(__file__).parent / "saved/1/deployment.json"


def assert_same_poses(found, wanted, form):
    assert found.shape == wanted.shape
    assert np.allclose(found[:, [0, 1, 2, -1]], wanted[:, [0, 1, 2, -1]], atol=1e-4)
    if form:
        assert (as_rotation(found[:, 3:-1], form) * as_rotation(wanted[:, 3:-1], form).inv()).magnitude().max() < 1e-4


def check_inputs(row, batch, place, atol=1e-4):
    for name, value in row.items():
        wanted = np.asarray(batch[name][place])
        assert (np.shape(value), np.asarray(value).dtype) == (wanted.shape, wanted.dtype), name
        assert np.allclose(value, wanted, atol=atol), name


@pytest.mark.parametrize("seed", range(40))
def test_the_round_trip_of_a_random_pipe(seed, tmp_path):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    forms = [pick(None, *[str(rng.choice(list(SIZES)))] * 2, "quat_wxyz", "6d_columns") for _ in range(pick(1, 2, 3))]
    robots = [make_robot(form, form and pick(form, "rotvec"), seed=seed + n) for n, form in enumerate(forms)]
    padded = len(robots) > 1 or pick(False, True)
    as_stored = [None] * 2 if len(list(filter(None, forms))) < 2 else []
    rotation = pick(*as_stored, "6d_rows", "quat_xyzw", "euler_ZXZ") if padded or forms[0] else None
    relative = pick({}, {"relative_to": "state"}, {"relative_to": "state", "absolute": [-1]})
    history = {"offsets": pick(0, [-2, 0]), "pad": pick("edge", "zero")}
    numbers = {
        "state": ep.Field("state", **history, rotation=rotation, mask="seen"),
        "chunk": ep.Field("action", range(4), pad="edge", mask="real", rotation=rotation, **relative),
    }
    by, masks, sources = pick("std", "range", "quantiles"), {}, robots
    if pick(False, True) and not (rotation and any(forms)):
        keys = ["state"] if relative and any(forms) else ["state", "action"]
        sources = [one | ep.normalize(ep.stats(one, keys), by) for one in sources]
    if padded:
        sources = [one | ep.conform({"state": (14,), "action": (15,)}) for one in sources]
        masks = {"state_mask": ep.Field("state_mask", **pick({}, history)), "action_mask": "action_mask"}
    batches = ep.mix([one | ep.segment(None) for one in sources]) | ep.batch(99) | ep.collate(numbers | masks)
    if pick(False, True, True):
        batches |= ep.normalize([ep.stats(one, numbers) for one in sources], by, unscaled={"chunk": pick([], [-1])})
    batch = batches.peek()
    for source, (robot, form) in enumerate(zip(robots, forms, strict=True)):
        ep.save_deployment(batches, tmp_path / "robot.json", source=source)
        deployed, episodes = Deployment(tmp_path / "robot.json"), list(robot)
        for place in np.flatnonzero(batch["source"] == source):
            number, step = batch["segment_id"][place].tolist()
            episode, count = episodes[number % 2], rng.integers(1, batch["real"][place].sum() + 1)
            observation = {"state": episode["state"][: step + 1]}
            check_inputs(row := deployed.to_policy(observation), batch, place)
            assert row.keys() == {"state", "seen", *masks}
            actions = deployed.to_robot("chunk", batch["chunk"][place, :count], observation)
            assert_same_poses(actions, episode["action"][step : step + count], form)
            assert np.allclose(deployed.to_robot("chunk", batch["chunk"][place, 0], observation), actions[0])


def cameras(seed=0):
    rng = np.random.default_rng(seed)
    arrays = {"image": rng.integers(256, size=(5, 30, 40, 3), dtype=np.uint8), "state": np.float32(rng.random((5, 2)))}
    return ep.source([ep.Episode.from_arrays(arrays, meta={"task": "reach", "fps": 10})])


FITTED = {"image": (16, 16, 3), "wrist": (8, 8, 3)}


@pytest.mark.parametrize(
    ("stage", "field", "scaled", "level"),
    [
        (ep.conform(FITTED, optional=["wrist"]), ep.Field("image"), False, 1),
        (
            ep.conform(FITTED, optional=["wrist"], fit="pad"),
            ep.Field("image", transform=scale_pixels(-1, 1)),
            False,
            0.01,
        ),
        (ep.conform({"image": (3, 45, 50)}), ep.Field("image", seconds=[-0.2, 0], pad="edge", stack=True), True, 0.03),
        (ep.declare(fps=10), ep.Field("image", transform=[flip_channels, channels_first, resize(9, 12)]), False, 1),
        (ep.declare(fps=10), ep.Field("image", [-1, 0], transform=[channels_first, scale_pixels()]), True, 1e-5),
        (ep.normalize({"image": {"mean": 100, "std": 50}}), ep.Field("image", [-1, 0]), False, 1e-5),
    ],
)
def test_pictures(stage, field, scaled, level, tmp_path):
    episodes = cameras() | stage
    others = [key for key in episodes.peek() if key != "image"]
    batches = episodes | ep.segment(None) | ep.batch(5) | ep.collate([field, "task", *others])
    batches = batches | ep.normalize(ep.stats(episodes, ["image"])) if scaled else batches
    ep.save_deployment(batches, tmp_path / "robot.json")
    deployed, raw, batch = Deployment(tmp_path / "robot.json"), cameras().peek(), batches.peek()
    assert deployed.fps == 10
    for step in (0, 3):
        row = deployed.to_policy({"image": raw["image"][: step + 1], "state": raw["state"][step], "task": "wave"})
        assert row.pop("task") == "wave" and row.keys() == {"image", *others}
        check_inputs(row, batch, step, atol=level)


def sample_pipe():
    robot = make_robot("quat_xyzw") | ep.conform({"state": (12,), "action": (12,)})
    chunk = ep.Field("action", range(3), pad="edge", relative_to="state", absolute=[-1], rotation="6d_rows")
    fields = {"state": "state", "action": chunk}
    scaled = ep.normalize(ep.stats(robot, fields), "range", unscaled={"action": [-1]})
    return (
        robot
        | ep.segment(None)
        | ep.batch(4)
        | ep.collate(fields | {f"{key}_mask": f"{key}_mask" for key in fields})
        | scaled
    )


def test_a_saved_file_needs_numpy_alone():
    episode, batch = make_robot("quat_xyzw").peek(), sample_pipe().peek()
    script = f"""
import sys
before = set(sys.modules)
import episodepipes as ep
robot, observation = ep.deploy.Deployment({str(SAMPLE)!r}), {{"state": {episode["state"][0].tolist()}}}
print(robot.to_policy(observation)["state"].tolist())
print(robot.to_robot("action", {batch["action"][0].tolist()}, observation).tolist())
print(*{{name.split(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    state, actions, imported = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert {name for name in imported.split() if "cython" not in name} == {"episodepipes", "numpy"}
    assert np.allclose(json.loads(state), batch["state"][0], atol=1e-5)
    assert_same_poses(np.array(json.loads(actions)), episode["action"][:3], "quat_xyzw")


def test_wrong_values_and_files_are_refused(tmp_path):
    deployed, state = Deployment(SAMPLE), {"state": np.ones(8)}
    for call, error, words in [
        (lambda: deployed.to_policy({"sate": np.ones(8)}), KeyError, 'needs "state"'),
        (lambda: deployed.to_policy({"state": np.ones(12)}), ep.DataError, r"is \[8\]"),
        (lambda: deployed.to_robot("action", np.ones((3, 12))), KeyError, 'needs "state"'),
        (lambda: deployed.to_robot("action", np.ones((4, 12)), state), ep.DataError, "up to 3 steps"),
        (lambda: deployed.to_robot("action", np.ones((3, 12)), {"state": np.zeros(8)}), ep.DataError, "all zeros"),
        (lambda: deployed.to_robot("actions", np.ones(12), state), KeyError, "the file has"),
    ]:
        with pytest.raises(error, match=words):
            call()
    for text, words in [('{"version": 2}', "upgrade"), (SAMPLE.read_text()[:900], "damaged"), ("[]", "damaged")]:
        (tmp_path / "other.json").write_text(text)
        with pytest.raises(ep.DataError, match=words):
            Deployment(tmp_path / "other.json")


def test_what_a_file_cannot_hold_is_refused(tmp_path):
    path, rows = tmp_path / "robot.json", cameras() | ep.segment(None)
    batches = rows | ep.batch(2) | ep.collate(["state", ep.Field("image", transform=np.square)])
    with pytest.raises(ep.DataError, match="leave_out"):
        ep.save_deployment(batches, path)
    with pytest.raises(TypeError, match="what map does"):
        ep.save_deployment(batches | ep.map(dict), path, leave_out=["image"])
    with pytest.raises(ValueError, match="source="):
        ep.save_deployment(ep.mix([rows, rows]) | ep.batch(2) | ep.collate(["state"]), path)
    ep.save_deployment(batches | ep.prefetch(), path, leave_out=["image"])
    assert Deployment(path).to_policy({"state": [1, 2]})["state"].tolist() == [1, 2]


def jointed(order):
    arrays = {"q": [[float("abc".index(name)) for name in order]] * 2, "action": [[10.0, 20, 30]] * 2}
    episodes = ep.source([ep.Episode.from_arrays(arrays)])
    return episodes | ep.declare("q", names=list(order)) | ep.declare("action", names=list(order))


@pytest.mark.parametrize("with_state", [False, True])
def test_a_robot_keeps_its_order_of_joints_through_merge(with_state, tmp_path):
    both = ep.merge([jointed("abc"), jointed("bca")]) | ep.rename({"q": "obs/q"}) | ep.conform({"action": (4,)})
    fields = {"action": ep.Field("action", range(2), relative_to="obs/q")} | ({"obs/q": "obs/q"} if with_state else {})
    batches = both | ep.segment(None) | ep.batch(4) | ep.collate(fields, nested=True)
    ep.save_deployment(batches, tmp_path / "robot.json", source=1)
    deployed, observation = Deployment(tmp_path / "robot.json"), {"obs": {"q": [1, 2, 0]}}
    assert deployed.names == {"action": list("bca"), "obs/q": list("bca")}
    assert deployed.to_robot("action", batches.peek()["action"][2], observation).tolist() == [[10, 20, 30]] * 2
    assert not with_state or deployed.to_policy(observation)["obs"]["q"].tolist() == [0, 1, 2]


def test_a_batch_of_states_does_not_pass_for_the_history_of_one(tmp_path):
    deployed, outputs = Deployment(SAMPLE), np.random.default_rng(0).random((2, 3, 12))
    assert deployed.to_robot("action", outputs, {"state": np.ones(8)}).shape == (2, 3, 8)
    with pytest.raises(ep.DataError, match="its own observation"):
        deployed.to_robot("action", outputs, {"state": np.ones((2, 8))})
    windows = jointed("abc") | ep.segment(2) | ep.batch(1) | ep.collate([ep.Field("action", relative_to="q")])
    ep.save_deployment(windows, tmp_path / "robot.json")
    found = Deployment(tmp_path / "robot.json").to_robot("action", np.zeros((2, 3)), {"q": [[0, 0, 0], [1, 2, 3]]})
    assert found.tolist() == [[1, 2, 3]] * 2


def test_packed_rows_deploy_step_by_step(tmp_path):
    rows = ep.merge([jointed("abc"), jointed("cba")]) | ep.pack(4) | ep.batch(1)
    ep.save_deployment(rows | ep.collate(["q"]), tmp_path / "robot.json", source=1)
    assert Deployment(tmp_path / "robot.json").to_policy({"q": [2, 1, 0]})["q"].tolist() == [0, 1, 2]
