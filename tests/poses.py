"""Each form of a rotation in SciPy's terms, to check ours against."""

import numpy as np
import pytest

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
