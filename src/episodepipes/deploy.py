"""A trained policy on its robot, from the file of `save_deployment`. This module needs NumPy alone."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from episodepipes.base.errors import DataError, MissingKeyError, quoted
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.conversion import Conversion
from episodepipes.core.nesting import flattened, nest_entries

__all__ = ["Deployment"]

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class DeployedEntry:
    """How one entry of a batch was made from the robot's `key`. The first attributes are those of its `Field`."""

    key: str
    offsets: int | Sequence[int]
    pad: str
    stack: bool
    mask: str | None
    relative_to: str | None
    dtype: str
    shape: Sequence[int]
    """Of one step in the batch, padding included."""
    needed: bool = False
    """Whether every observation must have the key."""
    constant: Any = None
    """The value of a mask, or of a key that this robot lacks."""
    names: Sequence[str] | None = None
    state_names: Sequence[str] | None = None
    order: Sequence[int] | None = None
    """Which of the robot's elements comes at each place, if `merge` has moved them."""
    state_order: Sequence[int] | None = None
    robot_shape: Sequence[int] = ()
    state_shape: Sequence[int] = ()
    windows: bool = False
    """Whether a row of the batch has an axis of time."""
    conversion: Conversion | None = None
    picture: Sequence[Sequence[Any]] | None = None
    """What is done to a picture: names in `_PICTURE_STEPS`, with their arguments."""
    before: Sequence[Any] = (0, 1)
    """The centre and spread from before `collate`, which leave a step that lies outside the episode at 0."""
    after: Sequence[Any] = (0, 1)
    masks_outside: bool = False
    """Whether such a step is 0 after the second scale too."""


class Deployment:
    """What a pipe did to one robot's values, in both directions. `path` is the file of `save_deployment`.

    An observation has the keys that the fields read, nested or not, in the robot's own units and order and without
    padding. Each is the present step, or the recent ones along a further axis, oldest first. Pictures are `[H, W, C]`.

    `fps` is the rate of the steps, if the episodes had one, and `names` has the order of each key's elements.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            plain = json.loads(Path(path).read_bytes())
            if (version := plain["version"]) == VERSION:
                self._entries = {name: _parse_entry(entry) for name, entry in plain["entries"].items()}
                self.fps: float | None = plain["fps"]
                self._nested = plain.get("nested", False)
                self.names = {one.relative_to: one.state_names for one in self._entries.values() if one.state_names}
                self.names |= {one.key: one.names for one in self._entries.values() if one.names}
                return
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(f"{path}: is not what save_deployment writes, or is damaged ({error!r}).") from error
        raise DataError(f"{path}: has version {version!r}, and this release reads {VERSION}; upgrade episodepipes.")

    def to_policy(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """The present step as a row: each entry that reads no later step, but for actions that are not given."""
        row: dict[str, Any] = {}
        observation = dict(flattened(observation))
        read = [one for one in self._entries.values() if np.min(one.offsets) < 0 and one.key in observation]
        count = max(
            (len(_read_steps(observation, one.key, one.robot_shape, bool(one.picture))) for one in read), default=1
        )
        for name, entry in self._entries.items():
            given = entry.needed or entry.key in observation or entry.constant is not None
            if given and np.max(entry.offsets) <= 0:
                row[name], inside = _make_input(entry, observation, count)
                row |= {entry.mask: inside} if entry.mask else {}
        return nest_entries(row) if self._nested else row

    def to_robot(self, name: str, output: ArrayLike, observation: Mapping[str, Any] | None = None) -> Array:
        """A policy's `output` for the entry `name`, or its first few steps, as the robot's values in float64.

        Relative values need the `observation` from which they were predicted.
        """
        entry, values = self._entries.get(name), as_array(output).astype(np.float64)
        if entry is None or entry.picture is not None or entry.constant is not None:
            raise MissingKeyError(
                f'"{name}" is no entry of the robot\'s numbers; the file has {quoted(self._entries)}.'
            )
        if entry.stack:
            values = values.reshape(-1, *entry.shape)
        axes, real = len(entry.shape), _find_real_shape(entry)
        lead, (centre, spread) = values.shape[: values.ndim - axes], map(np.asarray, entry.after)
        if values.shape[len(lead) :] not in (tuple(entry.shape), real) or (
            centre.ndim > axes and lead[-1:] > centre.shape[:1]
        ):
            raise DataError(
                f'"{name}" has up to {np.size(entry.offsets)} steps of {entry.shape}, not {list(values.shape)}.'
            )
        if centre.ndim > axes:  # each offset has its own
            centre, spread = (terms[: lead[-1]] if lead else terms[0] for terms in (centre, spread))
        cut: Any = (..., *map(slice, real))
        values = (values[cut] * spread + centre) * entry.before[1] + entry.before[0]
        if entry.conversion is not None:
            rows = math.prod(lead[: max(len(lead) - entry.windows - np.ndim(entry.offsets), 0)])
            states = _read_states(entry, dict(flattened(observation or {})))
            if rows > 1 and len(states) > 1:
                raise DataError(
                    f'"{name}" has {rows} rows, and "{entry.relative_to}" is taken for the recent steps of one robot. '
                    "Give each row with its own observation."
                )
            values = _check_finite(name, entry.conversion.inverse(values, states[-1]))
        return np.asarray(values[..., np.argsort(entry.order)] if entry.order else values)


def _parse_entry(plain: Mapping[str, Any]) -> DeployedEntry:
    conversion = plain["conversion"] and Conversion.of_plain(plain["conversion"])
    scales = {name: [np.array(terms, np.float64) for terms in plain[name]] for name in ("before", "after")}
    return DeployedEntry(**{**plain, **scales, "conversion": conversion})


def _find_real_shape(entry: DeployedEntry) -> tuple[int, ...]:
    """That of a step in the batch, without its padding."""
    return (entry.conversion.move(entry.conversion.size),) if entry.conversion else tuple(entry.robot_shape)


def _make_input(entry: DeployedEntry, observation: Mapping[str, Any], count: int) -> tuple[Any, Any]:
    """The entry's value, and which of its offsets the observation reaches. A constant has `count` steps."""
    if entry.dtype == "text":
        return _look_up(observation, entry.key), np.True_
    if entry.constant is not None:
        steps = np.broadcast_to(entry.constant, (count, *entry.shape))
    else:
        steps = _read_steps(observation, entry.key, entry.robot_shape, entry.picture is not None)
        steps = steps[..., entry.order] if entry.order else steps
    places = len(steps) - 1 + np.atleast_1d(entry.offsets)
    values = steps[np.maximum(places, 0)]
    if entry.conversion is not None:
        values = _check_finite(entry.key, entry.conversion.forward(values, _read_states(entry, observation)[-1]))
    for step, *arguments in entry.picture or ():
        values = _PICTURE_STEPS[step](values, *arguments)
    kept = ((places >= 0) | (entry.pad == "edge")).reshape(-1, *[1] * len(entry.shape))
    if np.dtype(entry.dtype).kind == "f":
        values = (np.where(kept, (values - entry.before[0]) / entry.before[1], 0) - entry.after[0]) / entry.after[1]
    else:
        values = values * kept
    padded = np.zeros((len(values), *entry.shape), entry.dtype)
    padded[:, *map(slice, values.shape[1:])] = values * kept if entry.masks_outside else values
    if isinstance(entry.offsets, int):
        return padded[0], places[0] >= 0
    return padded.reshape(-1, *entry.shape[1:]) if entry.stack else padded, places >= 0


def _look_up(observation: Mapping[str, Any], key: str) -> Any:
    if key not in observation:
        raise MissingKeyError(f'The observation needs "{key}", and has {quoted(observation)}.')
    return observation[key]


def _read_steps(observation: Mapping[str, Any], key: str, shape: Sequence[int], any_size: bool = False) -> Array:
    """A key's recent steps, along a first axis."""
    values = as_array(_look_up(observation, key))
    steps = values.reshape(1, *(values.shape or [1] * len(shape))) if values.ndim <= len(shape) else values
    skipped = 2 if any_size else 0
    if steps.ndim != len(shape) + 1 or steps.shape[1 + skipped :] != tuple(shape[skipped:]) or not len(steps):
        raise DataError(f'A step of "{key}" is {list(shape)}, and the observation has {list(values.shape)}.')
    return steps


def _read_states(entry: DeployedEntry, observation: Mapping[str, Any]) -> Any:
    """The recent steps of the key that the entry is relative to, or else a single None."""
    if entry.relative_to is None:
        return [None]
    states = _read_steps(observation, entry.relative_to, entry.state_shape)
    return states[..., entry.state_order] if entry.state_order else states


def _check_finite(name: str, values: Array) -> Array:
    if not np.isfinite(values).all():
        raise DataError(f'"{name}" or its state is not finite, or has a rotation that is all zeros.')
    return values


def _expect(pictures: Array, size: Sequence[int] | None, of_bytes: bool) -> Array:
    if (size and pictures.shape[1:3] != tuple(size)) or (of_bytes and pictures.dtype != np.uint8):
        wanted = f"{'uint8' if of_bytes else 'numbers'} of {size or 'any size'}"
        raise DataError(f"A picture must be {wanted}, not {pictures.dtype} of {list(pictures.shape[1:3])}.")
    return pictures


def _resize(pictures: Array, height: int, width: int, proportional: bool = False) -> Array:
    """Bilinear and antialiased, as torch's is. Bytes may differ from its by 1."""
    own, room = np.array(pictures.shape[1:3]), np.array([height, width])
    sizes = np.maximum(np.round(own * (room / own).min()), 1).astype(int) if proportional else room
    resized = pictures.astype(np.float32)
    for axis, old, new, whole in zip((1, 2), own, sizes, room, strict=True):
        distances = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new)
        weights, first = np.maximum(1 - distances / max(old / new, 1), 0), (whole - new) // 2
        weights = np.pad(weights / weights.sum(1, keepdims=True), [(first, whole - new - first), (0, 0)])
        resized = np.moveaxis(np.tensordot(weights.astype(np.float32), resized, (1, axis)), 0, axis)
    return resized if pictures.dtype.kind == "f" else resized.round().astype(pictures.dtype)


_PICTURE_STEPS: Mapping[str, Any] = {
    "expect": _expect,
    "resize": _resize,
    "scale": lambda pictures, centre, spread: (pictures - np.float32(centre)) / np.float32(spread),
    "flip": lambda pictures: pictures[..., ::-1],
    "channels_first": lambda pictures: np.moveaxis(pictures, -1, 1),
}
