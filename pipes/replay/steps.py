"""Checking a step before it is added."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array, Layout, as_array
from episodepipes.core.episode import flattened
from episodepipes.formats.npz_writer import check_key

FLAGS = "is_first", "is_last", "is_terminal"
_SAVED_KEYS = {f"replay/{name}" for name in ("step", "version", "episode", "env", "first_step")}


class Step(NamedTuple):
    values: dict[str, Array]
    following: dict[str, Array]
    first: bool
    last: bool
    terminal: bool


class Schema(NamedTuple):
    """What the first step had, and so every step needs."""

    layouts: dict[str, Layout]
    observed: dict[str, Layout]


def parsed(step: Mapping[str, Any], following: Mapping[str, Any] | None, terminated: Any, truncated: Any) -> Step:
    try:
        values = _arrays(step)
        first, last, terminal = (bool(values.pop(flag, False)) for flag in FLAGS)
        terminal, last = terminal or bool(terminated), last or bool(truncated)
        after = _arrays(following or {})
    except DataError:
        raise
    except (ValueError, AttributeError) as error:
        raise DataError(f"A step is a dict of arrays, and each flag is one true or false ({error}).") from error
    return Step(values, after, first, last or terminal, terminal)


def _arrays(tree: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {}
    for key, value in flattened(tree):
        if key in arrays:
            raise DataError(f'Two keys of the step are named "{key}", once nested keys are joined with "/".')
        arrays[key] = as_array(value)
    return arrays


def schema_of(step: Step, dtypes: Mapping[str, Any]) -> Schema:
    if not step.values:
        raise DataError("A step needs at least one key beside its flags.")
    if taken := [key for key in step.values if key in _SAVED_KEYS]:
        raise DataError(f"A saved buffer uses {quoted(taken)} itself; rename that key of the step.")
    for key in step.values:
        check_key(key)
    if unknown := [key for key in (*step.following, *dtypes) if key not in step.values]:
        raise DataError(f"following= or dtypes= names {quoted(unknown)}, but the step has {quoted(step.values)}.")
    layouts = {key: Layout(value.shape, np.dtype(dtypes.get(key, value.dtype))) for key, value in step.values.items()}
    if other := [key for key, layout in layouts.items() if layout.dtype.kind not in "biufc"]:
        raise DataError(f"{quoted(other)} is not an array of numbers, and a buffer holds nothing else.")
    return Schema(layouts, {key: layouts[key] for key in step.following})


def conformed(step: Step, schema: Schema) -> Step:
    values = _conformed(step.values, schema.layouts, "The step")
    return step._replace(values=values, following=_conformed(step.following, schema.observed, "following="))


def _conformed(values: dict[str, Array], layouts: dict[str, Layout], what: str) -> dict[str, Array]:
    if values.keys() != layouts.keys():
        raise DataError(f"{what} has the keys {quoted(values)}, but the buffer holds {quoted(layouts)} there.")
    for key, (shape, dtype) in layouts.items():
        value = values[key]
        if value.shape != shape or value.dtype.kind not in "biufc":
            raise DataError(f'{what} has {Layout(value.shape, value.dtype)} for "{key}", not {layouts[key]}.')
        if value.dtype != dtype:
            with np.errstate(all="ignore"):
                values[key] = value.astype(dtype)
            if (values[key] != value if dtype.kind in "biu" else np.isinf(values[key]) > np.isinf(value)).any():
                raise DataError(
                    f'{what} has values for "{key}" that its {dtype} cannot hold; the first step set that dtype, '
                    "and dtypes= sets another."
                )
    return values
