"""Where a batch's entry came from, noted on its tensor or array.

The batch stays a plain dict. A note follows its entry into any other dict, and what a function computes has none.
A note is plain data, so that `torch.load` takes a saved batch. An entry that its name describes in full gets none.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, TypeVar

import numpy as np

from episodepipes.base.errors import quoted
from episodepipes.core.nesting import flattened
from episodepipes.core.schema import Kind

T = TypeVar("T")
NOTE = "episodepipes_origin"
Form = str
"""How a `Field` gives its key: "stored", "flipped", or "relative" and its `rotation`. Each has its own statistics."""
OVER_WINDOW: Form = "relative over a window"
"""The form of several steps that share one state. `stats` measures each step from its own."""

_array_notes: dict[int, tuple[Any, weakref.ref[Any]]] = {}  # by id, as NumPy's arrays take no attribute


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The key that an entry was read from, and as much of its `Meaning` as the stages after `collate` ask for."""

    key: str
    next_of: str | None = None
    """The key whose next values `key` holds."""
    changed: bool = False
    """Whether the values are another quantity than the key's: relative to a state, or a user's function of it."""
    form: Form | None = None
    names: tuple[str, ...] | None = None
    step_axes: int | None = None
    stacked: int = 1
    """How many steps lie along the first axis of one."""
    kind: Kind | None = None
    channels: Literal["first", "last"] | None = None
    pixels: tuple[float, float] | None = None
    mask: str | None = None
    scaled_as: str | None = None
    """The other key by whose statistics `normalize` has scaled it."""
    time_first: bool = False
    """Whether its rows lie along the second axis."""


def origin_of(name: str, entry: object) -> Origin:
    note = read_note(entry)
    return plain_origin(name) if note is None else Origin(**note)


@lru_cache(1024)
def plain_origin(name: str) -> Origin:
    """The origin of an entry with no note."""
    return Origin(key=name)


def read_note(entry: object) -> Any:
    """An entry's note, or None."""
    if type(entry) is not np.ndarray:
        return getattr(entry, NOTE, None)
    note, _ = _array_notes.get(id(entry), (None, None))
    return note


def write_note(entry: T, note: object) -> T:
    """Put a note, unless it is None, on a tensor or an array. Lists take none."""
    if note is None:
        return entry
    if type(entry) is np.ndarray:
        _array_notes[id(entry)] = note, weakref.ref(entry, partial(_array_notes.pop, id(entry)))
    elif hasattr(entry, "__dict__"):
        setattr(entry, NOTE, note)
    return entry


def note_origin(entry: T, origin: Origin) -> T:
    return write_note(entry, vars(origin))


def copy_note(copy: T, original: object) -> T:
    """Give an entry's note to its copy, as on another device."""
    return write_note(copy, read_note(original))


def entries_of(batch: object, stage: str) -> dict[str, Any]:
    """A batch's entries, by their paths through nested dicts."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"{stage} takes batches, not {type(batch).__name__}; put it after collate.")
    return dict(flattened(batch))


def change_entries(batch: object, changes: Mapping[str, Callable[[Any], Any]], stage: str) -> dict[str, Any]:
    """A new batch, with a function applied to each of some entries."""
    present = entries_of(batch, stage)
    if absent := [key for key in changes if key not in present]:
        raise KeyError(f"{stage}: the batch has no {quoted(absent)}; it has {quoted(present)}.")

    def rebuild(value: Any, path: str) -> Any:
        if isinstance(value, Mapping):
            return {key: rebuild(inner, f"{path}/{key}") for key, inner in value.items()}
        return changes[path[1:]](value) if path[1:] in changes else value

    return dict(rebuild(batch, ""))
