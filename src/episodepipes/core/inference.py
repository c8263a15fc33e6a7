"""The one place where a key's meaning is inferred from its name, shape and dtype."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np

from episodepipes.base.names import as_names, keys_named
from episodepipes.core.arrays import Layout
from episodepipes.core.schema import Kind, Meaning, Role, Schema

_OBSERVATIONS = ("observation", "observations", "obs", "state", "states")
USUAL_NAMES: Mapping[Role, tuple[str, ...]] = {
    "observation": _OBSERVATIONS,
    "next": tuple(f"next_{name}" for name in _OBSERVATIONS),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews", "next/reward"),
    "discount": ("discount", "discounts"),
    "first": ("episode_starts", "episode_start", "is_first"),
    "terminal": (
        *("terminals", "terminal", "terminated", "terminateds", "terminations", "termination"),
        *("is_terminal", "is_terminals", "is_terminated", "terminal_flag"),
    ),
    "last": (
        *("dones", "done", "is_done", "dones_float", "next/done", "episode_done", "episode_end", "end_of_episode"),
        *("is_last", "episode_ends", "done_flag", "done_flags"),
    ),
    "truncated": (
        *("timeouts", "timeout", "is_timeout", "truncated", "truncateds", "truncations", "truncation", "is_truncated"),
        "TimeLimit.truncated",
    ),
    "continues": ("not_done", "not_dones", "nonterminal", "nonterminals"),
    "success": ("success", "is_success"),
}
"""The names under which datasets keep the keys of each role. `keys_named` finds them in any spelling."""

RAISED_FLAGS: tuple[Role, ...] = ("first", "terminal", "last", "truncated", "success")
"""The roles of flags that are false but for an event."""

_TASKS = ("task", "tasks", "instruction", "inst", "language_instruction", "natural_language_instruction", "txt")
_SHORT_FLAGS: Mapping[str, Role] = {"end": "last", "trunc": "truncated"}  # DIAMOND's; too vague to cut a file by
_PICTURE_WORDS = {"image", "images", "img", "imgs", "rgb", "pixels", "camera", "cam", "frame", "frames", "video", "pov"}
_DEPTH_WORDS = {"depth", "depths", "disparity"}
_VECTOR_WORDS = {"state", "states", "qpos", "qvel", "joint", "joints", "proprio", "points", "keypoints", "tokens"}
_QUATERNION_WORDS = {"quat", "quats", "quaternion", "quaternions", "xquat", "wxyz", "xyzw"}
_ROTATION_WORDS = {"rot", "rotation", "rotations", "orientation", "ori", "orn", "rotvec", "rotmat", "euler", "rpy"}
_RATE_WORDS = {"vel", "velocity", "velocities", "speed", "rate", "acc", "acceleration", "delta", "error", "covariance"}
Quantity = Literal["time", "count", "force", "rate", "command", "gripper"]
_TIME = re.compile(
    r"(.*[./])?(t|time|(.*[\W_])?(ts|times|(time_?)?stamps?))([\W_]+(s|sec|ms|us|ns)\W?)?", re.IGNORECASE
)
_QUANTITY_WORDS: Mapping[Quantity, set[str]] = {
    "count": {"index", "idx", "id", "ids", "seq", "step", "timestep", "time", "timestamp", "stamp", "tokens", "mask"},
    "force": {"force", "forces", "torque", "torques", "wrench", "effort", "efforts", "contact", "contacts", "tactile"},
    "command": {"cmd", "command", "commands", "commanded", "target", "desired", "goal", "leader"},
    "rate": _RATE_WORDS | {"qvel", "velp", "velr", "twist", "accel", "gyro", "imu"},
    "gripper": {"gripper", "grip", "grasp", "suction"},
}
_MOST_CELLS = 1024  # of an array that is too small to pass for a picture on its shape alone
_LEAST_SIDE = 16
_MOST_CHANNELS = 12  # of four stacked frames


@lru_cache(4096)  # stages ask for each episode, and a dataset's episodes have the same keys
def infer(key: str, declared: Meaning, layout: Layout | None = None) -> Meaning:
    """The declared meaning, with what it leaves open inferred. Without a `layout`, only the role is inferred.

    A renamed key is also known by its stored name. The kind stays None for a large array that may be a picture or not.

    >>> infer("next.done", Meaning(), Layout((), np.dtype(bool)))
    Meaning(kind='flag', role='last')
    """
    role = declared.role or _infer_role(key) or _infer_role(declared.stored_as or "")
    if layout is None:
        return replace(declared, role=role)
    words = _split_words(key) | _split_words(declared.stored_as or "")
    meaning = replace(declared, role=role, kind=declared.kind or _infer_kind(words, role, layout, declared))
    if meaning.kind == "text" and declared.role is None and keys_named(_TASKS, re.split(r"[./]", key)[-1:]):
        meaning = replace(meaning, role="task")
    shape = layout.shape
    spare = (shape[-1] if shape else 1) - len(meaning.names or ())
    if spare < 0 or (spare and meaning.mask is None):
        meaning = replace(meaning, names=None)
    if not meaning.is_image or len(shape) < 3:
        meaning = replace(meaning, channels=None)
    elif meaning.channels is None:
        meaning = replace(meaning, channels="last" if channel_axis(shape) == -1 else "first")
    if meaning.kind == "vector" and meaning.rotations is None and shape and layout.dtype.kind == "f":
        hints = set() if meaning.poses else words  # which would guess at the places that a pose gives
        meaning = replace(meaning, rotations=_infer_rotations(hints, meaning.names or (), shape) or None)
    return replace(meaning, rotations=meaning.rotation_places) if meaning.poses else meaning


def infer_quantity(name: str) -> Quantity | None:
    """What a key or an element measures, if its name says that it is no plain position. A "count" is bookkeeping.

    >>> infer_quantity("header/stamp"), infer_quantity("wrist_force"), infer_quantity("qpos")
    ('time', 'force', None)
    """
    if _TIME.fullmatch(name):
        return "time"
    words = _split_words(name)
    return next((quantity for quantity, known in _QUANTITY_WORDS.items() if words & known), None)


def keys_with_role(schema: Schema, keys: Collection[str], *roles: Role) -> list[str]:
    """The keys that have one of these roles. No file is opened."""
    return [key for key in keys if infer(key, schema[key]).role in roles]


def declare_roles(schema: Schema, role: Role, keys: str | Sequence[str] | None) -> Schema:
    """The schema in which those of the keys that have no role have this one."""
    listed = as_names(keys)
    return schema.amend({key: Meaning(role=role) for key in listed if infer(key, schema[key]).role is None})


def next_keys(schema: Schema, keys: Collection[str]) -> Mapping[str, str]:
    """For each key whose next values another holds, as "next_obs" does for "obs": that other, or "" if it is lost."""
    return _pair_next_keys(schema, tuple(keys))


@lru_cache(1024)
def _pair_next_keys(schema: Schema, keys: tuple[str, ...]) -> Mapping[str, str]:
    pairs = {key: following for key in keys if (following := schema[key].following) is not None}
    for following in keys:
        bare = re.sub(r"(?<![a-z])next[\W_]?|[\W_]next$", "", following, count=1, flags=re.IGNORECASE)
        same_step = _infer_role(bare) in ("reward", "continues", *RAISED_FLAGS)  # as LeRobot's "next.done" is
        if bare != following and not same_step and schema[following].role in (None, "next"):
            for key in keys_named([bare], keys)[:1]:
                replaced = schema[key].stored_as == ""
                if replaced and schema[following].stored_as == "":  # as a function has changed both
                    pairs[key] = pairs.get(key) or following
                pairs.setdefault(key, "" if replaced else following)
    return {key: following if following in keys else "" for key, following in pairs.items()}


def rename_in_schema(schema: Schema, keys: Collection[str], names: Mapping[str, str]) -> Schema:
    """`Schema.rename` for an episode with these keys, which first declares the pairs that only their names show."""
    if pairs := next_keys(schema, keys):
        schema = schema.amend({key: Meaning(following=following) for key, following in pairs.items()})
    return schema.rename(names)


def _infer_role(key: str) -> Role | None:
    parts = re.split(r"[./]", key)
    for role, names in USUAL_NAMES.items():
        if keys_named(names, [key]):
            return role
    for role in ("observation", "next", "action"):  # a group gives its role to its members
        if keys_named(USUAL_NAMES[role], [parts[0], "/".join(parts[:2])]):
            return role
    for role in RAISED_FLAGS:
        if keys_named(USUAL_NAMES[role], parts[-1:]):
            return role
    return _SHORT_FLAGS.get(key.casefold())


def _split_words(name: str) -> set[str]:
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _infer_kind(words: set[str], role: Role | None, layout: Layout, declared: Meaning) -> Kind | None:
    shape, dtype = layout
    if dtype.kind in "OUS":
        return "text"
    if declared.texts is not None:
        return "index"
    if math.prod(shape) == 1 and (dtype.kind == "b" or role in ("continues", *RAISED_FLAGS)):
        return "flag"
    if len(shape) < 2 or role == "action" or declared.names:
        return "vector"
    large = math.prod(shape) > _MOST_CELLS
    if words & _DEPTH_WORDS and (len(shape) == 2 or (len(shape) == 3 and shape[channel_axis(shape)] != 3)):
        return "depth"
    if declared.channels or declared.pixels:
        return "picture"
    if len(shape) == 3 and (dtype == np.uint8 or words & (_PICTURE_WORDS | _DEPTH_WORDS)):
        return "picture"
    if large and (dtype == np.uint8 or (words & _PICTURE_WORDS and min(shape[-2:]) >= _LEAST_SIDE)):
        return "picture"
    if (
        len(shape) == 3
        and shape[channel_axis(shape)] in (1, 3, 4)
        and sorted(shape)[1] >= _LEAST_SIDE
        and not words & _VECTOR_WORDS
    ):
        return "picture"
    return "vector" if not large or words & _VECTOR_WORDS or sorted(shape)[-2] < _LEAST_SIDE else None


def _infer_rotations(words: set[str], names: Sequence[str], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The places on the last axis that make up rotations. One angle, as of a joint, is no rotation in this sense."""
    size = shape[-1]
    if words & _RATE_WORDS:
        return ()
    if places := _find_named_rotations(names):
        return places
    if words & _QUATERNION_WORDS and size != 7:
        return tuple(range(size))
    if words & ({"pose", "poses"} | _QUATERNION_WORDS) and not words & {"joint", "joints"} and not names:
        return {(6,): (3, 4, 5), (7,): (3, 4, 5, 6), (4, 4): (0, 1, 2, 3)}.get(shape, ())
    if (words & _ROTATION_WORDS or {"axis", "angle"} <= words) and size in (3, 4, 6, 9):
        return tuple(range(size))
    return ()


def _find_named_rotations(names: Sequence[str]) -> tuple[int, ...]:
    """Three or more neighbours that are named like the parts of a rotation."""
    part = re.compile(r"(.*[\W_])?([qr][\W_]?[wxyz])|((ee|eef|tcp|left|right)[\W_])*(roll|pitch|yaw)", re.IGNORECASE)
    marks = ""
    for name in names:
        words = _split_words(name)
        named = part.fullmatch(name) or words & (_QUATERNION_WORDS | _ROTATION_WORDS) or {"axis", "angle"} <= words
        marks += "r" if named and not words & _RATE_WORDS else " "
    return tuple(place for run in re.finditer("r{3,}", marks) for place in range(*run.span()))


def infer_channels(shape: Sequence[int], step_axes: int | None) -> Literal["first", "last"] | None:
    """Where a batch of pictures has its channels. Long windows of frames with no such axis can leave that in doubt."""
    if step_axes == 2 or channel_axis(shape) == -3:
        return "first"
    has_time_and_channels = step_axes == 3 or len(shape) > 4
    return "last" if shape[-1] <= _MOST_CHANNELS or (has_time_and_channels and shape[-3] == shape[-2]) else None


def channel_axis(shape: Sequence[int], channels: str | None = None) -> int:
    """-1 for `[..., H, W, C]` and -3 for `[..., C, H, W]`: as `channels` says, or by the shorter axis, or a square."""
    if channels is not None:
        return -3 if channels == "first" else -1
    return -3 if shape[-1] > shape[-3] or shape[-1] == shape[-2] > 4 else -1
