"""GR00T's `modality.json`, which names parts of vectors, cameras, and the columns that index the tasks."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from episodepipes.extending import DataError, File, Meaning, Pose
from episodepipes.formats.common.whole import content

MODALITY = "modality.json"
SLICED = ("state", "action")
"""The sections whose entries are ranges of a vector."""
_USUAL_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}
SECTIONS = tuple(_USUAL_KEYS)
# As GR00T reads them. Euler angles are left out: "rpy" does not say whether the axes are fixed or moving.
FORMS = {"quaternion": "quat_wxyz", "axis_angle": "rotvec", "rotation_6d": "6d_rows", "matrix": "matrix"}
_PART = re.compile(r"pos(ition)?|trans(lation)?|xyz|rot(ation|vec)?|quat(ernion)?|ori(entation)?|axis|angle|matrix|6d")


def load_modality(file: File | None) -> dict[str, Any] | None:
    """Read the file, or give None if it is not GR00T's. LeRobot does not know the name, so it may be anybody's."""
    try:
        modality = None if file is None else json.loads(content(file))
    except (DataError, ValueError, RecursionError):
        return None
    if not isinstance(modality, dict):
        return None
    sections = [modality.get(section, {}) for section in SECTIONS]
    is_sound = all(isinstance(one, dict) and all(isinstance(entry, dict) for entry in one.values()) for one in sections)
    return modality if is_sound else None


def key_of(section: str, group: str, entry: Mapping[str, Any]) -> str:
    """The column that an entry speaks of."""
    return str(entry.get("original_key") or _USUAL_KEYS[section].format(group))


def is_annotation(key: str, modality: Mapping[str, Any]) -> bool:
    """Whether a column of whole numbers indexes the table of tasks."""
    return key.startswith("annotation.") or any(_entries_of(key, "annotation", modality))


def find_rotations(key: str, modality: Mapping[str, Any]) -> list[int] | None:
    """The places of a vector that are in a group with a `rotation_type`."""
    places: set[int] = set()
    for section in SLICED:
        for _, entry in _entries_of(key, section, modality):
            start, end = entry.get("start"), entry.get("end")
            if entry.get("rotation_type") and isinstance(start, int) and isinstance(end, int) and 0 < end - start <= 9:
                places.update(range(start, end))
    return sorted(places) or None


def find_poses(key: str, modality: Mapping[str, Any], names: Sequence[str] | None) -> Sequence[Pose] | None:
    """A rotation's position is the group of three that is named like it, as "eef_position" is like "eef_rotation"."""
    groups = [
        ([word for word in re.split(r"[\W_]+", group.casefold()) if not _PART.fullmatch(word)], start, end, entry)
        for section in SLICED
        for group, entry in _entries_of(key, section, modality)
        if isinstance(start := entry.get("start"), int) and isinstance(end := entry.get("end"), int)
        if entry.get("absolute", True)
    ]
    triples = [
        (stem, start) for stem, start, end, entry in groups if end == start + 3 and not entry.get("rotation_type")
    ]
    with suppress(ValueError):  # groups that overlap
        poses = set()
        for stem, start, end, entry in groups:
            if form := FORMS.get(str(entry.get("rotation_type"))):
                if form == "quat_wxyz" and names and "".join(name[-1:] for name in names[start:end]).lower() == "xyzw":
                    form = "quat_xyzw"
                positions = {place for other, place in triples if other == stem}
                pose = Pose(position=positions.pop() if len(positions) == 1 else None, rotation=start, form=form)
                if pose.rotation_places.stop == end:
                    poses.add(pose)
        return Meaning(poses=list(poses)).poses or None
    return None


def _entries_of(key: str, section: str, modality: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    return (pair for pair in modality.get(section, {}).items() if key_of(section, *pair) == key)
