"""Every form of a rotation, against SciPy."""

import numpy as np
import pytest

from episodepipes.core.rotations import SIZES, from_quaternion, slerp, to_quaternion
from poses import Rotation, as_rotation, from_rotation, transform


@pytest.mark.parametrize("form", SIZES)
def test_a_form_is_scipys_in_both_directions(form):
    turns = Rotation.random(200, random_state=0)
    assert np.allclose(from_quaternion(turns.as_quat(), form), from_rotation(turns, form))
    assert np.allclose(from_quaternion(-turns.as_quat(), form), from_rotation(turns, form))
    assert (Rotation.from_quat(to_quaternion(from_rotation(turns, form), form)) * turns.inv()).magnitude().max() < 1e-9


@pytest.mark.parametrize("form", SIZES)
def test_half_turns_tiny_turns_and_gimbal_lock(form):
    cube = Rotation.create_group("O")
    tiny = Rotation.from_rotvec([1e-9, -2e-9, 0])
    turns = Rotation.concatenate([cube, cube * tiny, *(Rotation.from_rotvec(axis * 0.3) * cube for axis in np.eye(3))])
    values = from_quaternion(turns.as_quat(), form)
    for back in (as_rotation(values, form), Rotation.from_quat(to_quaternion(values, form))):
        assert (back * turns.inv()).magnitude().max() < 1e-6
    assert np.allclose(
        from_quaternion(tiny.as_quat(), form), from_quaternion(np.array([0, 0, 0, 1.0]), form), atol=1e-7
    )


def test_slerp_goes_the_shorter_way():
    ends, shares = Rotation.random(2, random_state=1), np.linspace(0, 1, 7)
    start, end = ends.as_quat()
    for sign in (1, -1):
        between = Rotation.from_quat(slerp(start, sign * end, shares[:, None]))
        assert (between * transform.Slerp([0, 1], ends)(shares).inv()).magnitude().max() < 1e-9
