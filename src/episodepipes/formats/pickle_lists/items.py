"""Telling whether the dicts in a list are steps or episodes. Seven numbers may be one action, or seven."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from episodepipes.extending import Array, DataError, flattened, keys_named
from episodepipes.formats.common.named_arrays import keys_in_groups, length_key
from episodepipes.formats.usual_names import ACTIONS, END_FLAGS, OBSERVATIONS, REWARDS

_LEAST_SIDE = 16  # of a picture that is not known by its dtype
_ASK = 'pass items="steps" if each is one step, or items="episodes"'


def tell_items(
    items: Sequence[Mapping[str, Any]], stack: Callable[[list[Any]], Array], sorted_out: bool
) -> Literal["steps", "episodes"]:
    """What the items are, by the shapes of their actions, rewards, flags and observations. Raise if those fit both.

    `stack` makes one array of some items' values, which may be tensors that are still in the file. `sorted_out` says
    that the user has told which keys are per step.
    """
    rows = [dict(flattened(item)) for item in items]
    shapes = {key: _find_shape(value) for key, value in rows[0].items()}
    signals = keys_named((*REWARDS, *END_FLAGS), shapes)
    actions = keys_in_groups(ACTIONS, shapes)
    action = max(actions, key=lambda key: len(shapes[key])) if actions else length_key(shapes)
    if action is None:
        is_step = not any(shapes.values()) or (bool(signals) and not any(shapes[key] for key in signals))
        if _lengths_differ(rows, shapes):
            return "episodes"
        return "steps" if is_step or (not sorted_out and _lacks_time_axis(rows, shapes)) else "episodes"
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


def _lacks_time_axis(rows: list[dict[str, Any]], shapes: dict[str, tuple[int, ...]]) -> bool:
    """For items with no known key: whether their arrays share no first axis. Raise unless a picture shows why."""
    firsts = {shape[0] for shape in shapes.values() if shape}
    if len(rows) == 1 or max(firsts) - min(firsts) <= 1:
        return False
    if any(map(_is_picture, rows[0].values())) and max(map(len, shapes.values())) == 3:
        return True
    raise DataError(
        f"the arrays in each item of its list have {min(firsts)} to {max(firsts)} rows; "
        'pass items="steps" if each item is one step, or else length_from= with a key that is per step'
    )


def _is_picture(value: Any) -> bool:
    """Whether a value is one colour picture, as opposed to several grey ones or to the steps of an episode."""
    shape = _find_shape(value)
    if len(shape) != 3:
        return False
    if shape[-1] in (3, 4):
        return bool(getattr(value, "dtype", None) == np.uint8) or min(shape[:2]) >= _LEAST_SIDE
    return shape[0] == 3 and min(shape[1:]) >= _LEAST_SIDE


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
    pictures = [key for key in others if _is_picture(rows[0][key])]
    by_dtype = any(rows[0][key].dtype == np.uint8 for key in pictures if hasattr(rows[0][key], "dtype"))
    only_pictures_fit = all(len(shape) == 1 or shape in map(shapes.get, pictures) for shape in fitting)
    if len(rows) > 1 and not whole and pictures and (not has_time_axis or (by_dtype and only_pictures_fit)):
        return True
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
