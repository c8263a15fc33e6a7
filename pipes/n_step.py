"""Returns over several steps."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from episodepipes.base.errors import DataError, at_least, one_of, quoted
from episodepipes.base.session import Session
from episodepipes.chain.sieve import Skip
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column
from episodepipes.core.encoded import FromColumns
from episodepipes.core.episode import Episode, expect_episode, keys_under, missing_key
from episodepipes.core.rows import Slice
from episodepipes.core.slices import piece
from episodepipes.formats.flat.boundaries import as_flags
from episodepipes.pipes.pieces import Cutter


@dataclass(eq=False)
class n_step(Cutter[Episode]):
    """Make each step a transition over k steps: `n`, or as many as its episode has left.

    It adds "n_step/return", the float32 sum of those rewards discounted by `gamma`; "n_step/discount", which is
    `gamma ** k`, or 0 if they end in termination; and "n_step/done", true if they end the episode in any way. The
    observation to bootstrap from is `Field(key, n, pad="edge")`. A last row that starts no transition stops being
    a step, and stays within that offset's reach.

    - `offset` is 0 where a row's `reward` and flags result from the action taken at its observation (Gymnasium's
      order, DIAMOND, Minari), and 1 where they came with its observation (Dreamer, GenRL, DrQ-v2).
    - `terminal` names the flags of termination, or is None if every end is a time limit. `truncated` names those of
      time limits. A flag before the last row cuts the episode there, so no return, stack or offset crosses it.
    - `observation` names the keys that have a final row, if the data has one.
    - `name` replaces "n_step" in the new keys.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"reward": [1, 2, 4], "end": [0, 0, 1]})
    >>> steps = (ep.source([episode]) | ep.n_step(2, 0.5, offset=0, terminal="end")).peek()
    >>> [steps[f"n_step/{key}"][:].tolist() for key in ("return", "discount", "done")]
    [[2.0, 4.0, 4.0], [0.25, 0.0, 0.0], [False, True, True]]
    """

    n: int
    gamma: float
    _: KW_ONLY
    offset: Literal[0, 1]
    terminal: str | None
    truncated: str | None = None
    reward: str = "reward"
    observation: str | Sequence[str] = ()
    name: str = "n_step"

    stepwise = True

    def __post_init__(self) -> None:
        at_least(1, n=self.n)
        one_of((0, 1), offset=self.offset)
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {self.gamma}.")

    def _pieces(self, items: Iterator[Episode], skip: Skip) -> Iterator[Episode]:
        for item in items:
            episode = expect_episode(item, self)
            if earlier := [column for column in episode.columns.values() if isinstance(column, Discounts)]:
                yield self._with_returns(episode, 0, len(episode), earlier[0].ended, earlier[0].origin, extra=True)
                continue  # it is cut already
            terminal, truncated = _flags(episode, self.terminal), _flags(episode, self.truncated)
            observed = self._observed_(episode)
            rows = min(observed, len(episode[self.reward]), len(terminal)) if self.offset else len(episode)
            cuts = np.flatnonzero((terminal[: rows - 1] | truncated[: rows - 1]) if rows else []) + 1
            bounds = [0, *cuts.tolist(), rows]
            several = np.count_nonzero(np.diff(bounds) > 1) > 1  # a flag that stays on only cuts off single rows
            for start, stop in pairwise(bounds):
                origin = episode.first_step + start if several else 0
                ended = stop > start and bool(terminal[stop - 1])
                whole = not self.offset and (ended or (stop == rows and observed > rows))
                length = max(stop - start - (not whole), 0)
                yield self._with_returns(episode, start, length, ended, origin, extra=stop == rows or not whole)

    def _observed_(self, episode: Episode) -> int:
        """How many rows have an observation."""
        lengths = []
        for name in [self.observation] if isinstance(self.observation, str) else self.observation:
            if not (keys := keys_under(name, episode.columns)):
                raise missing_key(episode, name)
            lengths += [len(episode[key]) for key in keys]
        return min(lengths, default=len(episode))

    def _with_returns(
        self, episode: Episode, start: int, length: int, ended: bool, origin: int, *, extra: bool
    ) -> Episode:
        rewards = Slice(episode[self.reward], start + self.offset, length)
        added = {
            f"{self.name}/return": Returns(rewards, self.n, self.gamma, f'{episode.location}: "{self.reward}"'),
            f"{self.name}/discount": Discounts(length, self.n, self.gamma, ended, origin),
            f"{self.name}/done": Dones(length, self.n),
        }
        if taken := added.keys() & episode.keys():
            raise DataError(f"{episode.location}: has {quoted(sorted(taken))} already; pass another name=.")
        steps = piece(episode, start, length, extra=extra)
        return replace(steps, columns={**steps.columns, **added})


def _flags(episode: Episode, key: str | None) -> Array:
    if key is None:
        return np.zeros(len(episode) + 1, bool)
    return as_flags(episode[key][:], episode.location, key)


def as_rewards(rewards: Array, label: str) -> Array:
    if rewards.dtype.kind not in "biuf":
        raise DataError(f"{label} holds {rewards.dtype}, where rewards are numbers.")
    rewards = rewards.astype(np.float64)
    return rewards[:, 0] if rewards.shape[1:] == (1,) else rewards  # or it would broadcast against the discount


class Returns(FromColumns):
    cheap_below = np.inf

    def __init__(self, rewards: Column, n: int, gamma: float, label: str) -> None:
        super().__init__(len(rewards), identity=(rewards, n, float(gamma)))
        self._rewards, self._n, self._gamma, self._label, self._sources = rewards, n, gamma, label, [rewards]

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        rewards = as_rewards(self._rewards[:], self._label)
        total = rewards.copy()
        for ahead in range(1, min(self._n, len(total))):
            total[:-ahead] += self._gamma**ahead * rewards[ahead:]
        return np.asarray(total, np.float32)


class Discounts(Column):
    """`origin` is the step at which its episode starts, where several lie end to end under one id, and otherwise 0."""

    _stable_ = True

    def __init__(self, length: int, n: int, gamma: float, ended: bool, origin: int) -> None:
        super().__init__(length, (), np.float32)
        self._n, self._gamma, self.ended, self.origin = n, float(gamma), ended, origin

    def read(self, steps: Ints, out: Array) -> None:
        left = self._length_ - steps
        out[...] = self._gamma ** np.minimum(left, self._n)
        if self.ended:
            out[left <= self._n] = 0


class Dones(Column):
    _stable_ = True

    def __init__(self, length: int, n: int) -> None:
        super().__init__(length, (), bool)
        self._n = n

    def read(self, steps: Ints, out: Array) -> None:
        out[...] = steps >= self._length_ - self._n
