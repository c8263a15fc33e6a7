"""From the fields of messages to keys: vectors and times are put together, and transforms are told apart by frame."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from episodepipes.extending import Array, Ints, count_nanoseconds

H = TypeVar("H", bound=Hashable)

Tree = Any
"""Some messages of one layout: dicts and lists, whose leaves are arrays with a row for each message."""
Fields = dict[str, Array]

MOST_FIELDS = 2**18
"""In one message or type. A list of numbers counts as one."""
_VECTORS = {frozenset("xyz"): "xyz", frozenset("xyzw"): "xyzw"}
_PARTS_OF_TIME = [("sec", "nanosec"), ("sec", "nsec"), ("secs", "nsecs"), ("seconds", "nanos")]
_TIMES = {frozenset(names): names for names in _PARTS_OF_TIME}
_PARTS_OF_POSE = [("position", "orientation"), ("translation", "rotation")]
TRANSFORMS = ("TFMessage", "tfMessage", "FrameTransform", "FrameTransforms")
_WRAPPING = re.compile(r"^(transforms(/|$))?(transform(/|$))?")
_STAMPS = ("header/stamp", "timestamp", "stamp")
_NAMES = ("name", "joint_names", "joints/name")
_OF_JOINTS = {"position", "velocity", "effort", "acceleration", "positions", "velocities", "accelerations"}


class Batch(NamedTuple):
    """Some messages of one stream and one layout."""

    stream: str
    """The child frame of transforms, and otherwise empty."""
    rows: Ints
    """Their places in the topic."""
    stamps: Ints
    """Their times of capture, or zeros."""
    fields: Fields
    vectors: Mapping[str, str]
    """The keys that were put together, each with "xyz", "xyzw" or "pose"."""
    joints: tuple[str, ...] = ()
    parent: str = ""
    """The frame in which transforms are given."""
    counts: Ints | int = 0
    """The sequence numbers in ROS 1's headers."""


def group_places(labels: Iterable[H]) -> dict[H, Ints]:
    """The places at which each label stands."""
    places = defaultdict(list)
    for place, label in enumerate(labels):
        places[label].append(place)
    return {label: np.array(found, np.int64) for label, found in places.items()}


def join_path(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _flatten(tree: Tree, count: int, path: str, vectors: dict[str, str]) -> Fields:
    """The leaves of `count` messages by their paths. Those that are put together are noted in `vectors`."""
    if isinstance(tree, np.ndarray):
        return {path: tree}
    if isinstance(tree, list):
        return _flatten_list(tree, count, path, vectors)
    names = frozenset(tree)
    if (names in _VECTORS or names in _TIMES) and all(map(_is_number, tree.values())):
        if names in _TIMES:
            seconds, rest = (tree[name].astype(np.int64) for name in _TIMES[names])
            return {path: (seconds * 10**9 + rest).view("m8[ns]")}
        vectors[path] = _VECTORS[names]
        return {path: np.stack([tree[axis] for axis in vectors[path]], -1)}
    fields: Fields = {}
    for name, inner in tree.items():
        fields |= _flatten(inner, count, f"{path}/{name}" if path else name, vectors)
    for parts in filter(names.issuperset, _PARTS_OF_POSE):
        keys = [join_path(path, part) for part in parts]
        if [vectors.get(key) for key in keys] == ["xyz", "xyzw"] and all(isinstance(tree[one], dict) for one in parts):
            fields[path], vectors[path] = np.concatenate([fields[key] for key in keys], -1), "pose"
    return fields


def _is_number(leaf: Tree) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim == 1 and leaf.dtype.kind in "iuf"


def _flatten_list(items: list[Tree], count: int, path: str, vectors: dict[str, str]) -> Fields:
    """A list adds an axis, or is put end to end if its items differ in shape. An empty one stands for all below it."""
    leaves = defaultdict(list)
    for item in items:
        for key, leaf in _flatten(item, count, path, vectors).items():
            leaves[key].append(leaf)
    fields = {} if leaves else {path: np.empty((count, 0))}
    for key, each in leaves.items():
        if len(each) == len(items) and len({leaf.shape for leaf in each}) == 1:
            fields[key] = np.stack(each, 1)
        else:
            fields[key] = np.concatenate([leaf.reshape(count, leaf.size // count) for leaf in each], 1)
    return fields


def find_field(fields: Fields, key: str) -> Array | None:
    """A key's values, which are empty if they lie in an empty list, and None if these messages lack the key."""
    if key in fields:
        return fields[key]
    return next((leaf for path, leaf in fields.items() if not leaf.size and key.startswith(f"{path}/")), None)


def is_of_joints(key: str, values: Array) -> bool:
    """Whether a field of a message that names joints has one of them in each place of its last axis."""
    named = key.rpartition("/")[2] in _OF_JOINTS and values.dtype.kind == "f"
    return named and values.ndim == (3 if key.startswith("points/") else 2)


def make_batches(kind: str, rows: Ints, tree: Tree) -> Iterator[Batch]:
    """Flatten messages of the type `kind`, and sort them by the frames or the joints that they name."""
    vectors: dict[str, str] = {}
    fields = _flatten(tree, len(rows), "", vectors)
    if kind.endswith(TRANSFORMS):
        yield from _split_frames(rows, fields, vectors)
    elif (names := _find_joint_names(fields)) is not None:
        for joints, places in group_places(map(tuple, fields[names].tolist())).items():
            chosen = {key: leaf[places] for key, leaf in fields.items() if key != names}
            yield _make_batch("", rows[places], chosen, vectors)._replace(joints=joints)
    else:
        yield _make_batch("", rows, fields, vectors)


def _find_joint_names(fields: Fields) -> str | None:
    names = next(
        (key for key in _NAMES if key in fields and fields[key].ndim == 2 and fields[key].dtype == object), None
    )
    return names if names and any(is_of_joints(key, leaf) for key, leaf in fields.items()) else None


def _split_frames(rows: Ints, fields: Fields, vectors: dict[str, str]) -> Iterator[Batch]:
    """A message has one transform, or a list of them."""
    if "transforms/child_frame_id" in fields:
        rows = rows.repeat(fields["transforms/child_frame_id"].shape[1])
        fields = {key: leaf.reshape(len(rows), *leaf.shape[2:]) for key, leaf in fields.items()}
    fields = {_WRAPPING.sub("", key): leaf for key, leaf in fields.items()}
    vectors = {_WRAPPING.sub("", key): axes for key, axes in vectors.items()}
    children = fields.pop("child_frame_id", ())
    parents = fields.get("header/frame_id", fields.get("parent_frame_id", children))
    for (child, parent), places in group_places(zip(children, parents, strict=False)).items():
        batch = _make_batch(str(child).strip("/"), rows[places], {key: fields[key][places] for key in fields}, vectors)
        yield batch._replace(parent=str(parent).strip("/"))


def _make_batch(stream: str, rows: Ints, fields: Fields, vectors: dict[str, str]) -> Batch:
    """The time of capture and the rest of a header are no keys. Other times are in nanoseconds."""
    times = [key for key, leaf in fields.items() if leaf.dtype.kind == "m"]
    stamp = next((key for key in _STAMPS if key in times and fields[key].ndim == 1), None)
    kept = {
        key: leaf.view(np.int64) if key in times else leaf
        for key, leaf in fields.items()
        if key not in (stamp, "header/seq", "header/frame_id")
    }
    stamps = _read_dates(fields, len(rows)) if stamp is None else fields[stamp].view(np.int64)
    return Batch(stream, rows, stamps, kept, vectors, counts=fields.get("header/seq", 0))


def _read_dates(fields: Fields, count: int) -> Ints:
    """A stamp that is a plain number, in whichever unit makes it a date from 2001 to 2096; or else zero."""
    stamps = np.zeros(count, np.int64)
    for numbers in (fields[key] for key in _STAMPS if key in fields and fields[key].itemsize == 8):
        for unit in (1, 10**3, 10**6, 10**9) if _is_number(numbers) else ():
            dates = numbers[found := (numbers >= 10**18 // unit) & (numbers < 4 * 10**18 // unit)]
            stamps[found] = count_nanoseconds(dates, unit)
    return stamps
