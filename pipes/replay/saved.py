"""A buffer's episodes outside it: in a folder, or in a state."""

import heapq
import operator
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from episodepipes.base.errors import PipeError, StateError, StorageError
from episodepipes.core.episode import Episode
from episodepipes.formats.npz_writer import NpzWriter
from episodepipes.formats.stored import REPLAY_STEP
from episodepipes.pipes.read_npz import read_npz
from episodepipes.pipes.replay.columns import LastStep
from episodepipes.pipes.replay.lane import Run
from episodepipes.pipes.replay.steps import Step, parsed
from episodepipes.pipes.replay.store import Store
from episodepipes.pipes.source import source
from episodepipes.reading.fetch import scratch_reading
from episodepipes.storage.atomic import clear_draft, replacing, write_errors
from episodepipes.storage.locks import lock

VERSION = 1


def snapshot(run: Run, start: int) -> tuple[Episode, dict[str, int]]:
    marks = {"replay/version": VERSION, "replay/episode": run.number, "replay/env": run.lane.env}
    return run.episode(start, serial=REPLAY_STEP), marks | {"replay/first_step": start}


def arrays_of(episode: Episode, marks: Mapping[str, Any]) -> dict[str, Any]:
    return {key: episode[key][:] for key in episode} | {key: np.array(value) for key, value in marks.items()}


def left_open(episodes: list[Episode]) -> Iterator[Episode]:
    """The last file of each episode that never ended, with its end marked."""
    parts = sorted(episodes, key=lambda episode: int(episode.meta["replay/first_step"]))
    for last in {int(episode.meta["replay/episode"]): episode for episode in parts}.values():
        if not last["is_last"][-1]:
            yield replace(last, columns={**last.columns, "is_last": LastStep(len(last), True)})


def check_version(version: object, what: str) -> None:
    if version is None:
        raise StateError(f"{what} was not saved by a ReplayBuffer.")
    if version != VERSION:
        raise StateError(
            f"{what} has version {version} and this release reads version {VERSION}; upgrade episodepipes."
        )


@contextmanager
def damage_named(what: str) -> Iterator[None]:
    try:
        yield
    except PipeError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise StateError(f"{what} is damaged ({error!r}).") from error


def restore(store: Store, episodes: Iterable[Episode]) -> None:
    """Add the newest steps again, in the order in which they came."""
    serials = {}
    for episode in episodes:
        check_version(episode.meta.get("replay/version"), episode.location)
        with damage_named(episode.location):
            store.begun = max(store.begun, _marks(episode)[1] + 1)
            serials[episode] = list(map(_count, episode[REPLAY_STEP][[0, -1]]))
    end = max((last for _, last in serials.values()), default=-1) + 1
    recent, steps = [], 0
    for episode in sorted(serials, key=lambda episode: -serials[episode][1]):
        if steps < store.capacity or serials[episode][1] >= end - store.capacity:
            recent.append(episode)
            steps += len(episode)
    store.added = max(end - steps, 0)  # so that the next step's serial follows all that are saved
    for _, step, marks in heapq.merge(*(_steps(e, serials[e][0]) for e in recent), key=lambda item: item[0]):
        if step is not None:
            store.add(step, *marks)


def _count(value: Any) -> int:
    if not 0 <= (count := operator.index(value)) < 2**48:
        raise ValueError(f"{count} is no count of steps or episodes")
    return count


def _marks(episode: Episode) -> list[int]:
    return [_count(episode.meta[f"replay/{name}"]) for name in ("env", "episode", "first_step")]


def _steps(episode: Episode, first: int) -> Iterator[tuple[int, Step | None, list[int]]]:
    marks = _marks(episode)
    yield first, None, marks  # the episode is not read until its turn comes
    with scratch_reading():
        arrays = {key: episode[key][:] for key in episode}
    serials = arrays.pop(REPLAY_STEP).tolist()
    observed = [key for key, array in arrays.items() if len(array) > len(episode)]
    for t, serial in enumerate(serials):
        step = {key: array[t] for key, array in arrays.items()}
        yield serial, parsed(step, {key: arrays[key][t + 1] for key in observed}, False, False), marks


class Folder:
    """One npz file an episode, named by its number; one that outgrows the buffer has several.

    One buffer has the folder at a time.
    """

    def __init__(self, path: str) -> None:
        self._path, held = path, ExitStack()
        with write_errors(path):
            os.makedirs(path, exist_ok=True)
            mine = held.enter_context(lock(os.path.join(path, ".buffer.lck")))
        if not mine:
            raise StorageError(f"{path}: another ReplayBuffer is using it; close that one, or give each its own.")
        self.close = weakref.finalize(self, _release, held, os.getpid())

    def episodes(self) -> list[Episode]:
        names = os.listdir(self._path)
        for draft in filter(None, (re.fullmatch(r"\.(.*)\.tmp\.lck", name) for name in names)):
            clear_draft(os.path.join(self._path, draft[1]))
        paths = [os.path.join(self._path, name) for name in names if name.endswith(".npz") and name[0] != "."]
        return list(source(sorted(paths)) | read_npz())

    def write(self, episode: Episode, marks: Mapping[str, int]) -> None:
        number, start = marks["replay/episode"], marks["replay/first_step"]
        path = os.path.join(self._path, f"{number}_{start}.npz" if start else f"{number}.npz")
        with write_errors(path), replacing(path) as stream, NpzWriter(stream) as writer:
            for key, array in arrays_of(episode, marks).items():
                writer.add(key, array, compress=True)


_inherited: list[ExitStack] = []


def _release(held: ExitStack, pid: int) -> None:
    if os.getpid() == pid:
        held.close()
    else:  # a forked child must not unlock the parent's folder
        _inherited.append(held)
