"""What a saved position depends on, as plain data: one mark for each stage that decides the order."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from episodepipes.base.errors import Lines, StateError
from episodepipes.base.names import digest
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable

Mark = dict[str, Any]
"""JSON: the "stage", its "arguments", counts and digests of the data, and within a `mix` the "pipe"."""

_NO_COUNTS = np.empty(0, np.int64)


def mark_of(stage: str, arguments: Mapping[str, Any] | None = None, **data: Any) -> Mark:
    mark: Mark = {"stage": stage}
    if arguments:
        mark["arguments"] = {name: _as_json(value) for name, value in arguments.items()}
    return mark | {name: _as_json(value) for name, value in data.items()}


def _as_json(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def summarise(items: Sequence[Any], counts: Ints = _NO_COUNTS) -> Mark:
    """The data of a mark for the items that an index is built on, and the counts that the index holds."""
    episodes = items if isinstance(items, EpisodeTable) else [item for item in items if isinstance(item, Episode)]
    if not episodes:
        return {"items": len(items), "parts": int(counts.sum()), "digest": digest(counts)}
    table = EpisodeTable.of(episodes)
    steps = int(table.lengths.sum())
    return {"episodes": len(table), "steps": steps, "digest": digest(table.ids, table.lengths, counts)}


def show_mark(mark: Mark) -> str:
    """A mark as a line of a message."""
    line = "".join(f"pipe {number}: " for number in mark.get("pipe", ())) + mark["stage"]
    if arguments := mark.get("arguments"):
        line += "(" + ", ".join(f"{name}={value!r}" for name, value in arguments.items()) + ")"
    data = {name: value for name, value in mark.items() if name not in ("stage", "arguments", "pipe")}
    shown = [f"{value} {name}" if type(value) is int else f"{name} {value}" for name, value in data.items()]
    return f"{line} of {', '.join(shown)}" if shown else line


def other_order(saved: Sequence[str], now: Sequence[str], *more: str) -> StateError:
    """The refusal of a state, with the lines of the two fingerprints that differ."""
    pairs = zip_longest(saved, now, fillvalue="nothing")
    differences = [line for old, new in pairs if old != new for line in (f"  saved: {old}", f"  now:   {new}")]
    cure = 'To go on from the start of its epoch instead, call set_epoch(state["epoch"]).'
    if _cuts_files(now) and not _cuts_files(saved):
        cure = (
            'It is from before the files were cut into episodes; open_dataset with layout="npz", "torch", "hdf5" or '
            f'"table" leaves them uncut. {cure}'
        )
    return StateError(Lines.of("The state was saved from other data or another order:", *differences, cure, *more))


def _cuts_files(lines: Sequence[str]) -> bool:
    return any(line.rpartition(": ")[2].startswith(("cut of ", "unstack of ")) for line in lines)
