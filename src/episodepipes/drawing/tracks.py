"""Sorting the entries of a batch or an episode into what is shown as frames, as curves and as words."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import MissingKeyError, quoted
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.episode import Episode, flattened
from episodepipes.core.pictures import channel_axis
from episodepipes.formats.lerobot.columns import Absent
from episodepipes.tensors.values import is_tensor

_LEAST_SIDE = 8
_MOST_CURVES = 6
_IS_MASK = re.compile(r"(^|[_/])(mask|real)($|_)")
_FIRST, _BOOKKEEPING = re.compile("rew|return|act"), re.compile(r"index$|^timestamp$|^is_(first|last)$|_id$|token")


class Track(NamedTuple):
    name: str
    steps: Any
    """Time-major: an array, or a column that is read only where it is shown."""
    real: Array


@dataclass
class Row:
    words: list[str]
    frames: list[Track] = field(default_factory=list)
    curves: list[Track] = field(default_factory=list)

    def add(self, name: str, steps: Any, real: Array) -> None:
        if steps.dtype.kind not in "biuf":
            self.words += [str(steps[0])] if len(steps.shape) == 1 and isinstance(steps[0], str) else []
        elif len(steps.shape) in (3, 4) and _looks_like_a_picture(steps.shape[1:]):
            self.frames.append(Track(name, steps, real))
        elif 0 not in steps.shape:
            self.curves.append(Track(name, steps, real))

    def abridged(self) -> "Row":
        """Rewards and actions first, and no bookkeeping."""
        curves = sorted(self.curves, key=lambda track: not _FIRST.search(track.name))
        self.curves = [track for track in curves if not _BOOKKEEPING.search(track.name)][:_MOST_CURVES]
        return self


def _looks_like_a_picture(shape: Sequence[int]) -> bool:
    """Small ones must have the channels of one, or a window of action chunks would pass."""
    sides = list(shape)
    channels = sides.pop(channel_axis(shape)) if len(shape) == 3 else 2
    usual = channels in (1, 3, 4) and min(sides) >= _LEAST_SIDE
    return usual or min(sides) >= 4 * _LEAST_SIDE or (channels % 3 == 0 and sides[0] == sides[1] > 3)


def of_episode(episode: Episode, keys: Sequence[str] | None) -> Row:
    row = Row([f"{episode.id or 'episode'}, {len(episode)} steps"])
    for key in (keys or episode) if len(episode) else ():
        if keys or not isinstance(episode[key], Absent):
            row.add(key, episode[key], np.ones(len(episode[key]), bool))
    texts = (key for key in ("instruction", "inst", "task") if key in episode.meta)
    row.words += [str(episode.meta[key]) for key in texts]
    return row if keys else row.abridged()


def of_batch(batch: Mapping[str, Any], keys: Sequence[str] | None, rows: int, time_first: bool) -> list[Row]:
    entries = dict(flattened(batch))
    if unknown := [key for key in keys or () if key not in entries]:
        raise MissingKeyError(f"The batch has no {quoted(unknown)}; it has {quoted(entries)}.")
    arrays = {key: _first_rows(value, rows, time_first and key != "segment_id") for key, value in entries.items()}
    arrays = {key: array for key, array in arrays.items() if array.ndim}
    masks = {key: array != 0 for key, array in arrays.items() if _IS_MASK.search(key)}
    shown = keys or [key for key in arrays if key not in masks and key not in ("segment_id", "source")]
    made = []
    for number in range(min(map(len, arrays.values()), default=0)):
        row = Row([f"row {number}"])
        if "segment_id" in arrays:
            row.words.append("episode {} from step {}".format(*arrays["segment_id"][number]))
        for key in shown:
            if np.ndim(values := arrays[key][number]) == 0:
                row.words.append(values if isinstance(values, str) else f"{key} = {values!s}")
            else:
                steps = _unstacked(values) if values.ndim == 3 and _looks_like_a_picture(values.shape) else values
                steps = steps.reshape(-1, *steps.shape[-3:]) if steps.ndim > 4 else steps
                row.add(key, steps, _real(key, values.shape, len(steps), {k: m[number] for k, m in masks.items()}))
        made.append(row if keys else row.abridged())
    return made


def _first_rows(value: Any, rows: int, time_first: bool) -> Array:
    values = value if is_tensor(value) or isinstance(value, np.ndarray) else np.array(value, object)
    values = values.swapaxes(0, 1) if time_first and values.ndim > 1 else values
    return as_array(values[:rows] if values.ndim else values)


def _unstacked(picture: Array) -> Array:
    """One picture, or a stack of them along its first axis, as steps."""
    if channel_axis(picture.shape) == -1:
        return picture[None]
    return picture.reshape(-1, 1 if len(picture) % 3 else 3, *picture.shape[1:])


def _real(key: str, shape: tuple[int, ...], length: int, masks: Mapping[str, Array]) -> Array:
    """A mask holds for a key if it is named after it or after none, and is as long, or one flag for the row."""
    real = np.ones(length, bool)
    for name, mask in masks.items():
        owner = _IS_MASK.sub("", name)
        if owner.rstrip("s") in ("", "padding", key.rstrip("s")):
            if not mask.ndim:
                real &= mask
            elif len(mask) == shape[0] and length % len(mask) == 0:
                real &= np.repeat(mask.reshape(len(mask), -1).any(1), length // len(mask))
    return real
