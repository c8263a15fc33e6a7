"""The machinery of a `ReplayBuffer`: its steps, with the lock, the folder and the weights that go with them."""

import threading
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, DataWarning, at_least, printable, quoted
from episodepipes.core.aligning import Pooled
from episodepipes.core.arrays import as_plain
from episodepipes.core.episode import Episode
from episodepipes.core.renaming import rename_keys
from episodepipes.reading.reader import StepReader
from episodepipes.replay import saved
from episodepipes.replay.chances import PriorityTree, SavedPriorities
from episodepipes.replay.folder import Saver
from episodepipes.replay.follower import Follower
from episodepipes.replay.ids import NamedRows, Owner
from episodepipes.replay.imported import Following, pieces_of, steps_before
from episodepipes.replay.lanes import EXTENDED
from episodepipes.replay.newest import NewSteps
from episodepipes.replay.steps import KeyRules, Step, flags, flatten_arrays, parse_step, parse_steps
from episodepipes.replay.store import Restored, StepStore
from episodepipes.replay.write_back import unfold_steps, write_back
from episodepipes.storage.file import Location, resolve
from episodepipes.tensors.values import to_tensor


class Ring:
    """`ReplayBuffer` documents the methods that it passes on. `lock` guards the store, the queue and the priorities."""

    def __init__(self, capacity: int, rules: KeyRules, min_steps: int, wait: float) -> None:
        self.capacity, self.min_steps, self.wait = capacity, min_steps, wait
        self.store, self.lock, self.owner = StepStore(capacity, rules), threading.RLock(), Owner()
        self.queue, self.saves_queue = NewSteps(), False
        self.priorities: PriorityTree | None = None
        self.batch_lanes = np.empty(0, np.int64)
        """The lanes of the environments that `add_batch` was last given."""
        self._followers: list[Follower] = []
        self._saver: Saver | None = None
        self._warned = False

    def open_folder(self, directory: Location, save_every: int) -> None:
        """Restore the steps that are in a folder, and from now on save there."""
        path = _local_path(directory, "is saved only to")
        self._saver = Saver(path, self.store, save_every, self.lock)
        self.owner, self.queue = Owner.of_folder(path), NewSteps.load(None, self.store)

    def add(
        self, step: Mapping[str, Any], following: Mapping[str, Any] | None, terminated: bool, truncated: bool, env: int
    ) -> None:
        checked = parse_step(step, following, terminated, truncated)
        with self.lock:
            store = self.store
            if (lane := store.lanes.by_env.get(env)) is None:
                at_least(0, env=env)
            checked = store.accept(checked)
            self._put(store.add, checked, store.lanes.of([int(env)])[0] if lane is None else lane, None)
        self._finish()

    def add_batch(
        self, steps: Mapping[str, Any], following: Mapping[str, Any] | None, terminated: Any, truncated: Any, where: Any
    ) -> None:
        checked, count = parse_steps(steps, following, terminated, truncated)
        chosen = None if where is None else flags(where, count, "where")
        with self.lock:
            store, lanes = self.store, self.batch_lanes
            if count != len(lanes) and (store.lanes.run[lanes] >= 0).any():
                raise DataError(
                    f"The steps are of {count} environments, but the episodes under way are of {len(lanes)}; "
                    "end those first, with end_episode()."
                )
            checked = store.accept(checked, count)
            if count != len(lanes):
                lanes = self.batch_lanes = store.lanes.of(range(count))
            if chosen is not None and not chosen.all():
                checked, lanes = checked.pick(chosen), lanes[chosen]
            for part in self._split(len(lanes)):
                self._put(store.add, checked.pick(part), lanes[part], len(lanes[part]))
        self._finish()

    def add_episode(
        self, following: Following, episode: Episode, start: int = 0, reader: StepReader | None = None
    ) -> None:
        """Copy in an episode's steps from `start` on. Episodes that may share a file should share a `reader`."""
        with self.lock:
            step_keys = self.store.keys
        try:
            with (reader or StepReader()).episode():
                pieces, origin = list(pieces_of(episode, following, step_keys, start)), steps_before(episode, start)
                if pieces:
                    self._pool_schema(rename_keys(episode, {key: key for key in pieces[0].values}), pieces[0])
            with self.lock:
                store = self.store
                for piece in [store.accept(piece, len(piece.first)) for piece in pieces]:
                    lane = store.lanes.of([EXTENDED])[0]
                    add = partial(store.add_stretch, restored=Restored(store.begun, origin) if origin else None)
                    for some in map(piece.pick, self._split(len(piece.first))):
                        self._put(add, some, lane, len(some.first))
                    origin = 0
        except DataError as error:
            error.add_note(printable(f"while adding {episode.location} to a buffer"))
            raise
        self._finish()

    def _pool_schema(self, episode: Episode, steps: Step) -> None:
        """Take in what an episode declares of its keys, unless that or its steps do not fit the buffer."""
        with self.lock:
            pooled = self.store.pooled.add(episode)
            self.store.accept(steps, len(steps.first))
            self.store.pooled = pooled

    def follow(self, folder: Location, following: Following, every: float) -> None:
        if self._saver is not None:
            raise ValueError("A buffer that follows a folder fills from that again, and takes no directory=.")
        follower = Follower(
            _local_path(folder, "follows only"), every, self.capacity, partial(self.add_episode, following)
        )
        follower.look()
        self._followers.append(follower)

    def catch_up(self) -> None:
        """Add what is new in the folders that are followed."""
        for follower in self._followers:
            follower.look()

    def _split(self, count: int) -> list[slice]:
        """Cut so many steps into parts that fit the capacity, as more at once would push out one another."""
        return [slice(start, start + self.capacity) for start in range(0, count, self.capacity)]

    def _put(self, add: Callable[..., tuple[Any, Any]], step: Step, lanes: Any, count: int | None) -> None:
        if self._saver is not None:
            self._saver.note_leaving(count)
        cut, grown = add(step, lanes, count)
        if self._saver is not None:
            self._saver.note(cut)
            self._saver.note_grown(grown)

    def _finish(self) -> None:
        """Do what follows a change and needs no lock."""
        if (saver := self._saver) is not None:
            saver.save()
        if self.store.drifted and not self._warned:
            self._warned = True
            warnings.warn(
                f"Adding is slow: {quoted(self.store.drifted)} differs a little from the following= value of the "
                "step before, so the two must be compared closely before the episode goes on from that value. "
                "Pass the very same values both times.",
                DataWarning,
                stacklevel=4,
            )

    def end_episode(self, env: int) -> None:
        with self.lock:
            store = self.store
            ended = store.end(store.lanes.of([env] if env in store.lanes.by_env else []))
            if self._saver is not None:
                self._saver.note(ended)
        self._finish()

    def update(self, segment_ids: Any, values: Mapping[str, Any], time_first: bool, mask: Any) -> None:
        arrays = flatten_arrays(values)
        if np.ndim(segment_ids) == 3:
            arrays, mask = unfold_steps(np.shape(segment_ids)[:2], arrays, mask)
        with self.lock:
            store, rows = self.store, self.find_rows(segment_ids)
            if other := [key for key in arrays if key not in store.rules.writable]:
                raise DataError(f"update() cannot replace {quoted(other)}; name such keys in the buffer's writable=.")
            if store.keys is not None and arrays:
                written = write_back(store, rows, arrays, time_first, mask)
                if self._saver is not None:
                    self._saver.note_updated(written)
        self._finish()

    def find_rows(self, segment_ids: Any) -> NamedRows:
        return self.owner.find_rows(segment_ids, self.store)

    def takes_ids(self) -> bool:
        """Whether anything may be updated by a batch's `segment_id`."""
        return bool(self.store.rules.writable or self.priorities)

    def close(self) -> None:
        self._followers = []
        if (saver := self._saver) is not None:
            with self.lock:
                saver.note_all()
            saver.save()
            saver.folder.catalogue.save()
            saver.folder.close()
            self._saver = None

    def keep_priorities(self, alpha: float) -> PriorityTree:
        """Give the priorities, which are kept from the first call on."""
        with self.lock:
            self.priorities = self.priorities or PriorityTree(self.capacity, alpha)
        if self.priorities.alpha != alpha:
            raise ValueError(f"This buffer has priorities already, with alpha={self.priorities.alpha}.")
        return self.priorities

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            store, weights, runs = self.store, self.priorities, self.store.runs.here()
            snapshots = saved.take_snapshots(store, runs, store.runs.start[runs], self.lock)
            state: dict[str, Any] = {"version": saved.VERSION, "priorities": weights and weights.state(store)}
            state |= {"owner": self.owner.state(), "gone": saved.count_gone_steps(store)}
            if store.pooled.schema.meanings:
                state["schema"] = store.pooled.as_plain()
            if self.saves_queue:
                state["newest"] = self.queue.state(store)
        episodes = (saved.read_arrays(*snapshot) for snapshot in snapshots)
        return state | {"episodes": [{key: to_tensor(array) for key, array in e.items()} for e in episodes]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._saver is not None:
            raise ValueError("A buffer with a directory restores itself from that, and takes no state.")
        store = StepStore(self.capacity, self.store.rules)
        with saved.name_damage("The state"):
            state = {key: value if key == "episodes" else as_plain(value) for key, value in state.items()}
            saved.check_version(state.get("version") if "episodes" in state else None, "The state")
            episodes = list(map(saved.from_state, state["episodes"]))
            parts = dict(enumerate(map(saved.describe_part, episodes)))
            saved.restore(store, parts, episodes.__getitem__, state.get("gone", ()))
            weights = SavedPriorities.of(state["priorities"], store.size) if state["priorities"] else None
            queue = NewSteps.load(state.get("newest"), store)
            owner, store.pooled = Owner.load(state.get("owner")), Pooled.of_plain(state.get("schema", {}))
        if weights:
            self.keep_priorities(weights.alpha)
        with self.lock:
            self.store, self.queue, self.batch_lanes = store, queue, self.batch_lanes[:0]
            self.owner = owner
            if self.priorities:
                self.priorities.load(store, weights)


def _local_path(location: Location, verb: str) -> str:
    remote, path = resolve(location)
    if remote is not None:
        raise ValueError(f"{location}: a buffer {verb} a local folder.")
    return path
