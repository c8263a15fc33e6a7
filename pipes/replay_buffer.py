"""Episodes that are still being collected."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, overload

from numpy.typing import DTypeLike

from episodepipes.base.errors import at_least, lists_of_names
from episodepipes.chain.link import Link
from episodepipes.chain.pipe import Pipe, walk
from episodepipes.chain.stage import Passthrough, Stage
from episodepipes.core.episode import Episode
from episodepipes.core.freshness import settle_stale
from episodepipes.core.origins import origin_of
from episodepipes.reading.reader import StepReader
from episodepipes.replay.chances import Recency, Uniform
from episodepipes.replay.ids import find_ids
from episodepipes.replay.imported import Following
from episodepipes.replay.ring import Ring
from episodepipes.replay.source import BufferSource
from episodepipes.replay.steps import KeyRules
from episodepipes.replay.weights import Priorities, StepWeights
from episodepipes.storage.file import Location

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
        lists_of_names(writable=writable)
        self.capacity = int(capacity)
        self._ring = Ring(self.capacity, KeyRules(dict(dtypes or {}), tuple(writable)), min_steps, wait)
        self._priorities: Priorities | None = None
        if directory is not None:
            self._ring.open_folder(directory, save_every)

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
        self._ring.add(step, following, terminated, truncated, env)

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
        self._ring.add_batch(steps, following, terminated, truncated, where)

    def extend(self, episodes: Iterable[Episode], *, following: Following = None) -> None:
        """Copy in finished episodes, as from any pipe. A key "is_terminal" says which are terminated.

        `following` names the keys whose next value is kept: by default those that the buffer has one for, or in an
        empty buffer those with a final row. `{"obs": "next_obs"}` takes it from another key. Where an episode has
        none for its last step, that step repeats its own if it is terminal, and otherwise becomes the final row.
        """
        reader = StepReader()
        if isinstance(episodes, Pipe):
            episodes = walk(episodes)
        for episode in episodes:
            if not isinstance(episode, Episode):
                raise TypeError(f"extend takes episodes, not {type(episode).__name__}.")
            self._ring.add_episode(following, settle_stale(episode, "a buffer"), reader=reader)

    def follow(self, folder: Location, *, following: Following = None, every: float = 1.0) -> None:
        """`extend` with the npz files below a local folder, now and as other processes add more.

        Sampling looks for them at most `every` so many seconds. A file that is still being written waits its turn,
        and what a file gains later comes as an episode of its own.
        """
        self._ring.follow(folder, following, every)

    def end_episode(self, env: int = 0) -> None:
        """Close the environment's open episode, if it has one, as truncated."""
        self._ring.end_episode(env)

    def update(
        self, segment_ids: Any, values: Mapping[str, Any], *, time_first: bool = False, mask: Any = None
    ) -> None:
        """Replace `writable` keys of a batch's rows. Give the batch, or else its `segment_id` and `mask`.

        Values are `[B, T, ...]` from each row's start, or `[B, ...]` for one step each. Time comes first if it does in
        the batch; say `time_first` of ids, or of a batch that `jit` has returned. Rows of other sources, and steps
        that have left, are passed over. Where rows overlap, the later holds. Delivered batches do not change.
        """
        if isinstance(segment_ids, Mapping):
            mask = segment_ids.get("mask") if mask is None else mask
            time_first = time_first or any(origin_of(*entry).time_first for entry in segment_ids.items())
        self._ring.update(find_ids(segment_ids), values, time_first, mask)

    def close(self) -> None:
        """Save the open episodes and all updates, and let go of the directory. Later changes are only in memory."""
        self._ring.close()

    def recency(self, half_life: float) -> StepWeights:
        """Weights for `sample`, which halve for every `half_life` steps that came after a window's first."""
        return StepWeights(self._ring, Recency(half_life))

    def priorities(self, alpha: float = 0.6) -> Priorities:
        """Weights for one `sample` stage, with `update(batch, priorities)` and `importance(batch, beta)`."""
        tree = self._ring.keep_priorities(alpha)
        self._priorities = self._priorities or Priorities(self._ring, tree)
        return self._priorities

    def newest_first(self, then: StepWeights | None = None) -> StepWeights:
        """Weights for one `sample` stage, which give each new step once before any is drawn, uniformly or by `then`.

        They come oldest first, in windows that do not overlap but for the last of an episode.
        """
        if then is not None and (not isinstance(then, StepWeights) or then.ring is not self._ring):
            raise TypeError("then must be this buffer's recency() or priorities().")
        self._ring.saves_queue = True
        return StepWeights(self._ring, then.chances if then else Uniform(), newest_first=True)

    def state_dict(self) -> dict[str, Any]:
        """A copy of every step, the priorities and the queue of new steps, as plain data and tensors."""
        return self._ring.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the content. Open episodes stay open, until a step does not continue them."""
        self._ring.load_state_dict(state)

    def episodes(self) -> Pipe[Episode]:
        """A pipe of the episodes that are there when an epoch starts, oldest first. `buffer | stage` starts from it."""
        return Pipe(Link(BufferSource(self._ring), None))

    @overload
    def __or__(self, stage: Passthrough) -> Pipe[Episode]: ...
    @overload
    def __or__(self, stage: Stage[Episode, T]) -> Pipe[T]: ...
    def __or__(self, stage: Stage[Any, Any]) -> Pipe[Any]:
        return self.episodes() | stage

    def __len__(self) -> int:
        """The number of steps in the buffer."""
        return self._ring.store.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
