"""What is known of a file's arrays before its layout is, and what is concluded from them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Array, Column, DataError, Layout, block_length, keys_named
from episodepipes.formats.common.named_arrays import length_key
from episodepipes.formats.flat.boundaries import read_flags
from episodepipes.formats.usual_names import NEXT_OBSERVATIONS, OBSERVATIONS

MOST_READ = 2**28  # bytes of observations that are read for evidence
_LARGEST_VECTOR = 2**12  # bytes of a step


class Doubt(NamedTuple):
    """Why a file can be read in several ways."""

    cause: str
    choices: Mapping[str, str]
    """For each thing that may be so, the stages that then read the file, which may be none."""
    of_flags: bool = False
    """Whether it is about what a flag means, which the dataset's other files may show."""


class Guess(NamedTuple):
    """The arguments of the stages that tell a file's episodes apart, each None if it is not needed."""

    unstack: dict[str, Any] | None = None
    cut: dict[str, Any] | None = None
    length_from: str | None = None
    meta: tuple[str, ...] = ()
    doubt: Doubt | None = None
    reason: str = ""
    """How the cut was found, if that was by the steps. Then each file must be looked at on its own."""
    by_jumps: bool = False
    watched: tuple[str, ...] = ()
    """Of a file that is one episode: the keys that would show if another file is not."""
    closed: bool = False
    """Whether such a file's last step has an end flag."""
    spare_rows: bool = False


class Sample:
    """The arrays of one file, which may be `alone` in its dataset. Observations are read only if `thorough`."""

    def __init__(self, columns: Mapping[str, Column], alone: bool, thorough: bool = True) -> None:
        self.alone, self.thorough = alone, thorough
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

    def find_transitions(self, most_bytes: int = MOST_READ) -> tuple[Column, Column] | None:
        """The columns of an observation and of the next one, unless a row would cost over `most_bytes` to decode.

        Of several parts the largest vector is taken, as a small one may stay the same over a reset.
        """
        after = {self._part(key): self.timed[key] for key in self.find_observations(NEXT_OBSERVATIONS)}
        if not after:
            return None
        pairs = []
        for key in self.find_observations():
            column, following = self.timed[key], after.get(self._part(key))
            alike = following is not None and following.step_shape == column.step_shape and column.dtype.kind in "biuf"
            if alike and block_length(column) * step_bytes(column) <= most_bytes:
                pairs.append((column, after[self._part(key)]))
        vectors = [(column, following) for column, following in pairs if step_bytes(column) <= _LARGEST_VECTOR]
        return next(iter(vectors[::-1] or pairs), None)

    def read_labels(self, names: tuple[str, ...]) -> dict[str, Array]:
        """The columns with these names that hold one label a step: text or a whole number."""
        keys = [key for key in self.find(names) if self.timed[key].step_shape in ((), (1,))]
        found = {key: self.timed[key][: self.steps] for key in keys}
        return {key: values for key, values in found.items() if not _holds_measurements(values)}

    def read_flags(self, names: tuple[str, ...]) -> dict[str, Array]:
        keys = [key for key in self.find(names) if len(self.timed[key].step_shape) <= 2]
        return {key: flag for key in keys if (flag := try_flags(self.timed[key][: self.steps])) is not None}

    def _part(self, key: str) -> str:
        return key.removeprefix(self._group).partition("/")[2]


def _holds_measurements(values: Array) -> bool:
    """Whether the values are fractions that change at most steps. A time of recording may well name an episode."""
    return values.dtype.kind == "f" and bool((values % 1).any()) and 2 * len(np.unique(values)) > len(values)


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


def mark_blank(values: Array, axes: int = 1) -> Array:
    """Along the first `axes`: whether an array has only zeros or NaN there."""
    return np.asarray(((values == 0) | (values != values)).all(tuple(range(axes, values.ndim))))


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


def flickers(flag: Array) -> bool:
    """Whether a flag comes and goes as one of success may: in several runs, or often and only late in the file."""
    again, places = flag[1:] & flag[:-1], np.flatnonzero(flag)
    runs = np.count_nonzero(np.diff(again.astype(np.int8), prepend=0) == 1)
    late = flag[:-1].sum() >= 3 and 3 * places[0] >= 2 * len(flag)
    return bool(late or (runs > 1 and 3 * again.sum() > len(places)))


def call(stage: str, *variables: str, **arguments: Any) -> str:
    """A stage as a user would write it."""
    written = ", ".join([*variables, *(f"{name}={value!r}" for name, value in arguments.items())])
    return f"{stage}({written})".replace("'", '"')


def write_stages(guess: Guess) -> str:
    """The stages of a guess as a user would write them."""
    stages = [] if guess.unstack is None else [call("unstack", **guess.unstack)]
    if guess.cut is not None:
        stages.append(call("cut", **{name: value for name, value in guess.cut.items() if value or name == "indices"}))
    return " | ".join(stages)
