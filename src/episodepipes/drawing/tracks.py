"""Sorting the entries of a batch or an episode into what is shown as frames, as curves and as words."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import MissingKeyError, quoted
from episodepipes.core.arrays import Array, Layout, as_array
from episodepipes.core.episode import Episode
from episodepipes.core.inference import channel_axis, infer, infer_quantity
from episodepipes.core.nesting import flattened
from episodepipes.core.origins import Origin, origin_of
from episodepipes.core.schema import Meaning
from episodepipes.core.segment_ids import widen_ids
from episodepipes.core.streams import SeenStream, list_streams
from episodepipes.formats.lerobot.columns import is_absent
from episodepipes.quality.findings import Finding
from episodepipes.tensors.values import is_tensor

_MOST_CURVES = 6
_TEXT = Layout((), np.dtype(object))  # which meta is taken for, as its own layout may cost reading it
_IS_MASK = re.compile(r"(^|[_/])(mask|real)($|_)")
_BOOKKEEPING = re.compile(r"index$|^is_(first|last)$|_id$|token")


class Track(NamedTuple):
    """One key over time. `real` is false on its padding."""

    name: str
    steps: Any
    """Time-major: an array, or a column that is read only where it is shown."""
    real: Array
    meaning: Meaning


@dataclass
class Row:
    """What is shown of one episode, or of one row of a batch."""

    words: list[str]
    frames: list[Track] = field(default_factory=list)
    curves: list[Track] = field(default_factory=list)
    streams: Mapping[str, SeenStream] = field(default_factory=dict)
    findings: Sequence[Finding] = ()

    def add(self, name: str, steps: Any, real: Array, meaning: Meaning) -> None:
        if steps.dtype.kind not in "biuf":
            if len(steps.shape) == 1 and isinstance(words := steps[int(real.argmax())], str):
                self.words.append(str(words))
        elif len(steps.shape) in (3, 4) and _shows_as_frames(meaning):
            self.frames.append(Track(name, steps, real, meaning))
        elif 0 not in steps.shape:
            self.curves.append(Track(name, steps, real, meaning))

    def abridge(self) -> "Row":
        """Keep a few curves: rewards and actions first, and no bookkeeping. Those with a finding stay."""
        marked = {finding.key for finding in self.findings}
        curves = sorted(self.curves, key=lambda track: track.meaning.role not in ("reward", "action"))
        names = [track.name for track in curves if infer_quantity(track.name) != "time"]
        usual = [name for name in names if not _BOOKKEEPING.search(name)][:_MOST_CURVES]
        self.curves = [track for track in curves if track.name in usual or track.name in marked]
        return self


def _shows_as_frames(meaning: Meaning) -> bool:
    """A large array of unknown kind says more as a picture than as a thousand curves."""
    return meaning.is_image or meaning.kind is None


def _find_meaning(origin: Origin, row: Array) -> Meaning:
    """The meaning of an entry, of which this is one row. One of unknown origin is judged by its last three axes."""
    declared = Meaning(kind=origin.kind, channels=origin.channels, pixels=origin.pixels)
    axes = (3 if row.ndim > 2 else 1) if origin.step_axes is None else origin.step_axes
    return infer(origin.key, declared, Layout(row.shape[row.ndim - axes :], row.dtype))


def sort_episode(episode: Episode, keys: Sequence[str] | None, findings: Sequence[Finding] = ()) -> Row:
    row = Row([f"{episode.id or 'episode'}, {len(episode)} steps"], streams=list_streams(episode), findings=findings)
    for key in keys or episode:
        if len(episode) and (keys or not is_absent(episode[key])):
            row.add(key, episode[key], episode.fresh(key), episode.meaning(key))
    tasks = [episode.meta[key] for key in episode.meta if infer(key, episode.schema[key], _TEXT).role == "task"]
    row.words += [str(task) for task in tasks if not isinstance(task, list)]  # LeRobot's list repeats its steps' tasks
    return row if keys else row.abridge()


def sort_batch(batch: Mapping[str, Any], keys: Sequence[str] | None, rows: int, time_first: bool) -> list[Row]:
    entries = dict(flattened(batch))
    if unknown := [key for key in keys or () if key not in entries]:
        raise MissingKeyError(f"The batch has no {quoted(unknown)}; it has {quoted(entries)}.")
    arrays = {
        key: _first_rows(value, rows, time_first and not (key == "segment_id" and value.ndim == 2))
        for key, value in entries.items()
    }
    arrays = {key: array for key, array in arrays.items() if array.ndim}
    masks = {key: array != 0 for key, array in arrays.items() if _IS_MASK.search(key)}
    shown = keys or [key for key in arrays if key not in masks and key not in ("segment_id", "source")]
    made = []
    for number in range(min(map(len, arrays.values()), default=0)):
        row = Row([f"row {number}"])
        if "segment_id" in arrays:
            first, *_ = np.atleast_2d(widen_ids(arrays["segment_id"][number]))  # a packed row has one for each step
            row.words.append("episode {} from step {}".format(*first))
        for key in shown:
            if np.ndim(values := arrays[key][number]) == 0:
                row.words.append(values if isinstance(values, str) else f"{key} = {values!s}")
            else:
                origin = origin_of(key, entries[key])
                meaning = _find_meaning(origin, values)
                steps = _as_frames(values, origin) if _shows_as_frames(meaning) else values
                real = _mark_real(key, values.shape, len(steps), {name: mask[number] for name, mask in masks.items()})
                row.add(key, steps, real, meaning)
        made.append(row if keys else row.abridge())
    return made


def _first_rows(value: Any, rows: int, time_first: bool) -> Array:
    values = value if is_tensor(value) or isinstance(value, np.ndarray) else np.array(value, object)
    values = values.swapaxes(0, 1) if time_first and values.ndim > 1 else values
    return as_array(values[:rows] if values.ndim else values)


def _as_frames(row: Array, origin: Origin) -> Array:
    """A row's pictures as steps. A lone picture may be a stack of them along its first axis."""
    if origin.step_axes == 2:
        return row.reshape(-1, *row.shape[-2:])
    if row.ndim != 3 or channel_axis(row.shape, origin.channels) == -1:
        return row.reshape(-1, *row.shape[-3:])
    return row.reshape(-1, 1 if len(row) % 3 else 3, *row.shape[1:])


def _mark_real(key: str, shape: tuple[int, ...], length: int, masks: Mapping[str, Array]) -> Array:
    """Mark a key's real steps. A mask applies if named after the key or after none, and as long, or one flag."""
    real = np.ones(length, bool)
    for name, mask in masks.items():
        owner = _IS_MASK.sub("", name)
        if owner.rstrip("s") in ("", "padding", key.rstrip("s")):
            if not mask.ndim:
                real &= mask
            elif len(mask) == shape[0] and length % len(mask) == 0:
                real &= np.repeat(mask.reshape(len(mask), -1).any(1), length // len(mask))
    return real
