"""A buffer's episodes outside it: in a folder, or in a state."""

import heapq
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from episodepipes.base.errors import PipeError, StateError
from episodepipes.core.arrays import Ints, as_array
from episodepipes.core.episode import Episode
from episodepipes.formats.common.stored import REPLAY_STEP
from episodepipes.formats.npz.format import Npz
from episodepipes.reading.reader import StepReader
from episodepipes.replay.columns import view_key, view_rows
from episodepipes.replay.spans import Spans
from episodepipes.replay.steps import Step, parse_steps
from episodepipes.replay.store import SERIAL, Restored, StepStore
from episodepipes.storage.file import as_file

K = TypeVar("K")
VERSION = 1


class Snapshot(NamedTuple):
    """An episode as it was at one moment, and the scalars that are saved beside its steps."""

    episode: Episode
    marks: dict[str, int]


def take_snapshots(store: StepStore, runs: Ints, starts: Ints, lock: AbstractContextManager[Any]) -> list[Snapshot]:
    """The episodes as they are now, from these steps on, each with the marks that it is saved with."""
    if not len(runs):
        return []
    whole = view_rows(store, lock)
    whole = replace(whole, columns={**whole.columns, REPLAY_STEP: view_key(store, SERIAL)})
    envs, names = store.lanes.env[store.runs.lane[runs]].tolist(), ("version", "episode", "env", "first_step")
    return [
        Snapshot(
            e,
            {f"replay/{name}": mark for name, mark in zip(names, (VERSION, e.number, env, e.first_step), strict=True)},
        )
        for e, env in zip(Spans(store, whole, runs, starts), envs, strict=True)
    ]


def open_npz(path: str | Path) -> Episode:
    """Open one local npz file, as `read_npz()` does."""
    episode = Npz().open(as_file(path, None))
    assert isinstance(episode, Episode)
    return episode


def from_state(tensors: Mapping[str, Any]) -> Episode:
    arrays = {key: as_array(tensor) for key, tensor in tensors.items()}
    meta = {key: arrays.pop(key) for key in list(arrays) if not np.ndim(arrays[key])}
    return Episode.from_arrays(arrays, id="An episode of the state", meta=meta, length_from=REPLAY_STEP)


def read_arrays(episode: Episode, marks: Mapping[str, Any]) -> dict[str, Any]:
    return {key: episode[key][:] for key in episode} | {key: np.array(value) for key, value in marks.items()}


class SavedPart(NamedTuple):
    """Whose steps a saved episode has. It is only a part if the episode outgrew the buffer, or has not `ended`."""

    env: int
    number: int
    first_step: int
    length: int
    first_serial: int
    last_serial: int
    ended: int


def describe_part(episode: Episode, marks: Mapping[str, Any] | None = None) -> SavedPart:
    """Check a saved episode's marks, which by default are its meta."""
    marks = episode.meta if marks is None else marks
    check_version(marks.get("replay/version"), episode.location)
    with name_damage(episode.location):
        env, number, first_step = (_count(marks[f"replay/{name}"]) for name in ("env", "episode", "first_step"))
        first, last = map(_count, episode[REPLAY_STEP][[0, -1]])
        return SavedPart(env, number, first_step, len(episode), first, last, int(episode["is_last"][-1]))


def check_version(version: object, what: str) -> None:
    if version is None:
        raise StateError(f"{what} was not saved by a ReplayBuffer.")
    if version != VERSION:
        raise StateError(
            f"{what} has version {version} and this release reads version {VERSION}; upgrade episodepipes."
        )


@contextmanager
def name_damage(what: str) -> Iterator[None]:
    try:
        yield
    except PipeError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise StateError(f"{what} is damaged ({error!r}).") from error


def count_gone_steps(store: StepStore) -> list[list[int]]:
    """Each environment with the number of its steps that have left, from which `concat` goes on counting."""
    return [[env, gone] for env, gone in zip(store.lanes.env.tolist(), store.lanes.oldest.tolist(), strict=True)]


def restore(
    store: StepStore, parts: Mapping[K, SavedPart], open: Callable[[K], Episode], gone: Iterable[Sequence[int]] = ()
) -> None:
    """Add the newest steps again, in the order in which they came. `gone` is from `count_gone_steps`."""
    skipped = Counter({_count(env): _count(steps) for env, steps in gone})
    store.begun = max((part.number + 1 for part in parts.values()), default=0)
    end = max((part.last_serial + 1 for part in parts.values()), default=0)
    stretches, count = [], 0
    for name, part in sorted(parts.items(), key=lambda item: -item[1].last_serial):
        if count < store.capacity or part.last_serial >= end - store.capacity:
            stretches.append(_read_stretches(open(name), part, store))
            count += part.length
        else:
            skipped[part.env] += part.length
    for env, steps_before in skipped.items():
        store.lanes.skip(store.lanes.of([env]), steps_before)
    store.added = max(end - count, 0)  # so that the next step's serial follows all that are saved
    for _, steps, part in heapq.merge(*stretches, key=lambda item: item[0]):
        if steps is not None:
            lane = store.lanes.of([part.env])[0]
            store.add_stretch(steps, lane, len(steps.first), Restored(part.number, part.first_step))


def _count(value: Any) -> int:
    if not 0 <= (count := operator.index(value)) < 2**48:
        raise ValueError(f"{count} is no count of steps or episodes")
    return count


def _read_stretches(
    episode: Episode, part: SavedPart, store: StepStore
) -> Iterator[tuple[int, Step | None, SavedPart]]:
    """The steps between which no other episode's came, each with the serial of their first."""
    length = len(episode)
    yield part.first_serial, None, part  # the episode is not read until its turn comes
    with StepReader().episode():
        arrays = {key: episode[key][:] for key in episode}
    serials = arrays.pop(REPLAY_STEP)
    following = {key: array[1:] for key, array in arrays.items() if len(array) > length}
    steps, _ = parse_steps({key: array[:length] for key, array in arrays.items()}, following, False, False)
    steps = store.accept(steps, length)
    breaks = np.flatnonzero((np.diff(serials) != 1) | steps.last[:-1] | steps.first[1:]) + 1
    for start, stop in pairwise([*np.union1d(breaks, range(0, length, store.capacity)).tolist(), length]):
        yield int(serials[start]), steps.pick(slice(start, stop)), part
