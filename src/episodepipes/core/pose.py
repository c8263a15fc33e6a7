"""Where a vector holds a position and a rotation."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from episodepipes.core.rotations import SIZES, check_form


@dataclass(frozen=True, kw_only=True)
class Pose:
    """The places in a vector at which a pose's `position` (x, y, z) and `rotation` start. It may have no position.

    The rotation takes the body's frame to the world's. Its `form` is one of these, with angles in radians:

    - "quat_xyzw" or "quat_wxyz"; or "rotvec", the axis times the angle.
    - "euler_xyz" or any other order. As in SciPy, small letters turn about fixed axes and capitals about moving ones.
    - "matrix", row by row; "6d_rows", its first two rows; or "6d_columns", its first column and then its second.

    >>> Pose(position=0, rotation=3, form="quat_xyzw").places
    (0, 1, 2, 3, 4, 5, 6)
    """

    position: int | None = None
    rotation: int
    form: str

    def __post_init__(self) -> None:
        check_form(self.form)
        object.__setattr__(self, "rotation", operator.index(self.rotation))
        if self.position is not None:
            object.__setattr__(self, "position", operator.index(self.position))
        if min(self.places) < 0 or len(set(self.places)) < len(self.places):
            raise ValueError(f"{self}: places count from 0, and its two parts may not overlap.")

    @property
    def position_places(self) -> range:
        return range(0) if self.position is None else range(self.position, self.position + 3)

    @property
    def rotation_places(self) -> range:
        return range(self.rotation, self.rotation + SIZES[self.form])

    @property
    def places(self) -> tuple[int, ...]:
        return (*self.position_places, *self.rotation_places)


def as_poses(given: Iterable[Pose | Mapping[str, Any]]) -> tuple[Pose, ...]:
    """Poses in the order of their places, from themselves or from their `vars`."""
    if isinstance(given, Pose | str):
        raise TypeError(f"poses is a list, not {given!r}.")
    poses = [one if isinstance(one, Pose) else Pose(**one) for one in given]
    places = [place for pose in poses for place in pose.places]
    if len(set(places)) < len(places):
        raise ValueError(f"These poses overlap: {poses}.")
    return tuple(sorted(poses, key=lambda pose: pose.rotation))


def reorder_pose(pose: Pose, order: Sequence[int]) -> Pose | None:
    """The pose in a vector whose element i was at `order[i]`, or None if no form describes it there."""
    position, rotation = (
        [order.index(place) for place in part] for part in (pose.position_places, pose.rotation_places)
    )
    forms = {pose.form: rotation}
    if pose.form == "quat_xyzw":
        forms["quat_wxyz"] = rotation[3:] + rotation[:3]
    elif pose.form == "quat_wxyz":
        forms["quat_xyzw"] = rotation[1:] + rotation[:1]
    for form, places in forms.items():
        if _is_run(places) and _is_run(position):
            return Pose(position=min(position, default=None), rotation=places[0], form=form)
    return None


def _is_run(places: list[int]) -> bool:
    return all(later == earlier + 1 for earlier, later in pairwise(places))
