"""Holding a column to what the library relies on."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column
from episodepipes.core.encoded import EncodedColumn
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field
from episodepipes.pipes.batch import batch
from episodepipes.pipes.collate import collate
from episodepipes.pipes.segment import segment
from episodepipes.pipes.shuffle import shuffle
from episodepipes.pipes.source import source
from episodepipes.reading.reader import StepReader
from episodepipes.testing.checks import Broken, hold_to, nothing_left_open


def check_column(column: Column, expected: Any = None) -> None:
    """Raise an `AssertionError` that names each part of the contract that a short column breaks.

    - "values": read whole, it has the shape and dtype that it declares, and gives `expected`, if that is given.
    - "steps": any of its steps, in any order, are those of the whole, whatever was read before.
    - "threads": so are those that several threads read at once.
    - "pickle": a copy for another process has the same steps and the same `identity`.
    - "batches": `collate` gives the same steps, with a cache and without.
    - "leaks": reading leaves no thread or file open.

    >>> import episodepipes as ep
    >>> check_column(ep.Episode.from_arrays({"x": [3, 1, 2]})["x"], [3, 1, 2])
    """
    if not len(column):
        raise ValueError("The column has no steps, so there is nothing to check.")
    hold_to(_CHECKS, _ColumnTrial(column, expected), "The column breaks its contract:")


class _ColumnTrial:
    def __init__(self, column: Column, expected: Any) -> None:
        self.column, self.expected, self.whole = column, expected, _read(column, slice(None))
        rng, length = np.random.default_rng(0), len(column)
        singles = [np.array([step]) for step in (length - 1, 0, length // 2)]
        self.some: list[Ints] = [*singles, *(rng.integers(length, size=size) for size in (2, 5, 5, length))]

    def compare(self, found: Any, steps: Ints, what: str) -> None:
        for step, value in zip(steps.tolist(), found, strict=True):
            if not _same(value, self.whole[step]):
                raise Broken(f"{what}, step {step} is not what reading the whole column gives")


def _read(column: Column, steps: Any) -> Array:
    with StepReader().episode():
        values: Array = column[steps]
    return values


def _same(one: Any, other: Any) -> bool:
    try:
        np.testing.assert_equal(one, other)
    except AssertionError:
        return False
    return True


def _check_values(trial: _ColumnTrial) -> None:
    column, whole = trial.column, trial.whole
    if (whole.shape, whole.dtype) != (column.shape, column.dtype):
        raise Broken(f"it declares {column.dtype} {list(column.shape)}, and gives {whole.dtype} {list(whole.shape)}")
    if trial.expected is not None and not _same(list(whole), list(trial.expected)):
        raise Broken("its steps are not those expected")


def _check_steps(trial: _ColumnTrial) -> None:
    for steps in trial.some:
        trial.compare(_read(trial.column, steps), steps, f"among steps {steps[:8].tolist()}")
    with StepReader().episode():
        for steps in trial.some:
            trial.compare(trial.column[steps], steps, "after other reads")


def _check_threads(trial: _ColumnTrial) -> None:
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda steps: _read(trial.column, steps), trial.some * 4))
    for values, steps in zip(found, trial.some * 4, strict=True):
        trial.compare(values, steps, "on four threads")


def _check_pickle(trial: _ColumnTrial) -> None:
    copy = pickle.loads(cloudpickle.dumps(trial.column))
    trial.compare(_read(copy, slice(None)), np.arange(len(copy)), "in a copy")
    if isinstance(trial.column, EncodedColumn) and copy.identity != trial.column.identity:
        raise Broken("a copy has another identity")


def _check_batches(trial: _ColumnTrial) -> None:
    episode = Episode("column", len(trial.column), {"x": trial.column})
    for cache_bytes in (0, 2**28):
        steps = source([episode]) | segment(None) | shuffle() | batch(len(episode) // 2 + 1)
        with steps | collate([Field("x")], cache_bytes=cache_bytes) as pipe:
            for some in pipe:
                values = some["x"] if isinstance(some["x"], list) else some["x"].numpy()
                trial.compare(values, some["segment_id"][:, 1].numpy(), f"with cache_bytes={cache_bytes}")


def _check_leaks(trial: _ColumnTrial) -> None:
    with nothing_left_open("reading"):
        _check_steps(trial)


_CHECKS = {
    "values": _check_values,
    "steps": _check_steps,
    "threads": _check_threads,
    "pickle": _check_pickle,
    "batches": _check_batches,
    "leaks": _check_leaks,
}
