"""Running the functions over one episode."""

import copy
import pickle
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array, as_steps
from episodepipes.core.episode import Episode
from episodepipes.core.nesting import flattened
from episodepipes.core.slices import row_count
from episodepipes.reading.scanning.record import records

_UNCHANGING = {bool, int, float, str, type(None), np.float32, np.float64, np.int32, np.int64, np.bool_}


class Failure(NamedTuple):
    """Consecutive rows on which a function raised, and what the first one raised."""

    start: int
    stop: int
    message: str
    cause: Exception | None


class Results(NamedTuple):
    episode: Episode
    arrays: dict[str, Array]
    """A failed row holds another row's value."""
    failures: list[Failure]
    fresh: Array | None = None
    """False on the rows at which a function read a stale value. None if none read a key that has a clock."""


@dataclass(frozen=True)
class Functions:
    named: Mapping[str, Callable[[Any], Any]]
    merged: str | None
    final: Collection[str]
    optional: Collection[str]

    def run(self, episode: Episode) -> Results:
        functions = {name: copy.deepcopy(function) for name, function in self.named.items()}
        values: dict[str, list[Any]] = {name: [] for name in functions}
        raised: list[tuple[int, str, Exception]] = []
        rows = row_count(episode) if self.final else len(episode)
        if not functions:
            return Results(episode, {}, [])
        noted: dict[str, list[int]] = {key: [] for key in episode if episode[key]._timed_}
        if self.merged in noted:
            noted[self.merged] = list(range(len(episode)))
        for step, record in enumerate(records(episode, self.merged, rows, noted)):
            if step == episode.length:
                functions = {name: function for name, function in functions.items() if name in self.final}
            for name, function in tuple(functions.items()):
                try:
                    value = function(record)
                    # A function with state may change what it gave before.
                    values[name].append(value if type(value) in _UNCHANGING else copy.deepcopy(value))
                except MemoryError:
                    raise
                except Exception as error:
                    if isinstance(error, NotImplementedError) and name in self.optional:
                        del functions[name], values[name]
                    else:
                        raised.append((step, name, error))
                        values[name].append(None)
        failed = {step: (name, error) for step, name, error in reversed(raised) if name in values}
        arrays: dict[str, Array] = {}
        for name, found in values.items():
            arrays.update(_arrays(episode, name, found, failed))
        return Results(episode, arrays, list(_failures(failed)), _mark_fresh(episode, rows, noted))


def _mark_fresh(episode: Episode, rows: int, noted: Mapping[str, list[int]]) -> Array | None:
    fresh = np.ones(rows, bool)
    for key, steps in noted.items():
        if steps:
            fresh[steps] &= episode.fresh(key)[steps]
    return fresh if any(noted.values()) else None


def _arrays(episode: Episode, name: str, values: list[Any], failed: Collection[int]) -> Iterator[tuple[str, Array]]:
    good = next((step for step in range(len(values)) if step not in failed), None)
    if good is None:
        return
    if failed:
        values = [values[good] if step in failed else value for step, value in enumerate(values)]
    if not isinstance(values[good], Mapping):
        yield name, as_steps(values)
        return
    rows = [dict(flattened({name: value})) for value in values]
    for step, row in enumerate(rows):
        if row.keys() != rows[good].keys():
            raise DataError(
                f'{episode.location}: "{name}" gives {quoted(row)} at step {step}, but {quoted(rows[good])} at step '
                f"{good}; every step needs the same keys."
            )
    yield from ((key, as_steps([row[key] for row in rows])) for key in rows[good])


def _failures(failed: Mapping[int, tuple[str, Exception]]) -> Iterator[Failure]:
    for start in sorted(step for step in failed if step - 1 not in failed):
        stop = next(step for step in range(start, start + len(failed) + 1) if step not in failed)
        name, error = failed[start]
        yield Failure(start, stop, f'"{name}" raised {error!r}', _portable(error))


def _portable(error: Exception) -> Exception | None:
    """A copy that can leave a worker process, and keeps no records alive through its traceback."""
    try:
        portable: Exception = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return None
    portable.add_note("".join(traceback.format_tb(error.__traceback__)[1:]).rstrip())
    return portable
