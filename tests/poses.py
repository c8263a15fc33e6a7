"""Each form of a rotation in SciPy's terms, to check ours against."""

import numpy as np
import pytest

import episodepipes as ep

transform = pytest.importorskip("scipy.spatial.transform")
Rotation = transform.Rotation


def from_rotation(turns, form):
    if form.startswith("euler"):
        return turns.as_euler(form[-3:])
    if form == "rotvec":
        return turns.as_rotvec()
    if form.startswith("quat"):
        return np.roll(turns.as_quat(canonical=True), int(form == "quat_wxyz"), -1)
    rows = turns.as_matrix().swapaxes(1, 2) if form == "6d_columns" else turns.as_matrix()
    return rows.reshape(-1, 9)[:, : 9 if form == "matrix" else 6]


def as_rotation(values, form):
    values = np.array(values, np.float64)
    if form.startswith("euler"):
        return Rotation.from_euler(form[-3:], values)
    if form == "rotvec":
        return Rotation.from_rotvec(values)
    if form.startswith("quat"):
        return Rotation.from_quat(np.roll(values, -(form == "quat_wxyz"), -1))
    x, y = values[:, :3], values[:, 3:6]
    return Rotation.from_matrix(np.stack([x, y, np.cross(x, y)], 2 if form == "6d_columns" else 1))


def make_vectors(rng, length, form):
    """A position, a rotation of either sign and a gripper; or, with no form, three joints and a gripper."""
    turns = from_rotation(Rotation.random(length, random_state=rng), form) if form else np.zeros((length, 0))
    signs = rng.choice([-1, 1], (length, 1)) if "quat" in str(form) else 1
    return np.float32(np.hstack([rng.normal(2, 1, (length, 3)), turns * signs, rng.uniform(size=(length, 1))]))


def make_robot(form, state_form=None, lengths=(9, 6), seed=0):
    rng, forms = np.random.default_rng(seed), {"action": form, "state": state_form or form}
    arrays = [{key: make_vectors(rng, length, own) for key, own in forms.items()} for length in lengths]
    robot = ep.source([ep.Episode.from_arrays(one, id=str(number)) for number, one in enumerate(arrays)])
    for key, own in forms.items():
        robot = robot | ep.declare(key, poses=[ep.Pose(position=0, rotation=3, form=own)] if own else [])
    return robot
