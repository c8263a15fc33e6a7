"""Episodes that are still being collected."""

import threading
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar, overload

import numpy as np
import torch
from numpy.typing import DTypeLike

from episodepipes.base.errors import DataWarning, at_least
from episodepipes.chain.link import Link, Place, Traits
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.stage import Passthrough, Stage
from episodepipes.chain.view import View
from episodepipes.core.arrays import as_array
from episodepipes.core.episode import Episode
from episodepipes.formats.stored import REPLAY_STEP
from episodepipes.pipes.replay import saved
from episodepipes.pipes.replay.feed import Feed
from episodepipes.pipes.replay.lane import Run
from episodepipes.pipes.replay.steps import parsed
from episodepipes.pipes.replay.store import Store
from episodepipes.pipes.replay.weights import Priorities, Recency, SavedPriorities
from episodepipes.storage.file import Location, resolve

T = TypeVar("T")


class ReplayBuffer:
    """The latest `capacity` steps of any number of environments, as a source for `sample`. Threads may share it.

    Each batch is drawn from the buffer as it is then, unfinished episodes included. A written row never changes.

    - Sampling needs `min_steps` steps and one whole window. It waits up to `wait` seconds for them, and then raises.
    - The first step sets each key's shape, and its dtype unless `dtypes` does.
    - With `directory`, an episode is saved when it ends and every `save_every` steps until then, and what is there is
      restored. Episodes that were open come back as truncated.

    >>> import episodepipes as ep
    >>> buffer = ReplayBuffer(1000)
    >>> for t in range(3):
    ...     buffer.add({"obs": t, "reward": 0.5}, following={"obs": t + 1})
    >>> batches = buffer | ep.sample(3) | ep.batch(1) | ep.collate({"obs": "obs", "next": ep.Field("obs", 1)})
    >>> batches.peek()["next"].tolist()
    [[1, 2, 3]]
    """

    def __init__(
        self,
        capacity: int,
        *,
        min_steps: int = 1,
        wait: float = 0.0,
        dtypes: Mapping[str, DTypeLike] | None = None,
        directory: Location | None = None,
        save_every: int = 1000,
    ) -> None:
        at_least(1, capacity=capacity, min_steps=min_steps, save_every=save_every)
        if min_steps > capacity:
            raise ValueError(f"min_steps={min_steps} is more than the capacity of {capacity}.")
        self.capacity, self.min_steps, self.wait = int(capacity), min_steps, wait
        self._dtypes, self._save_every = dict(dtypes or {}), save_every
        self._store_ = Store(self.capacity, self._dtypes)
        self._changed_ = threading.Condition()
        self._saving = threading.Lock()
        self._unsaved: dict[tuple[int, int], tuple[Episode, dict[str, int]]] = {}
        self._priorities: Priorities | None = None
        self._warned = False
        self._folder: saved.Folder | None = None
        if directory is not None:
            self._open(directory)

    def _open(self, directory: Location) -> None:
        remote, path = resolve(directory)
        if remote is not None:
            raise ValueError(f"{directory}: a buffer is saved only to a local folder.")
        folder = saved.Folder(path)
        try:
            found = folder.episodes()
            saved.restore(self._store_, found)
            for env in self._store_.lanes:
                self._store_.end(env)
            for episode in saved.left_open(found):
                folder.write(episode, episode.meta)
        except BaseException:
            folder.close()
            raise
        self._folder = folder

    def add(
        self,
        step: Mapping[str, Any],
        *,
        following: Mapping[str, Any] | None = None,
        terminated: bool = False,
        truncated: bool = False,
        env: int = 0,
    ) -> None:
        """Copy in one step of environment number `env`. A step that does not fit is refused, and changes nothing.

        `following` gives the next value of some keys, which an offset of 1 then reaches; it is stored once. A step
        that does not start from it begins a new episode. The keys "is_first", "is_last" and "is_terminal" are the
        buffer's own: in a step, they act as flags.
        """
        at_least(0, env=env)
        checked = parsed(step, following, terminated, truncated)
        with self._changed_:
            if self._folder is not None and (oldest := self._store_.leaving()) and oldest.open:
                self._note([oldest] if oldest.saved <= oldest.start else [], 0)  # while its unsaved steps are all here
            self._note(self._store_.add(checked, int(env)), self._save_every)
            self._changed_.notify_all()
        self._save()
        if self._store_.drifted is not None and not self._warned:
            self._warned = True
            warnings.warn(
                f'Episodes are being cut short: a step\'s "{self._store_.drifted}" is not the following= value of the '
                "step before. Pass the very same values both times, and normalise after sampling, not before adding. "
                "Where an episode does end, pass terminated= or truncated=.",
                DataWarning,
                stacklevel=2,
            )

    def end_episode(self, env: int = 0) -> None:
        """Close the environment's open episode, if it has one, as truncated."""
        with self._changed_:
            self._note(self._store_.end(env), 0)
        self._save()

    def _note(self, runs: list[Run], every: int) -> None:
        """A file is written whole each time, so a long episode is saved at ever greater intervals."""
        for run in runs if self._folder is not None else ():
            due = not run.open or run.stop - run.saved >= (every and max(every, (run.stop - run.start) // 8))
            start = run.part if run.part >= run.start else run.saved  # a file is never rewritten with fewer steps
            if due and start < run.stop:
                self._unsaved[run.number, start] = saved.snapshot(run, start)
                run.part, run.saved = start, run.stop

    def _save(self) -> None:
        """Outside the lock, so that sampling goes on. What fails is tried again with the next step."""
        if not self._unsaved or self._folder is None:
            return
        with self._saving:
            for name, snapshot in list(self._unsaved.items()):
                self._folder.write(*snapshot)
                with self._changed_:
                    if self._unsaved[name] is snapshot:
                        del self._unsaved[name]

    def close(self) -> None:
        """Save the open episodes, and let go of the directory. What is added afterwards is only in memory."""
        with self._changed_:
            self._note([lane.run for lane in self._store_.lanes.values() if lane.run], 0)
        self._save()
        if self._folder is not None:
            self._folder.close()
        self._folder = None

    def recency(self, half_life: float) -> Recency:
        """Weights for `sample`, which halve for every `half_life` steps that came after a window's first."""
        return Recency(self, half_life)

    def priorities(self, alpha: float = 0.6) -> Priorities:
        """Weights for one `sample` stage, with `update(segment_id, priorities)` and `importance(segment_id, beta)`."""
        with self._changed_:
            self._priorities = self._priorities or Priorities(self, alpha)
        if self._priorities.alpha != alpha:
            raise ValueError(f"This buffer has priorities already, with alpha={self._priorities.alpha}.")
        return self._priorities

    def state_dict(self) -> dict[str, Any]:
        """A copy of every step, and the priorities, as plain data and tensors."""
        with self._changed_:
            store, weights = self._store_, self._priorities
            snapshots = [saved.snapshot(run, run.start) for run in store.runs.values() if run.start < run.stop]
            state: dict[str, Any] = {"version": saved.VERSION, "priorities": weights and weights._state_()}
        episodes = (saved.arrays_of(*snapshot) for snapshot in snapshots)
        return state | {"episodes": [{key: torch.from_numpy(array) for key, array in e.items()} for e in episodes]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the content. Open episodes stay open, until a step does not continue them."""
        if self._folder is not None:
            raise ValueError("A buffer with a directory restores itself from that, and takes no state.")
        store = Store(self.capacity, self._dtypes)
        with saved.damage_named("The state"):
            saved.check_version(state.get("version") if "episodes" in state else None, "The state")
            saved.restore(store, map(_as_episode, state["episodes"]))
            weights = SavedPriorities.of(state["priorities"], store.size) if state["priorities"] else None
        if weights:
            self.priorities(weights.alpha)
        with self._changed_:
            self._store_ = store
            if self._priorities:
                self._priorities._load_(weights)
            self._changed_.notify_all()

    def episodes(self) -> Pipe[Episode]:
        """A pipe of the episodes that are there when an epoch starts, oldest first. `buffer | stage` starts from it."""
        return Pipe(Link(_Live(Feed(self, None)), None))

    @overload
    def __or__(self, stage: Passthrough) -> Pipe[Episode]: ...
    @overload
    def __or__(self, stage: Stage[Episode, T]) -> Pipe[T]: ...
    def __or__(self, stage: Stage[Any, Any]) -> Pipe[Any]:
        return self.episodes() | stage

    def __len__(self) -> int:
        """In steps."""
        return self._store_.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_episode(tensors: Mapping[str, Any]) -> Episode:
    arrays = {key: as_array(tensor) for key, tensor in tensors.items()}
    meta = {key: arrays.pop(key) for key in list(arrays) if not np.ndim(arrays[key])}
    return Episode.from_arrays(arrays, id="An episode of the state", meta=meta, length_from=REPLAY_STEP)


class _Live(Stage[Any, Episode]):
    _name_ = "ReplayBuffer"

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        return replace(upstream, fixed=False, steady=False, blocking=True, live=(depth, self._feed))

    def _view_(self, upstream: View, place: Place) -> View:
        return upstream.listing(self._name_, self._feed.episodes())
