"""Whether a file's arrays hold many episodes, and the arguments of the stage that tells them apart."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array
from episodepipes.core.column import Column
from episodepipes.formats.named_arrays import length_key
from episodepipes.pipes.cut import usual_width
from episodepipes.pipes.n_step import as_flags

_INDICES = ("episode_ends", "indices", "episode_starts")
_LENGTHS = ("episode_lengths", "lengths", "traj_lengths", "traj_lens", "ep_lengths", "length")
_NUMBERS = (
    *("episode_index", "episode_idx", "episode_id", "episode_ids", "episode", "episode_number", "ep_id"),
    *("traj_id", "traj_ids", "trajectory_id", "collector/traj_ids"),
)
_STARTS = ("episode_starts", "episode_start", "is_first")
ENDS = (
    *("terminals", "terminal", "terminated", "terminations", "is_terminal", "dones", "done", "next/done"),
    *("timeouts", "timeout", "truncated", "truncations", "is_last"),
)
_OTHERWISE = 'To choose otherwise, use open_dataset(url, layout="{layout}") | cut(...), or leave out the cut.'


class Guess(NamedTuple):
    cut: dict[str, Any] | None = None
    """The arguments of `cut`, if it is needed."""
    length_from: str | None = None
    meta: tuple[str, ...] = ()
    doubt: str = ""
    """What to warn of, with a field for the layout."""


def padded_lengths(columns: Mapping[str, Column]) -> str | None:
    """The key with the lengths, if the arrays are `[episodes, T, ...]`."""
    for key in (key for key in _LENGTHS if key in columns and _whole_numbers(columns[key])):
        others = {name: column for name, column in columns.items() if len(column) == len(columns[key]) and name != key}
        widths = [column.step_shape[0] for column in others.values() if column.step_shape]
        timed = [others[name] for name in (length_key(others), "reward", "rewards", *ENDS) if name in others]
        if len(others) == len(columns) - 1 and widths and all(column.step_shape for column in timed):
            width = usual_width(widths)
            if sum(own - width in (0, 1) for own in widths) > 1 and 0 < columns[key][:].max() <= width:
                return key
    return None


def guess(columns: Mapping[str, Column], alone: bool) -> Guess:
    """From the arrays of one file, which may be `alone` in its dataset. What is explicit goes before flags."""
    own = {key: column for key, column in columns.items() if not key.startswith("metadata/")}
    if not own:
        return Guess()
    counts = Counter(map(len, own.values()))
    key = length_key(own) or max(own, key=lambda key: (counts[len(own[key])], len(own[key])))
    steps = len(own[key])
    timed = {name: column for name, column in own.items() if len(column) - steps in (0, 1)}
    untimed = {name: column for name, column in own.items() if name not in timed}
    found = _by_list(untimed, steps) or _by_steps(timed, steps, alone)
    aside = tuple(name for name in columns if name not in own)
    rule, count, doubt = found or (None, 1, "")
    if rule is None:
        sound = all(len(columns[name]) - steps in (0, 1) for name in aside)
        return Guess(None, None if sound else key, () if sound else aside, doubt)
    said = [name for name in untimed if name in rule.values()]
    rule["each"] = [name for name in untimed if len(untimed[name]) == count and name not in said]
    rule["final"] = [name for name in untimed if len(untimed[name]) == steps + count]
    return Guess(rule, key, (*aside, *untimed), doubt)


_Rule = tuple[dict[str, Any] | None, int, str]
"""The arguments that say where to cut, the episodes that this gives, and what is in doubt."""


def _whole_numbers(column: Column) -> bool:
    return column.step_shape in ((), (1,)) and column.dtype.kind in "iu"


def _by_list(columns: Mapping[str, Column], steps: int) -> _Rule | None:
    for key in (key for key in (*_INDICES, *_LENGTHS) if key in columns and len(columns[key]) < steps):
        if not len(columns[key]):
            return {"indices": key}, 1, ""
        if not _whole_numbers(columns[key]):
            continue
        values = columns[key][:].reshape(-1).astype(np.int64)
        if key in _LENGTHS and values.sum() == steps:
            return {"lengths": key}, len(values), ""
        if key in _INDICES and (np.diff([0, *values, steps]) >= 0).all():
            inclusive = key == "episode_ends" and values[-1] == steps - 1
            doubt = f'"{key}" is taken for the steps after the ends, so the last step is an episode. {_OTHERWISE}'
            return {"indices": key}, len(values) + 1 - (values[0] == 0) - (values[-1] == steps), doubt * bool(inclusive)
    return None


def _by_steps(columns: Mapping[str, Column], steps: int, alone: bool) -> _Rule | None:
    for key in (key for key in _NUMBERS if key in columns and columns[key].step_shape in ((), (1,))):
        values = columns[key][:steps]
        changes = int((values[1:] != values[:-1]).sum())
        return {"by": key} if changes else None, changes + 1, ""
    flags = {}
    for key in (key for key in (*_STARTS, *ENDS) if key in columns and columns[key].step_shape in ((), (1,))):
        with suppress(DataError):
            flags[key] = as_flags(columns[key][:steps], "", key)
    for key in (key for key in _STARTS if key in flags and flags[key].any()):
        return {"starts": key} if flags[key][1:].any() else None, int(flags[key][1:].sum()) + 1, ""
    return _by_ends({key: flag for key, flag in flags.items() if key in ENDS}, steps, alone)


def _by_ends(flags: dict[str, Array], steps: int, alone: bool) -> _Rule | None:
    if not any(flag.any() for flag in flags.values()):
        doubt = f"{quoted(flags)} is never true, so its {steps:,} steps are taken for one episode. {_OTHERWISE}"
        return None, 1, doubt * (alone and bool(flags))
    running = [key for key, flag in flags.items() if _stays_true(flag)]
    sure = [key for key, flag in flags.items() if key not in running and flag.any()]
    doubt = f"{quoted(running)} stays true for many steps running, so " if running else ""
    if sure:
        count = int(np.any([flags[key][:-1] for key in sure], 0).sum()) + 1
        doubt += f"episodes end only at {quoted(sure)}. {_OTHERWISE}" if running else ""
        rule = {"ends": [key for key in flags if key not in running]}
        return (rule, count, doubt) if count > 1 else (None, 1, doubt * alone)
    count = int(np.any([flags[key][:-1] > flags[key][1:] for key in running], 0).sum()) + 1
    if alone and count > 1:
        return {"ends": running, "merge_runs": True}, count, f"{doubt}an episode ends where each run does. {_OTHERWISE}"
    return None, 1, f"{doubt}each file is taken for one episode. {_OTHERWISE}" * (alone or count > 1)


def _stays_true(flag: Array) -> bool:
    """As a flag of success does, where a few episodes of one step would not."""
    again, places = flag[1:] & flag[:-1], np.flatnonzero(flag)
    to_the_end = len(places) > 1 and places[0] + len(places) == len(flag)
    return bool(to_the_end or ((again[1:] & again[:-1]).any() and 2 * again.sum() > len(places)))
