"""What is known of a file's arrays before its layout is, and what is concluded from them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Array, Column, DataError, Layout, keys_named
from episodepipes.formats.common.named_arrays import length_key
from episodepipes.formats.flat.boundaries import read_flags
from episodepipes.formats.usual_names import NEXT_OBSERVATIONS, OBSERVATIONS

MOST_READ = 2**28  # bytes of observations that are read for evidence


class Doubt(NamedTuple):
    """Why a file can be read in several ways."""

    cause: str
    choices: Mapping[str, str]
    """For each thing that may be so, the stages that then read the file, which may be none."""


class Guess(NamedTuple):
    """The arguments of the stages that tell a file's episodes apart, each None if it is not needed."""

    unstack: dict[str, Any] | None = None
    cut: dict[str, Any] | None = None
    length_from: str | None = None
    meta: tuple[str, ...] = ()
    doubt: Doubt | None = None


class Sample:
    """The arrays of one file, which may be `alone` in its dataset."""

    def __init__(self, columns: Mapping[str, Column], alone: bool) -> None:
        self.alone = alone
        self.aside = {key: column for key, column in columns.items() if key.startswith("metadata/")}
        self.columns = own = {key: column for key, column in columns.items() if key not in self.aside}
        self._group = _find_group(list(own))
        inner = length_key(key.removeprefix(self._group) for key in own if key.startswith(self._group))
        self.action = None if inner is None else self._group + inner
        """The key of the actions, or else of the rewards."""
        counts = Counter(map(len, own.values()))
        self.lead = self.action or max(own, key=lambda key: (counts[len(own[key])], len(own[key])), default="")
        self.steps = len(own[self.lead]) if own else 0
        self.timed = {key: column for key, column in own.items() if len(column) - self.steps in (0, 1)}
        self.untimed = {key: column for key, column in own.items() if key not in self.timed}

    def find(self, names: Iterable[str], among: Iterable[str] | None = None) -> list[str]:
        """The keys with these names, at the top or beside the actions; by default of the arrays with a row a step."""
        spellings = [group + name for name in names for group in dict.fromkeys(["", self._group])]
        return keys_named(spellings, self.timed if among is None else among)

    def find_observations(self, names: Iterable[str] = OBSERVATIONS) -> list[str]:
        """The keys of the observations or of their parts, the smallest first."""
        groups = {key: self._group + key.removeprefix(self._group).partition("/")[0] for key in self.timed}
        found = self.find(names, groups.values())
        keys = [key for key, group in groups.items() if group in found and not self.timed[key].dtype.hasobject]
        return sorted(keys, key=lambda key: step_bytes(self.timed[key]))

    def read_transitions(self, rows: int) -> tuple[Array, Array] | None:
        """The first rows of the observations and of the next ones, if the file has both and they are not too large."""
        after = {self._part(key): self.timed[key] for key in self.find_observations(NEXT_OBSERVATIONS)}
        if not after:
            return None
        for key in reversed(self.find_observations()):
            column, following = self.timed[key], after.get(self._part(key))
            fits = rows * step_bytes(column) <= MOST_READ
            if fits and following is not None and following.step_shape == column.step_shape:
                return column[:rows], following[:rows]
        return None

    def _part(self, key: str) -> str:
        return key.removeprefix(self._group).partition("/")[2]


def _find_group(keys: list[str]) -> str:
    """The one group that has the actions, with its slash, if they are not at the top."""
    if length_key(keys) is not None:
        return ""
    parts = [key.partition("/") for key in keys]
    groups = {group for group, _, rest in parts if length_key([rest])}
    return f"{groups.pop()}/" if len(groups) == 1 else ""


def try_flags(values: Array) -> Array | None:
    """Values as one flag a step, or None if they are something else.

    Codes that are mostly zero count too, so that `cut` asks what they mean.
    """
    with suppress(DataError):
        return read_flags(values, "", "")
    if values.size == len(values) and 2 * np.count_nonzero(values) < len(values):
        return values.reshape(-1).astype(bool)
    return None


def differ(one: Array, other: Array, axes: int = 1) -> Array:
    """Along the first `axes`: whether two arrays differ there. NaN equals NaN."""
    unequal = (one != other) & ((one == one) | (other == other))
    differing: Array = unequal.any(tuple(range(axes, one.ndim)))
    return differing


def step_bytes(column: Column) -> int:
    return Layout(column.step_shape, column.dtype).nbytes


def holds_counts(column: Column) -> bool:
    return column.step_shape in ((), (1,)) and column.dtype.kind in "iu"


def stays_true(flag: Array) -> bool:
    """Whether a flag comes in runs, as one of success does, where a few episodes of one step would not."""
    again, places = flag[1:] & flag[:-1], np.flatnonzero(flag)
    to_the_end = len(places) > 1 and places[0] + len(places) == len(flag)
    in_pairs = again.sum() > 1 and 2 * again.sum() == len(places) and not (again[1:] & again[:-1]).any()
    return bool(to_the_end or in_pairs or ((again[1:] & again[:-1]).any() and 2 * again.sum() > len(places)))


def call(stage: str, *variables: str, **arguments: Any) -> str:
    """A stage as a user would write it."""
    written = ", ".join([*variables, *(f"{name}={value!r}" for name, value in arguments.items())])
    return f"{stage}({written})".replace("'", '"')
