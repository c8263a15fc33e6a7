"""Episodes that are still being collected."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, overload

import numpy as np
import torch
from numpy.typing import DTypeLike

from episodepipes.base.errors import DataError, DataWarning, at_least, lists_of_names, printable, quoted
from episodepipes.chain.link import Link
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.stage import Passthrough, Stage
from episodepipes.core.episode import Episode
from episodepipes.replay import saved
from episodepipes.replay.folder import Saver
from episodepipes.replay.follower import Follower
from episodepipes.replay.ids import NamedRows, Owner
from episodepipes.replay.imported import Following, pieces_of, steps_before
from episodepipes.replay.lanes import EXTENDED
from episodepipes.replay.newest import NewestFirst, Queue
from episodepipes.replay.priorities import Priorities, SavedPriorities
from episodepipes.replay.source import BufferSource
from episodepipes.replay.steps import Rules, Step, arrays_in, flags, parsed, parsed_batch
from episodepipes.replay.store import Restored, Store
from episodepipes.replay.weights import Recency, StepWeights
from episodepipes.replay.write_back import write_back
from episodepipes.storage.file import Location, resolve

T = TypeVar("T")


class ReplayBuffer:
    """The latest `capacity` steps of any number of environments, as a source for `sample`. Threads may share it.

    Each batch is drawn from the buffer as it is then, unfinished episodes included.

    - Sampling needs `min_steps` steps and one whole window. It waits up to `wait` seconds for them, and then raises.
    - The first step sets each key's shape, and its dtype unless `dtypes` does.
    - With `directory`, an episode is saved when it ends and every `save_every` steps until then, and what is there is
      restored. Episodes that were open come back as truncated. What `update` writes is saved too.
    - A written row never changes, but for the `writable` keys, which `update` replaces.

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
        writable: Sequence[str] = (),
    ) -> None:
        at_least(1, capacity=capacity, min_steps=min_steps, save_every=save_every)
        if min_steps > capacity:
            raise ValueError(f"min_steps={min_steps} is more than the capacity of {capacity}.")
        self.capacity, self.min_steps, self.wait = int(capacity), min_steps, wait
        lists_of_names(writable=writable)
        self._store_ = Store(self.capacity, Rules(dict(dtypes or {}), tuple(writable)))
        self._lock_, self._queue_ = threading.RLock(), Queue()
        self._batch_lanes_ = np.empty(0, np.int64)
        self._priorities: Priorities | None = None
        self._followers: list[Follower] = []
        self._warned = self._queues = False
        self._saver: Saver | None = None
        self._owner_ = Owner()
        if directory is not None:
            path = _local(directory, "is saved only to")
            self._saver = Saver(path, self._store_, save_every, self._lock_)
            self._owner_ = Owner.of_folder(path)
            self._queue_ = Queue.loaded(None, self._store_)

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
        that starts elsewhere begins a new episode, and one that has only drifted a little goes on from it. The keys
        "is_first", "is_last" and "is_terminal" are the buffer's own: in a step, they act as flags.
        """
        checked = parsed(step, following, terminated, truncated)
        with self._lock_:
            store = self._store_
            if (lane := store.lanes.by_env.get(env)) is None:
                at_least(0, env=env)
            checked = store.accepted(checked)
            self._put(store.add, checked, store.lanes.of([int(env)])[0] if lane is None else lane, None)
        self._finish()

    def add_batch(
        self,
        steps: Mapping[str, Any],
        *,
        following: Mapping[str, Any] | None = None,
        terminated: Any = False,
        truncated: Any = False,
        where: Any = None,
    ) -> None:
        """`add` for environments 0, 1, ... at once, which are the first axis of every array or tensor.

        A flag is one for all, or one for each. Those that are false in `where` add nothing, as while they reset.
        The number of environments cannot change while any of them has an open episode.
        """
        checked, count = parsed_batch(steps, following, terminated, truncated)
        chosen = None if where is None else flags(where, count, "where")
        with self._lock_:
            store, lanes = self._store_, self._batch_lanes_
            if count != len(lanes) and (store.lanes.run[lanes] >= 0).any():
                raise DataError(
                    f"The steps are of {count} environments, but the episodes under way are of {len(lanes)}; "
                    "end those first, with end_episode()."
                )
            checked = store.accepted(checked, count)
            if count != len(lanes):
                lanes = self._batch_lanes_ = store.lanes.of(range(count))
            if chosen is not None and not chosen.all():
                checked, lanes = checked.some(chosen), lanes[chosen]
            for part in self._parts(len(lanes)):
                self._put(store.add, checked.some(part), lanes[part], len(lanes[part]))
        self._finish()

    def extend(self, episodes: Iterable[Episode], *, following: Following = None) -> None:
        """Copy in finished episodes, as from any pipe. A key "is_terminal" says which are terminated.

        `following` names the keys whose next value is kept: by default those that the buffer has one for, or in an
        empty buffer those with a final row. `{"obs": "next_obs"}` takes it from another key. Where an episode has
        none for its last step, that step repeats its own if it is terminal, and otherwise becomes the final row.
        """
        for episode in episodes:
            if not isinstance(episode, Episode):
                raise TypeError(f"extend takes episodes, not {type(episode).__name__}.")
            self._extend(following, episode, 0)

    def _extend(self, following: Following, episode: Episode, start: int) -> None:
        with self._lock_:
            schema = self._store_.schema
        try:
            pieces, origin = list(pieces_of(episode, following, schema, start)), steps_before(episode, start)
            with self._lock_:
                store = self._store_
                for piece in [store.accepted(piece, len(piece.first)) for piece in pieces]:
                    lane = store.lanes.of([EXTENDED])[0]
                    add = partial(store.add_stretch, restored=Restored(store.begun, origin) if origin else None)
                    for some in map(piece.some, self._parts(len(piece.first))):
                        self._put(add, some, lane, len(some.first))
                    origin = 0
        except DataError as error:
            error.add_note(printable(f"while adding {episode.location} to a buffer"))
            raise
        self._finish()

    def follow(self, folder: Location, *, following: Following = None, every: float = 1.0) -> None:
        """`extend` with the npz files below a local folder, now and as other processes add more.

        Sampling looks for them at most `every` so many seconds. A file that is still being written waits its turn,
        and what a file gains later comes as an episode of its own.
        """
        if self._saver is not None:
            raise ValueError("A buffer that follows a folder fills from that again, and takes no directory=.")
        follower = Follower(_local(folder, "follows only"), every, self.capacity, partial(self._extend, following))
        follower.look()
        self._followers.append(follower)

    def _catch_up_(self) -> None:
        for follower in self._followers:
            follower.look()

    def _parts(self, count: int) -> list[slice]:
        """More steps at once than the capacity would push out one another."""
        return [slice(start, start + self.capacity) for start in range(0, count, self.capacity)]

    def _put(self, add: Callable[..., tuple[Any, Any]], step: Step, lanes: Any, count: int | None) -> None:
        if self._saver is not None:
            self._saver.note_leaving(count)
        cut, grown = add(step, lanes, count)
        if self._saver is not None:
            self._saver.note(cut)
            self._saver.note_grown(grown)

    def _finish(self) -> None:
        if (saver := self._saver) is not None:
            saver.save()
        if self._store_.drifted and not self._warned:
            self._warned = True
            warnings.warn(
                f"Adding is slow: {quoted(self._store_.drifted)} differs a little from the following= value of the "
                "step before, so the two must be compared closely before the episode goes on from that value. "
                "Pass the very same values both times.",
                DataWarning,
                stacklevel=3,
            )

    def end_episode(self, env: int = 0) -> None:
        """Close the environment's open episode, if it has one, as truncated."""
        with self._lock_:
            store = self._store_
            ended = store.end(store.lanes.of([env] if env in store.lanes.by_env else []))
            if self._saver is not None:
                self._saver.note(ended)
        self._finish()

    def update(
        self, segment_ids: Any, values: Mapping[str, Any], *, time_first: bool = False, mask: Any = None
    ) -> None:
        """Replace `writable` keys of a batch's rows, by its `segment_id`.

        Values are `[B, T, ...]` from each row's start, or `[B, ...]` for one step each. Give the batch's `mask` if
        it has padding. Rows of other sources, and steps that have left, are passed over. Where rows overlap, the later
        holds. Batches that were delivered do not change.
        """
        arrays = arrays_in(values)
        with self._lock_:
            store, rows = self._store_, self._find_rows_(segment_ids)
            if other := [key for key in arrays if key not in store.rules.writable]:
                raise DataError(f"update() cannot replace {quoted(other)}; name such keys in the buffer's writable=.")
            if store.schema is not None and arrays:
                written = write_back(store, rows, arrays, time_first, mask)
                if self._saver is not None:
                    self._saver.note_updated(written)
        self._finish()

    def _find_rows_(self, segment_ids: Any) -> NamedRows:
        return self._owner_.find_rows(segment_ids, self._store_)

    def _takes_ids_(self) -> bool:
        return bool(self._store_.rules.writable or self._priorities)

    def close(self) -> None:
        """Save the open episodes and all updates, and let go of the directory. Later changes are only in memory."""
        self._followers = []
        if (saver := self._saver) is not None:
            with self._lock_:
                saver.note_all()
            saver.save()
            saver.folder.close()
            self._saver = None

    def recency(self, half_life: float) -> Recency:
        """Weights for `sample`, which halve for every `half_life` steps that came after a window's first."""
        return Recency(self, half_life)

    def priorities(self, alpha: float = 0.6) -> Priorities:
        """Weights for one `sample` stage, with `update(segment_id, priorities)` and `importance(segment_id, beta)`."""
        with self._lock_:
            self._priorities = self._priorities or Priorities(self, alpha)
        if self._priorities.alpha != alpha:
            raise ValueError(f"This buffer has priorities already, with alpha={self._priorities.alpha}.")
        return self._priorities

    def newest_first(self, then: StepWeights | None = None) -> NewestFirst:
        """Weights for one `sample` stage, which give each new step once before any is drawn, uniformly or by `then`.

        They come oldest first, in windows that do not overlap but for the last of an episode.
        """
        if then is not None and (not isinstance(then, StepWeights) or then._buffer_ is not self):
            raise TypeError("then must be this buffer's recency() or priorities().")
        self._queues = True
        return NewestFirst(then or StepWeights(self))

    def state_dict(self) -> dict[str, Any]:
        """A copy of every step, the priorities and the queue of new steps, as plain data and tensors."""
        with self._lock_:
            store, weights, runs = self._store_, self._priorities, self._store_.runs.here()
            snapshots = saved.snapshots(store, runs, store.runs.start[runs], self._lock_)
            state: dict[str, Any] = {"version": saved.VERSION, "priorities": weights and weights._state_()}
            state |= {"owner": self._owner_.state(), "gone": saved.steps_gone(store)}
            state |= {"newest": self._queue_.state(store)} if self._queues else {}
        episodes = (saved.arrays_of(*snapshot) for snapshot in snapshots)
        return state | {"episodes": [{key: torch.from_numpy(array) for key, array in e.items()} for e in episodes]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the content. Open episodes stay open, until a step does not continue them."""
        if self._saver is not None:
            raise ValueError("A buffer with a directory restores itself from that, and takes no state.")
        store = Store(self.capacity, self._store_.rules)
        with saved.damage_named("The state"):
            saved.check_version(state.get("version") if "episodes" in state else None, "The state")
            saved.restore(store, map(saved.from_state, state["episodes"]), state.get("gone", ()))
            weights = SavedPriorities.of(state["priorities"], store.size) if state["priorities"] else None
            queue = Queue.loaded(state.get("newest"), store)
            owner = Owner.loaded(state.get("owner"))
        if weights:
            self.priorities(weights.alpha)
        with self._lock_:
            self._store_, self._queue_, self._batch_lanes_ = store, queue, self._batch_lanes_[:0]
            self._owner_ = owner
            if self._priorities:
                self._priorities._load_(weights)

    def episodes(self) -> Pipe[Episode]:
        """A pipe of the episodes that are there when an epoch starts, oldest first. `buffer | stage` starts from it."""
        return Pipe(Link(BufferSource(self), None))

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


def _local(location: Location, verb: str) -> str:
    remote, path = resolve(location)
    if remote is not None:
        raise ValueError(f"{location}: a buffer {verb} a local folder.")
    return path
