"""Which elements and poses of a state those of an action are relative to, by the meanings of both."""

import re
from collections.abc import Sequence

from episodepipes.base.errors import DataError
from episodepipes.core.conversion import Conversion, Turn
from episodepipes.core.field import Field
from episodepipes.core.pose import Pose
from episodepipes.core.schema import Meaning, find_doubtful_order

_DECLARE = 'ep.declare("{}", poses=[ep.Pose(position=..., rotation=..., form=...)])'


def plan_conversion(field: Field, own: Meaning, size: int, other: Meaning, other_size: int) -> Conversion:
    """`own` and `size` are those of the field's key, without padding, and the others those of its `relative_to`."""
    key, anchor, poses = field.key, field.relative_to, own.poses or ()
    if own.mixed or other.mixed:
        raise DataError(
            f'"{key if own.mixed else anchor}" has steps that were scaled, padded or named in different ways, or were '
            "changed after normalize, so relative_to and rotation cannot allow for that. Join datasets with merge() or "
            "mix(), which keep their episodes apart, or put normalize after collate."
        )
    # Among robots that were conformed, some may have no rotation at all.
    if field.rotation and (own.unposed_rotations or not (poses or own.mask)):
        raise DataError(f'rotation= needs the form of each rotation in "{key}"; add {_DECLARE.format(key)}.')
    if any(max(pose.places) >= size for pose in poses):
        raise DataError(f'"{key}" has {size} numbers, which is too few for its poses {list(poses)}.')
    sources, frames = ({}, {}) if anchor is None else _pair(field, anchor, own, size, other, other_size)
    changed = [pose for pose in poses if field.rotation or pose in frames]
    turns = tuple(Turn(pose, field.rotation or pose.form, frames.get(pose)) for pose in changed)
    return Conversion(size, tuple(sources), tuple(sources.values()), turns)


def _pair(
    field: Field, anchor: str, own: Meaning, size: int, other: Meaning, other_size: int
) -> tuple[dict[int, int], dict[Pose, Pose]]:
    """The state's place for each place that is subtracted, and its pose for each pose that is turned."""
    key, absolute = field.key, list(field.absolute)
    if doubt := find_doubtful_order(key, own, other) or find_doubtful_order(anchor, other, own):
        raise DataError(doubt)
    if own.unit and other.unit and own.unit != other.unit:
        raise DataError(
            f'"{key}" is in {own.unit}, and "{anchor}" in {other.unit}. Convert one with derive(), or, if a unit is '
            f'wrong, add ep.declare("{anchor}", unit="{own.unit}").'
        )
    relative = set(range(size)) - {place % max(size, 1) for place in absolute}
    sources: dict[int, int] = {}
    frames = {}
    for pose in own.poses or ():
        parts = [part for part in (pose.position_places, pose.rotation_places) if relative.intersection(part)]
        if not all(map(relative.issuperset, parts)):
            raise DataError(f'absolute={absolute} has only some of the position or rotation of {pose} in "{key}".')
        if pose.rotation_places in parts or (parts and other.poses):
            frame = _find_frame(key, anchor, own, other, pose)
            if pose.rotation_places in parts:
                frames[pose] = frame
            if pose.position_places in parts:
                sources |= zip(pose.position_places, frame.position_places, strict=True)
            relative -= set(pose.places)
    places = sorted(relative)
    if own.names and other.names:
        found = _match_names(key, anchor, own.names, other.names, places)
    elif own.poses and other.poses:  # whose forms may differ in size
        mine, theirs = _list_unposed(own, size), _list_unposed(other, other_size + size)
        found = [theirs[mine.index(place)] for place in places]
    else:
        found = places
    if size and (not all(-size <= place < size for place in absolute) or max(found, default=-1) >= other_size):
        raise DataError(
            f'"{key}" has {size} numbers, and "{anchor}" has {other_size}; '
            f"absolute={absolute} must lie within the first, and cover what the second lacks."
        )
    for name, meaning, used in ((key, own, places), (anchor, other, found)):
        if turned := [place for place, one in zip(places, used, strict=True) if one in meaning.rotation_places]:
            raise DataError(
                f'"{name}" holds a rotation, which relative_to cannot subtract. Add {turned} to absolute=; or give '
                f"both keys their poses, as with {_DECLARE.format(name)}; or, to subtract them as plain numbers, add "
                f'ep.declare("{name}", rotations=[]).'
            )
    return sources | dict(zip(places, found, strict=True)), frames


def _list_unposed(meaning: Meaning, size: int) -> list[int]:
    return sorted(set(range(size)).difference(*(pose.places for pose in meaning.poses or ())))


def _find_frame(key: str, anchor: str, own: Meaning, other: Meaning, pose: Pose) -> Pose:
    """Poses are matched by the name of their first element if there is a choice, and otherwise in order."""
    poses, others = own.poses or (), other.poses or ()
    found = [others[poses.index(pose)]] if len(poses) == len(others) else []
    if own.names and other.names and len(poses) * len(others) > 1:
        (place,) = _match_names(key, anchor, own.names, other.names, [pose.places[0]])
        found = [one for one in others if place in one.places]
    if not found or (pose.position is not None and found[0].position is None):
        raise DataError(
            f'"{key}" has {pose}, and which pose of "{anchor}" it is relative to is not known. Give both as many '
            f"poses, in one order, with {_DECLARE.format(anchor)}, or add {list(pose.places)} to absolute=."
        )
    return found[0]


def _match_names(key: str, anchor: str, names: Sequence[str], others: Sequence[str], places: list[int]) -> list[int]:
    """Names match as they are, or without the words that all of a key's share, as "pan.goal" does with "pan.pos"."""
    if names[: len(others)] == others[: len(names)]:
        return places
    for own, other in ((names, others), (_find_stems(names), _find_stems(others)), (_find_stems(names), others)):
        if all(other.count(own[place]) == 1 for place in places):
            return [other.index(own[place]) for place in places]
    lacking = [names[place] for place in places if others.count(names[place]) != 1]
    raise DataError(
        f'"{anchor}" has the elements {list(others)}, so nothing to subtract from {lacking} of "{key}". List their '
        f'places in absolute=, or name both alike with ep.declare("{anchor}", names=[...]).'
    )


def _find_stems(names: Sequence[str]) -> list[str]:
    words = [re.findall(r"[^\W\d_]+|\d+", name.casefold()) for name in names]
    shared = set(words[0]).intersection(*words)
    return ["_".join(word for word in own if word not in shared) for own in words]
