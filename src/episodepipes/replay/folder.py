"""A buffer's folder, and when its episodes are written there."""

import os
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from episodepipes.base.errors import StorageError
from episodepipes.core.arrays import Ints
from episodepipes.core.column import ArrayColumn
from episodepipes.core.episode import Episode
from episodepipes.formats.npz.writer import NpzWriter
from episodepipes.replay.catalogue import Catalogue
from episodepipes.replay.saved import SavedPart, Snapshot, describe_part, open_npz, read_arrays, restore, take_snapshots
from episodepipes.replay.store import StepStore
from episodepipes.replay.updates import Patch, Updates
from episodepipes.storage.atomic import clear_draft, replacing, write_errors
from episodepipes.storage.file import storage_errors
from episodepipes.storage.locks import lock


class Saver:
    """Restores a store from a folder, and from then on saves it there. It takes notes under the buffer's lock."""

    def __init__(self, path: str, store: StepStore, every: int, guard: AbstractContextManager[Any]) -> None:
        self._store, self._every, self._guard = store, every, guard
        self._unsaved: dict[tuple[int, int], Snapshot] = {}
        self._updates = Updates(store, every)
        self._saving, self.folder = threading.Lock(), EpisodeFolder(path)
        try:
            restore(store, parts := self.folder.list_parts(), self.folder.open)
            store.end(np.arange(len(store.lanes.env)))
            self.folder.end_open_episodes(parts)
            self.folder.catalogue.save()  # so that a job that is always killed does not open them all each time
        except BaseException:
            self.folder.close()
            raise

    def note_leaving(self, count: int | None) -> None:
        """Keep the unsaved steps that `count` new ones are about to push out."""
        if (leaving := self._store.find_leaving(count)) is not None:
            own, steps = np.atleast_1d(*leaving)
            self.note(own[(self._store.runs.open[own] > 0) & (self._store.runs.saved[own] <= steps)])
            self._updates.keep_leaving(own, steps)
        self._updates.advance(count or 1)

    def note_updated(self, slots: Ints) -> None:
        self._updates.note(slots)
        self._updates.advance(1)

    def note_all(self) -> None:
        """Queue everything that the folder lacks."""
        own = self._store.lanes.run
        self.note(own[own >= 0])
        self._updates.queue_all()

    def note_grown(self, own: Any) -> None:
        """Queue the grown runs that are due. A file is written whole, so a long episode is due ever more rarely."""
        runs, own = self._store.runs, np.atleast_1d(own)
        stops = runs.stop[own]
        due = stops - runs.saved[own] >= np.maximum(self._every, (stops - runs.start[own]) // 8)
        self.note(own[due | (runs.open[own] == 0)])

    def note(self, own: Any) -> None:
        """Queue these runs as they are now. A file is never rewritten with fewer steps."""
        if not len(own):
            return
        runs, own = self._store.runs, np.unique(own)
        starts = np.where(runs.part[own] >= runs.start[own], runs.part[own], runs.saved[own])
        own, starts = own[starts < runs.stop[own]], starts[starts < runs.stop[own]]
        for snapshot in take_snapshots(self._store, own, starts, self._guard):
            self._unsaved[snapshot.episode.number, snapshot.episode.first_step] = snapshot
        runs.part[own], runs.saved[own] = starts, runs.stop[own]

    def save(self) -> None:
        """Write what is queued, outside the lock so that sampling goes on. A failure is tried again next time."""
        if not self._unsaved and not self._updates.queue:
            return
        with self._saving:
            for name, snapshot in list(self._unsaved.items()):
                self.folder.write(*snapshot)
                with self._guard:
                    if self._unsaved[name] is snapshot:
                        del self._unsaved[name]
            for _ in range(self._updates.count_due()):
                self.folder.patch(self._updates.queue[0])
                self._updates.drop_first()


class EpisodeFolder:
    """A folder with one npz file an episode, named by its number; one that outgrows the buffer has several.

    One buffer has the folder at a time.
    """

    def __init__(self, path: str) -> None:
        self._path, self.catalogue, held = path, Catalogue(path), ExitStack()
        self._later_parts: defaultdict[int, set[int]] = defaultdict(set)
        """The first steps of an episode's files, but for 0."""
        with write_errors(path):
            os.makedirs(path, exist_ok=True)
            mine = held.enter_context(lock(os.path.join(path, ".buffer.lck")))
        if not mine:
            raise StorageError(f"{path}: another ReplayBuffer is using it; close that one, or give each its own.")
        self.close = weakref.finalize(self, _release, held, os.getpid())

    def list_parts(self) -> dict[str, SavedPart]:
        """What each file holds, by its name."""
        names = os.listdir(self._path)
        for draft in filter(None, (re.fullmatch(r"\.(.*)\.tmp\.lck", name) for name in names)):
            clear_draft(os.path.join(self._path, draft[1]))
        for part in filter(None, (re.fullmatch(r"(\d+)_(\d+)\.npz", name) for name in names)):
            self._later_parts[int(part[1])].add(int(part[2]))
        with storage_errors(self._path):
            return self.catalogue.list_parts(sorted(name for name in names if name.endswith(".npz") and name[0] != "."))

    def open(self, name: str) -> Episode:
        return open_npz(os.path.join(self._path, name))

    def end_open_episodes(self, parts: Mapping[str, SavedPart]) -> None:
        """Mark the end in the last file of each episode that never ended."""
        lasts = {parts[name].number: name for name in sorted(parts, key=lambda name: parts[name].first_step)}
        for episode in (self.open(name) for name in lasts.values() if not parts[name].ended):
            flags = ArrayColumn(np.arange(len(episode)) == len(episode) - 1)
            self.write(replace(episode, columns={**episode.columns, "is_last": flags}), episode.meta)

    def write(self, episode: Episode, marks: Mapping[str, int]) -> None:
        part = describe_part(episode, marks)
        with write_errors(path := self._path_of(part.number, part.first_step)):
            with replacing(path) as stream, NpzWriter(stream) as writer:
                for key, array in read_arrays(episode, marks).items():
                    writer.add(key, array, compress=True)
            self.catalogue.note(os.path.basename(path), part)
        if part.first_step:
            self._later_parts[part.number].add(part.first_step)

    def patch(self, patch: Patch) -> None:
        """Replace values in the files of an episode. Steps that are in none, or whose file was removed, are left."""
        starts = np.array(sorted({0, *self._later_parts.get(patch.number, ())}))
        parts = starts[starts.searchsorted(patch.steps, "right") - 1]
        for start in np.unique(parts).tolist():
            if not os.path.exists(path := self._path_of(patch.number, start)):
                continue
            episode = open_npz(path)
            inside = (parts == start) & (patch.steps < start + len(episode))
            columns = dict(episode.columns)
            for key, values in patch.values.items():
                array = episode[key][:].copy()
                array[patch.steps[inside] - start] = values[inside]
                columns[key] = ArrayColumn(array)
            self.write(replace(episode, columns=columns), episode.meta)

    def _path_of(self, number: int, start: int) -> str:
        return os.path.join(self._path, f"{number}_{start}.npz" if start else f"{number}.npz")


_inherited: list[ExitStack] = []


def _release(held: ExitStack, pid: int) -> None:
    if os.getpid() == pid:
        held.close()
    else:  # a forked child must not unlock the parent's folder
        _inherited.append(held)
