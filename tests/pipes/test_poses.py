"""Poses through the stages, against SciPy."""

import json

import numpy as np
import pytest

import episodepipes as ep
from poses import Rotation, as_rotation, from_rotation, make_robot, transform

FORMS = ["quat_xyzw", "quat_wxyz", "rotvec", "euler_xyz", "euler_ZYX", "matrix", "6d_rows", "6d_columns"]
HAND = ep.Pose(position=0, rotation=3, form="quat_xyzw")
CHUNK = ep.Field("action", range(3), pad="edge", relative_to="state", absolute=[-1])


def first(episodes, fields, size=1, **options):
    batch = (episodes | ep.segment(None) | ep.batch(size) | ep.collate(fields, **options)).peek()
    return {name: values.numpy() for name, values in batch.items()}


def expected_chunk(episodes, form, state_form=None, new_form=None):
    episode = episodes.peek()
    action, state = episode["action"][:3], episode["state"][:1]
    back = as_rotation(state[:, 3:-1], state_form or form)[0].inv()
    turned = from_rotation(back * as_rotation(action[:, 3:-1], form), new_form or form)
    return np.hstack([back.apply(action[:, :3] - state[:, :3]), turned, action[:, -1:]])


@pytest.mark.parametrize(("form", "other"), list(zip(FORMS, FORMS[3:] + FORMS[:3], strict=True)))
def test_a_target_is_given_in_the_frame_of_the_state(form, other):
    robot = make_robot(form, other)
    converted = ep.Field("action", range(3), relative_to="state", absolute=[-1], rotation=other)
    found = first(robot, {"own": CHUNK, "converted": converted, "state": ep.Field("state", rotation=form)})
    assert np.allclose(found["own"][0], expected_chunk(robot, form, other), atol=1e-5)
    assert np.allclose(found["converted"][0], expected_chunk(robot, form, other, other), atol=1e-5)
    state = robot.peek()["state"][:1]
    assert np.allclose(found["state"][:, 3:-1], from_rotation(as_rotation(state[:, 3:-1], other), form), atol=1e-5)


def test_what_follows_a_pose_is_matched_whatever_the_two_forms():
    robot = make_robot("rotvec", "matrix")
    found = first(robot, [ep.Field("action", relative_to="state")])["action"][0, -1]
    assert np.isclose(found, robot.peek()["action"][0][-1] - robot.peek()["state"][0][-1])


def test_a_part_of_a_pose_may_stay_absolute():
    robot = make_robot("quat_xyzw")
    action, state, whole = robot.peek()["action"][0], robot.peek()["state"][0], expected_chunk(robot, "quat_xyzw")[0]

    def read(*absolute):
        return first(robot, [ep.Field("action", relative_to="state", absolute=absolute)])["action"][0]

    assert np.allclose(read(3, 4, 5, 6, 7), [*(action - state)[:3], *action[3:]])
    assert np.allclose(read(0, 1, 2, 7), [*action[:3], *whole[3:]], atol=1e-6)
    with pytest.raises(ep.DataError, match="only some of"):
        read(6, 7)


def test_two_hands_are_matched_by_name():
    left, right = (make_robot("quat_xyzw", seed=seed) for seed in (1, 2))
    one, other = left.peek(), right.peek()
    both = {"action": np.hstack([one["action"][:], other["action"][:]])}
    both["state"] = np.hstack([other["state"][:], one["state"][:]])
    names = [[f"{side}_{part}" for part in ("x", "y", "z", "qx", "qy", "qz", "qw", "grip")] for side in "lr"]
    hands = ep.declare(["action", "state"], poses=[HAND, ep.Pose(position=8, rotation=11, form="quat_xyzw")])
    pipe = ep.source([ep.Episode.from_arrays(both)]) | hands
    pipe = pipe | ep.declare("action", names=names[0] + names[1]) | ep.declare("state", names=names[1] + names[0])
    found = first(pipe, [ep.Field("action", range(3), relative_to="state", absolute=[7, 15])])["action"][0]
    assert np.allclose(found, np.hstack([expected_chunk(robot, "quat_xyzw") for robot in (left, right)]), atol=1e-5)


def test_padding_stays_zero_and_its_mask_fits_the_new_form():
    robots = [
        make_robot(form, lengths=[2]) | ep.conform({"action": (11,), "state": (11,)}) for form in ("rotvec", None)
    ]
    field = ep.Field("action", range(3), relative_to="state", rotation="6d_rows")
    for joined in (ep.merge(robots) | ep.segment(1), ep.mix([robot | ep.segment(1) for robot in robots])):
        batch = (joined | ep.batch(4) | ep.collate([field, "action_mask"], time_first=True)).peek()
        action, mask = batch["action"][0], batch["action_mask"][0]
        assert mask.sum(1).tolist() == [[10, 4][source] for source in batch["source"]]
        assert (action[:, 0] != 0).equal(mask) and not action[:, 2].any()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scaled", [False, True])
def test_resample_goes_on_the_sphere(form, scaled):
    robot = make_robot(form) | ep.declare(fps=10)
    old, scaling = robot.peek()["state"][:], ep.normalize(ep.stats(robot, ["state"]))
    new = ((robot | scaling if scaled else robot) | ep.resample(30, interpolate=["state"])).peek()["state"][:]
    new, times = scaling.inverse("state", new) if scaled else new, np.arange(len(new)) / 3
    wanted = transform.Slerp(range(len(old)), as_rotation(old[:, 3:-1], form))(times)
    assert np.allclose(new[:, 3:-1], from_rotation(wanted, form), atol=1e-4)
    assert np.allclose(new[:, 0], np.interp(times, range(len(old)), old[:, 0]), atol=1e-5)


def through_buffer(robot, folder):
    (buffer := ep.ReplayBuffer(100)).extend(robot)
    (loaded := ep.ReplayBuffer(100)).load_state_dict(buffer.state_dict())
    return loaded.episodes()


def through_lerobot(robot, folder):
    (robot | ep.write_lerobot(folder / "data", fps=10, task="reach")).run()
    return ep.open_dataset(folder / "data")


@pytest.mark.parametrize(
    "stage",
    [
        lambda robot, _: robot | ep.map(lambda episode: episode[:5]),
        lambda robot, _: robot | ep.rename({"action": "a"}) | ep.rename({"a": "action"}),
        lambda robot, _: robot | ep.conform({"action": (8,), "state": (12,)}),
        lambda robot, _: robot | ep.normalize(ep.stats(robot, ["state"])),
        lambda robot, _: robot | ep.normalize(ep.stats(robot, ["action"]), unscaled={"action": range(8)}),
        lambda robot, _: ep.merge([robot, robot]) | ep.concat(),
        through_buffer,
        through_lerobot,
    ],
)
def test_poses_come_through(stage, tmp_path):
    robot = make_robot("quat_xyzw")
    assert np.allclose(
        first(stage(robot, tmp_path), [CHUNK])["action"][0], expected_chunk(robot, "quat_xyzw"), atol=1e-5
    )


def test_merge_moves_a_pose_with_its_names():
    robot, names = make_robot("quat_xyzw"), ["x", "y", "z", "qx", "qy", "qz", "qw", "grip"]

    def reordered(order, pose):
        arrays = {key: robot.peek()[key][:][:, order] for key in ("action", "state")}
        named = ep.declare(list(arrays), names=[names[place] for place in order], poses=[pose] if pose else None)
        return ep.source([ep.Episode.from_arrays(arrays)]) | named

    other = reordered([7, 6, 3, 4, 5, 0, 1, 2], ep.Pose(position=5, rotation=1, form="quat_wxyz"))
    merged = ep.merge([robot | ep.declare(["action", "state"], names=names), other]) | ep.filter(lambda one: one.source)
    assert merged.peek().meaning("action").poses == (HAND,)
    assert np.allclose(first(merged, [CHUNK])["action"][0], expected_chunk(robot, "quat_xyzw"), atol=1e-5)
    scattered = ep.merge([reordered([3, 0, 4, 1, 5, 2, 6, 7], None), other]) | ep.filter(lambda one: one.source)
    with pytest.raises(ep.DataError, match="holds a rotation"):
        first(scattered, [CHUNK])


def test_two_forms_are_refused_together_unless_a_field_converts_them(tmp_path):
    robots = [make_robot(form, lengths=[3]) for form in ("quat_xyzw", "quat_wxyz")]
    merged, field = ep.merge(robots), ep.Field("action", relative_to="state", rotation="rotvec")
    for use in (
        lambda: first(merged, ["action"], 6),
        lambda: ep.stats(merged, ["action"]),
        (merged | ep.concat()).peek,
    ):
        with pytest.raises(ep.DataError, match="is quat_wxyz, and not quat_xyzw"):
            use()
    with pytest.raises(ep.DataError, match="has the poses"):
        through_lerobot(merged, tmp_path)
    found = first(merged, [field], 6)["action"]
    assert np.allclose(found[:3], found[3:], atol=1e-5)
    assert np.allclose(ep.stats(merged, [field])["action"].mean, found.mean(0), atol=1e-6)


def zero_rotations(robot):
    return robot | ep.derive("action", np.zeros_like, ["action"]) | ep.declare("action", poses=[HAND])


@pytest.mark.parametrize(
    ("stage", "rotation", "words"),
    [
        (lambda robot: robot | ep.normalize(ep.stats(robot, ["action"])), None, "has scaled the pose"),
        (lambda robot: robot | ep.derive("action", np.negative, ["action"]), None, "holds a rotation"),
        (lambda robot: robot | ep.declare("state", rotations=[]), None, "which pose of"),
        (lambda robot: robot | ep.declare("action", rotations=[]), "rotvec", "needs the form"),
        (lambda robot: robot | ep.conform({"action": (9,)}), "matrix", "has room for 9"),
        (zero_rotations, None, "all zeros"),
        (lambda robot: robot | ep.declare("state", poses=[ep.Pose(rotation=0, form="matrix")]), None, "too few"),
    ],
)
def test_what_would_be_wrong_is_refused(stage, rotation, words):
    with pytest.raises(ep.DataError, match=words):
        first(stage(make_robot("quat_xyzw")), [ep.Field("action", relative_to="state", rotation=rotation)])


def test_a_pose_checks_its_arguments():
    for wrong in ({"form": "quat"}, {"form": "euler_xYz"}, {"position": 1}, {"rotation": -4}):
        with pytest.raises(ValueError):
            ep.Pose(**vars(HAND) | wrong)
    with pytest.raises(ValueError, match="overlap"):
        ep.declare("x", poses=[HAND, ep.Pose(rotation=6, form="rotvec")])


def test_modality_json_declares_poses(tmp_path):
    groups = {
        "left_eef_position": {"start": 0, "end": 3},
        "head": {"start": 3, "end": 6},
        "left_eef_rotation": {"start": 6, "end": 10, "rotation_type": "quaternion"},
        "base_rot": {"start": 10, "end": 16, "rotation_type": "rotation_6d"},
        "tool": {"start": 16, "end": 19, "rotation_type": "euler_angles_rpy"},
        "change": {"start": 19, "end": 22, "rotation_type": "axis_angle", "absolute": False},
    }
    arrays = {"observation.state": np.float32(Rotation.random(11, random_state=0).as_quat().reshape(2, 22))}
    through_lerobot(ep.source([ep.Episode.from_arrays(arrays)]), tmp_path)
    (tmp_path / "data/meta/modality.json").write_text(json.dumps({"state": groups}))
    read = ep.open_dataset(tmp_path / "data")
    for episodes in (read, through_lerobot(read, tmp_path / "again")):
        meaning = episodes.peek().meaning("observation.state")
        assert meaning.poses == (
            ep.Pose(position=0, rotation=6, form="quat_wxyz"),
            ep.Pose(rotation=10, form="6d_rows"),
        )
        assert meaning.rotations == tuple(range(6, 22))
