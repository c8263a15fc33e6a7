"""Checking a step before it is added."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array, Layout, as_array
from episodepipes.core.dtypes import is_bfloat16
from episodepipes.core.nesting import flattened
from episodepipes.formats.npz.writer import check_key

FLAGS = "is_first", "is_last", "is_terminal"
SAVED_KEYS = {f"replay/{name}" for name in ("step", "version", "episode", "env", "first_step")}
_PLAIN = np.ndarray, np.generic, float, int


class Step(NamedTuple):
    """One step; or several, with a first axis on every array and flag."""

    values: dict[str, Array]
    following: dict[str, Array]
    first: Any
    last: Any
    terminal: Any

    def pick(self, index: Any) -> "Step":
        """The steps at `index` of the first axis. None adds that axis to one step."""
        values, following = (
            {key: array[index] for key, array in part.items()} for part in (self.values, self.following)
        )
        return Step(values, following, *(np.asarray(flag)[index] for flag in (self.first, self.last, self.terminal)))


class KeyRules(NamedTuple):
    """What the buffer was told of its keys."""

    dtypes: Mapping[str, Any]
    writable: tuple[str, ...]


class StepKeys(NamedTuple):
    """The keys of the first step, which every step needs. The `observed` ones come with a `following` value."""

    layouts: dict[str, Layout]
    observed: dict[str, Layout]


def parse_step(step: Mapping[str, Any], following: Mapping[str, Any] | None, terminated: Any, truncated: Any) -> Step:
    try:
        values = flatten_arrays(step)
        first, last = bool(values.pop("is_first", False)), bool(values.pop("is_last", False)) or bool(truncated)
        terminal = bool(values.pop("is_terminal", False)) or bool(terminated)
        return Step(values, flatten_arrays(following or {}), first, last or terminal, terminal)
    except DataError:
        raise
    except (ValueError, AttributeError) as error:
        raise DataError(f"A step is a dict of arrays, and each flag is one true or false ({error}).") from error


def parse_steps(
    steps: Mapping[str, Any], following: Mapping[str, Any] | None, terminated: Any, truncated: Any
) -> tuple[Step, int]:
    """Parse steps that have a first axis, and give their count too."""
    try:
        values, after = flatten_arrays(steps), flatten_arrays(following or {})
    except DataError:
        raise
    except (ValueError, AttributeError) as error:
        raise DataError(f"Steps are a dict of arrays ({error}).") from error
    given = {flag: values.pop(flag) for flag in FLAGS if flag in values}
    counts = {array.shape[:1] for part in (values, after) for array in part.values()}
    if len(counts) != 1 or counts & {(), (0,)}:
        shapes = ", ".join(f'"{key}" {list(array.shape)}' for part in (values, after) for key, array in part.items())
        raise DataError(f"Every key needs a first axis with one entry for each environment, but there is {shapes}.")
    ((count,),) = counts
    first, last, terminal = (flags(given.get(name, False), count, name) for name in FLAGS)
    terminal |= flags(terminated, count, "terminated")
    return Step(values, after, first, last | terminal | flags(truncated, count, "truncated"), terminal), count


def flags(given: Any, count: int, name: str) -> Array:
    array = as_array(given)
    if array.shape not in ((), (count,), (count, 1)) or array.dtype.kind not in "biuf":
        raise DataError(f"{name} must be one flag, or {count} of them, not {Layout(array.shape, array.dtype)}.")
    return array.reshape(count).astype(bool) if array.ndim else np.full(count, bool(array))


def flatten_arrays(tree: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {key: np.asarray(value) for key, value in tree.items() if type(key) is str and isinstance(value, _PLAIN)}
    if len(arrays) == len(tree):
        return arrays
    arrays = {}
    for key, value in flattened(tree):
        if key in arrays:
            raise DataError(f'Two keys of the step are named "{key}", once nested keys are joined with "/".')
        array = as_array(value)
        arrays[key] = array.astype(np.float32) if is_bfloat16(array.dtype) else array
    return arrays


def learn_keys(step: Step, rules: KeyRules, count: int | None) -> StepKeys:
    if not step.values:
        raise DataError("A step needs at least one key beside its flags.")
    if taken := [key for key in step.values if key in SAVED_KEYS]:
        raise DataError(f"A saved buffer uses {quoted(taken)} itself; rename that key of the step.")
    for key in step.values:
        check_key(key)
    if unknown := [key for key in (*step.following, *rules.dtypes) if key not in step.values]:
        raise DataError(f"following= or dtypes= names {quoted(unknown)}, but the step has {quoted(step.values)}.")
    if unfit := [key for key in rules.writable if key not in step.values or key in step.following]:
        raise DataError(f"writable= names {quoted(unfit)}, which must be keys of the step and not of following=.")
    layouts = {
        key: Layout(value.shape[count is not None :], np.dtype(rules.dtypes.get(key, value.dtype)))
        for key, value in step.values.items()
    }
    if other := [key for key, layout in layouts.items() if layout.dtype.kind not in "biufc"]:
        raise DataError(f"{quoted(other)} is not an array of numbers, and a buffer holds nothing else.")
    return StepKeys(layouts, {key: layouts[key] for key in step.following})


def conform_step(step: Step, step_keys: StepKeys, count: int | None) -> Step:
    lead = () if count is None else (count,)
    conform(step.values, step_keys.layouts, lead, "The step")
    conform(step.following, step_keys.observed, lead, "following=")
    return step


def conform(values: dict[str, Array], layouts: dict[str, Layout], lead: tuple[int, ...], what: str) -> None:
    """Cast the values to the layouts in place, or refuse them. `lead` is the shape that comes before that of a step."""
    if values.keys() != layouts.keys():
        raise DataError(f"{what} has the keys {quoted(values)}, but the buffer holds {quoted(layouts)} there.")
    for key, (shape, dtype) in layouts.items():
        value = values[key]
        if value.shape == lead + shape and value.dtype == dtype:
            continue
        if value.shape != lead + shape or value.dtype.kind not in "biufc":
            found, wanted = Layout(value.shape, value.dtype), Layout(lead + shape, dtype)
            raise DataError(f'{what} has {found} for "{key}", not {wanted}.')
        with np.errstate(all="ignore"):
            values[key] = value.astype(dtype)
        if (values[key] != value if dtype.kind in "biu" else np.isinf(values[key]) > np.isinf(value)).any():
            raise DataError(
                f'{what} has values for "{key}" that its {dtype} cannot hold; the first step set that dtype, '
                "and dtypes= sets another."
            )
