"""What a `Field`'s `relative_to` and `rotation` do to one robot's vectors, and the way back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.core.pose import Pose
from episodepipes.core.rotations import SIZES, from_quaternion, invert, multiply, rotate, to_quaternion


class Turn(NamedTuple):
    """A pose that gets the new `form`, and is given in the frame of the state's pose `frame`, if there is one."""

    pose: Pose
    form: str
    frame: Pose | None


@dataclass(frozen=True)
class Conversion:
    """Of a vector of `size` elements, those at `places` lose the state's at `anchors`, and then the `turns` are made.

    Both directions take any leading axes, in the dataset's own units, and give float64 with no padding.
    """

    size: int
    places: tuple[int, ...] = ()
    anchors: tuple[int, ...] = ()
    turns: tuple[Turn, ...] = ()

    @staticmethod
    def of_plain(plain: Mapping[str, Any]) -> "Conversion":
        """From what JSON has made of `dataclasses.asdict`."""
        turns = tuple(Turn(Pose(**pose), form, frame and Pose(**frame)) for pose, form, frame in plain["turns"])
        return Conversion(int(plain["size"]), tuple(plain["places"]), tuple(plain["anchors"]), turns)

    def move(self, place: int) -> int:
        """Where an element comes to lie, once the rotations before it have their new sizes."""
        return place + sum(SIZES[form] - SIZES[pose.form] for pose, form, _ in self.turns if pose.rotation < place)

    def forward(self, values: Array, state: Any = None) -> Array:
        values = values[..., : self.size].astype(np.float64)
        if self.places:
            values[..., self.places] -= state[..., self.anchors]
        rotations = []
        for pose, form, frame in self.turns:
            rotation = _read_rotation(values, pose)
            if frame is not None:
                rotation = multiply(back := invert(_read_rotation(state, frame)), rotation)
                if pose.position in self.places:
                    values[..., pose.position_places] = rotate(back, values[..., pose.position_places])
            rotations.append((pose, from_quaternion(rotation, form)))
        return _put_rotations(values, rotations)

    def inverse(self, values: Array, state: Any = None) -> Array:
        values = values[..., : self.move(self.size)].astype(np.float64)
        rotations = []
        for pose, form, frame in self.turns:
            position = None if pose.position is None else self.move(pose.position)
            moved = Pose(position=position, rotation=self.move(pose.rotation), form=form)
            rotation = _read_rotation(values, moved)
            if frame is not None:
                rotation = multiply(forth := _read_rotation(state, frame), rotation)
                if pose.position in self.places:
                    values[..., moved.position_places] = rotate(forth, values[..., moved.position_places])
            rotations.append((moved, from_quaternion(rotation, pose.form)))
        values = _put_rotations(values, rotations)
        if self.places:
            values[..., self.places] += state[..., self.anchors]
        return values


def _read_rotation(values: Array, pose: Pose) -> Array:
    return to_quaternion(values[..., pose.rotation_places], pose.form)


def _put_rotations(values: Array, rotations: list[tuple[Pose, Array]]) -> Array:
    """The values with each pose's rotation replaced by one of any size."""
    pieces, start = [], 0
    for pose, rotation in rotations:
        pieces += [values[..., start : pose.rotation], rotation]
        start = pose.rotation_places.stop
    return np.concatenate([*pieces, values[..., start:]], -1) if pieces else values
