"""The forms of a rotation, and arithmetic on unit quaternions, which are `[..., 4]` with w last."""

from itertools import product

import numpy as np

from episodepipes.core.arrays import Array

_EULER_AXES = [a + b + c for a, b, c in product("xyz", repeat=3) if a != b != c]
SIZES = {"quat_xyzw": 4, "quat_wxyz": 4, "rotvec": 3, "matrix": 9, "6d_rows": 6, "6d_columns": 6}
SIZES |= {f"euler_{case(axes)}": 3 for axes in _EULER_AXES for case in (str.lower, str.upper)}
_LOCKED = 1e-7  # nearer than this to gimbal lock, only the sum or the difference of two Euler angles is known


def check_form(form: str) -> None:
    if form not in SIZES:
        raise ValueError(
            f'{form!r} is no form of a rotation. Those are "quat_xyzw", "quat_wxyz", "rotvec", "matrix", "6d_rows", '
            '"6d_columns", and Euler angles such as "euler_xyz" (about fixed axes) or "euler_ZYX" (about moving ones).'
        )


def to_quaternion(values: Array, form: str) -> Array:
    """Values that are a little off, as a policy's are, give a near rotation. Those that have none give NaN."""
    values = np.asarray(values, np.float64)
    if form.startswith("quat"):
        return _unit(values if form == "quat_xyzw" else np.roll(values, -1, -1))
    if form == "rotvec":
        angle = np.linalg.norm(values, axis=-1, keepdims=True)
        return np.concatenate([values * np.sinc(angle / (2 * np.pi)) / 2, np.cos(angle / 2)], -1)
    if form.startswith("euler"):
        turns = [
            to_quaternion(values[..., place, None] * np.eye(3)["xyz".index(axis)], "rotvec")
            for place, axis in enumerate(form[-3:].lower())
        ]
        first, second, third = turns[::-1] if form.islower() else turns
        return multiply(multiply(first, second), third)
    x = _unit(values[..., :3])
    z = _unit(np.cross(x, values[..., 3:6]))
    quaternion = _from_matrix(np.stack([x, np.cross(z, x), z], -2))
    return invert(quaternion) if form == "6d_columns" else quaternion


def from_quaternion(quaternion: Array, form: str) -> Array:
    """A quaternion gets w of 0 or more, and a rotation vector a length of at most pi."""
    quaternion = np.where(quaternion[..., 3:] < 0, -quaternion, quaternion)
    if form.startswith("quat"):
        return quaternion if form == "quat_xyzw" else np.roll(quaternion, 1, -1)
    if form == "rotvec":
        half = np.arctan2(np.linalg.norm(quaternion[..., :3], axis=-1, keepdims=True), quaternion[..., 3:])
        return np.asarray(2 * quaternion[..., :3] / np.sinc(half / np.pi))
    if form.startswith("euler"):
        axes = form[-3:]
        return _to_euler(quaternion, axes) if axes.islower() else _to_euler(quaternion, axes[::-1].lower())[..., ::-1]
    turn = quaternion if form == "6d_columns" else invert(quaternion)  # a matrix's rows are its inverse's columns
    return np.concatenate([rotate(turn, axis) for axis in np.eye(3)[: SIZES[form] // 3]], -1)


def multiply(left: Array, right: Array) -> Array:
    """The rotation whose matrix is the product of theirs."""
    (u, s), (v, t) = (left[..., :3], left[..., 3:]), (right[..., :3], right[..., 3:])
    return np.concatenate([s * v + t * u + np.cross(u, v), s * t - (u * v).sum(-1, keepdims=True)], -1)


def invert(quaternion: Array) -> Array:
    return np.asarray(quaternion * [-1, -1, -1, 1])


def rotate(quaternion: Array, vectors: Array) -> Array:
    twice = 2 * np.cross(quaternion[..., :3], vectors)
    return np.asarray(vectors + quaternion[..., 3:] * twice + np.cross(quaternion[..., :3], twice))


def slerp(start: Array, end: Array, shares: Array) -> Array:
    """The rotations that are `shares` of the shorter way from `start` to `end`."""
    way = from_quaternion(multiply(invert(start), end), "rotvec")
    return multiply(start, to_quaternion(way * shares, "rotvec"))


def _unit(vectors: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def _from_matrix(matrix: Array) -> Array:
    """Each row of `outer` is a multiple of the quaternion, and the longest has the least rounding."""
    trace = np.trace(matrix, axis1=-2, axis2=-1)
    outer = np.empty((*matrix.shape[:-2], 4, 4))
    outer[..., :3, :3] = matrix + matrix.swapaxes(-1, -2) + (1 - trace)[..., None, None] * np.eye(3)
    outer[..., 3, :3] = outer[..., :3, 3] = matrix[..., [2, 0, 1], [1, 2, 0]] - matrix[..., [1, 2, 0], [2, 0, 1]]
    outer[..., 3, 3] = 1 + trace
    longest = outer.diagonal(0, -2, -1).argmax(-1)
    return _unit(np.take_along_axis(outer, longest[..., None, None], -2)[..., 0, :])


def _to_euler(quaternion: Array, axes: str) -> Array:
    """The angles about three fixed axes, from half the sum and half the difference of the first and the last."""
    i, j, last = map("xyz".index, axes)
    handed = 1 if (j - i) % 3 == 1 else -1
    a, b, c, d = quaternion[..., 3], quaternion[..., i], quaternion[..., j], handed * quaternion[..., 3 - i - j]
    if last != i:  # a quarter turn about the second axis puts the last on the first
        a, b, c, d = a - c, b + d, c + a, d - b
    near, far = np.hypot(a, b), np.hypot(c, d)
    plus, minus, second = np.arctan2(b, a), np.arctan2(d, c), 2 * np.arctan2(far, near)
    plus, minus = np.where(near < _LOCKED, -minus, plus), np.where(far < _LOCKED, -plus, minus)
    first, third = plus - minus, plus + minus
    if last != i:
        second, third = second - np.pi / 2, handed * third
    first, third = (np.arctan2(np.sin(angle), np.cos(angle)) for angle in (first, third))
    return np.stack([first, second, third], -1)
