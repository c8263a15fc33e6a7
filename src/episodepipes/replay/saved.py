"""A buffer's episodes outside it: in a folder, or in a state."""

import heapq
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import PipeError, StateError
from episodepipes.core.arrays import Ints, as_array
from episodepipes.core.column import ArrayColumn
from episodepipes.core.episode import Episode
from episodepipes.formats.common.stored import REPLAY_STEP
from episodepipes.formats.npz.format import Npz
from episodepipes.reading.reader import StepReader
from episodepipes.replay.columns import view_key, view_rows
from episodepipes.replay.spans import Spans
from episodepipes.replay.steps import Step, parse_steps
from episodepipes.replay.store import SERIAL, Restored, StepStore
from episodepipes.storage.file import as_file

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


def close_open_episodes(episodes: list[Episode]) -> Iterator[Episode]:
    """The last file of each episode that never ended, with its end marked."""
    parts = sorted(episodes, key=lambda episode: int(episode.meta["replay/first_step"]))
    for last in {int(episode.meta["replay/episode"]): episode for episode in parts}.values():
        if not last["is_last"][-1]:
            yield replace(last, columns={**last.columns, "is_last": ArrayColumn(np.arange(len(last)) == len(last) - 1)})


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


def restore(store: StepStore, episodes: Iterable[Episode], gone: Iterable[Sequence[int]] = ()) -> None:
    """Add the newest steps again, in the order in which they came. `gone` is from `count_gone_steps`."""
    serials, skipped = {}, Counter({_count(env): _count(steps) for env, steps in gone})
    for episode in episodes:
        check_version(episode.meta.get("replay/version"), episode.location)
        with name_damage(episode.location):
            store.begun = max(store.begun, _marks(episode)[1] + 1)
            serials[episode] = list(map(_count, episode[REPLAY_STEP][[0, -1]]))
    end = max((last for _, last in serials.values()), default=-1) + 1
    recent, count = [], 0
    for episode in sorted(serials, key=lambda episode: -serials[episode][1]):
        if count < store.capacity or serials[episode][1] >= end - store.capacity:
            recent.append(episode)
            count += len(episode)
        else:
            skipped[_count(episode.meta["replay/env"])] += len(episode)
    for env, steps_before in skipped.items():
        store.lanes.skip(store.lanes.of([env]), steps_before)
    store.added = max(end - count, 0)  # so that the next step's serial follows all that are saved
    stretches = (_stretches(episode, serials[episode][0], store) for episode in recent)
    for _, steps, (env, number, origin) in heapq.merge(*stretches, key=lambda item: item[0]):
        if steps is not None:
            store.add_stretch(steps, store.lanes.of([env])[0], len(steps.first), Restored(number, origin))


def _count(value: Any) -> int:
    if not 0 <= (count := operator.index(value)) < 2**48:
        raise ValueError(f"{count} is no count of steps or episodes")
    return count


def _marks(episode: Episode) -> list[int]:
    return [_count(episode.meta[f"replay/{name}"]) for name in ("env", "episode", "first_step")]


def _stretches(episode: Episode, first: int, store: StepStore) -> Iterator[tuple[int, Step | None, list[int]]]:
    """The steps between which no other episode's came, each with the serial of their first."""
    marks, length = _marks(episode), len(episode)
    yield first, None, marks  # the episode is not read until its turn comes
    with StepReader().episode():
        arrays = {key: episode[key][:] for key in episode}
    serials = arrays.pop(REPLAY_STEP)
    following = {key: array[1:] for key, array in arrays.items() if len(array) > length}
    steps, _ = parse_steps({key: array[:length] for key, array in arrays.items()}, following, False, False)
    steps = store.accept(steps, length)
    breaks = np.flatnonzero((np.diff(serials) != 1) | steps.last[:-1] | steps.first[1:]) + 1
    for start, stop in pairwise([*np.union1d(breaks, range(0, length, store.capacity)).tolist(), length]):
        yield int(serials[start]), steps.pick(slice(start, stop)), marks
