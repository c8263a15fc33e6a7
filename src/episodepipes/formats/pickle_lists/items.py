"""Telling whether the dicts in a list are steps or episodes. Seven numbers may be one action, or seven."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from episodepipes.extending import Array, DataError, flattened, keys_named
from episodepipes.formats.common.named_arrays import keys_in_groups, length_key
from episodepipes.formats.usual_names import ACTIONS, END_FLAGS, OBSERVATIONS, REWARDS

_ASK = 'pass items="steps" if each is one step, or items="episodes"'


def tell_items(items: Sequence[Mapping[str, Any]], stack: Callable[[list[Any]], Array]) -> Literal["steps", "episodes"]:
    """What the items are, by the shapes of their actions, rewards, flags and observations. Raise if those fit both.

    `stack` makes one array of some items' values, which may be tensors that are still in the file.
    """
    rows = [dict(flattened(item)) for item in items]
    shapes = {key: _find_shape(value) for key, value in rows[0].items()}
    signals = keys_named((*REWARDS, *END_FLAGS), shapes)
    actions = keys_in_groups(ACTIONS, shapes)
    action = max(actions, key=lambda key: len(shapes[key])) if actions else length_key(shapes)
    if action is None:
        is_step = not any(shapes.values()) or (bool(signals) and not any(shapes[key] for key in signals))
        return "steps" if is_step and not _lengths_differ(rows, shapes) else "episodes"
    if not shapes[action]:
        return "steps"
    if _lengths_differ(rows, [action]):
        return "episodes"
    if shapes[action][0] == 1 and len(rows) > 1:  # a batch of one, as vector environments and policies give
        return "steps"
    if any(shapes[key][:1] == shapes[action][:1] for key in signals):
        if len(rows) > 1:
            _refuse_inner_ends(rows, stack)
        return "episodes"
    return "steps" if _is_one_action(action, rows, shapes, bool(signals)) else "episodes"


def _is_one_action(
    action: str, rows: list[dict[str, Any]], shapes: dict[str, tuple[int, ...]], signalled: bool
) -> bool:
    """Whether an action's first axis is its own. `signalled` says that there is one reward or flag for all of it."""
    count, whole = shapes[action][0], _holds_whole_numbers(rows[0][action])
    others = [key for key, shape in shapes.items() if shape and key not in keys_in_groups(ACTIONS, shapes)]
    named = keys_in_groups(OBSERVATIONS, others)
    seen = [shapes[key] for key in named or others]
    fitting = [shape for shape in seen if shape[0] - count in (0, 1)]
    if len(shapes[action]) > 1:  # a chunk of actions, or those of an episode
        return signalled and bool(seen) and not fitting
    has_time_axis = len(fitting) == len(seen) and any(len(shape) > 1 for shape in fitting)
    if signalled:
        return not (whole and has_time_axis)
    if len(rows) == 1 or has_time_axis:
        return False
    if named and len(fitting) < len(seen):
        return True
    if whole or any(len(shape) > 1 for shape in fitting):
        return False
    if seen and not fitting:
        return True
    raise DataError(
        f'in each item of its list, "{action}" is {count} numbers, of one action or of {count} steps; {_ASK}'
    )


def _refuse_inner_ends(rows: list[dict[str, Any]], stack: Callable[[list[Any]], Array]) -> None:
    """Refuse items that go on after an end, as the steps of a vector environment seem to."""
    for key in keys_named(END_FLAGS, rows[0]):
        flags = stack([row[key] for row in rows if key in row])
        if flags.ndim < 2 or flags.shape[1] < 2 or flags.dtype.kind not in "biuf":
            continue
        if (flags[:, :-1] > flags[:, 1:]).any() or flags[:, 0].any():
            raise DataError(
                f'"{key}" is true early in an item, so each may be a step of {flags.shape[1]} environments; {_ASK}'
            )


def _lengths_differ(rows: list[dict[str, Any]], keys: Iterable[str]) -> bool:
    return any(len({_find_shape(row[key])[:1] for row in rows if key in row}) > 1 for key in keys)


def _find_shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *_find_shape(value[0])) if value else (0,)
    return tuple(getattr(value, "shape", ()))


def _holds_whole_numbers(value: Any) -> bool:
    """Whether a vector holds anything but fractions, as discrete actions do."""
    if isinstance(value, list | tuple):
        return not any(isinstance(number, float | np.floating) for number in value)
    return bool(value.dtype.kind != "f" and not getattr(value, "bfloat16", False))
