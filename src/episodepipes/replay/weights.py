"""How likely each step of a buffer is to start a window."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints

if TYPE_CHECKING:
    from episodepipes.pipes.replay_buffer import ReplayBuffer


_NONE = np.empty(0, np.int64)


class Candidates(NamedTuple):
    """For each of some steps, whether it starts a window."""

    fit: Array
    never: Array
    last: Array
    """Whether that is, so far, the last window of its episode."""
    growing: Array
    steps: Ints
    """How far it is from its episode's first possible start."""


class StepWeights:
    """All steps alike. Its methods are called under the buffer's lock."""

    def __init__(self, buffer: "ReplayBuffer") -> None:
        self._buffer_ = buffer

    def _draw_(self, fractions: Array) -> Ints:
        """Serials, from numbers that are uniform in [0, 1)."""
        store = self._buffer_._store_
        return np.asarray(store.added - 1 - (fractions * store.size).astype(np.int64))

    def _of_(self, serials: Ints) -> Array:
        return np.ones(len(serials))

    def _queued_(self, count: int, judge: Callable[[Ints], Candidates], length: int, peeking: bool) -> Ints:
        """Up to `count` steps whose windows of this length come before any is drawn."""
        return _NONE

    def _never_(self, serials: Ints) -> None:
        """These steps will never start a window."""

    def _serve_(self, windows: Hashable) -> None:
        """Says which steps start one."""


class Recency(StepWeights):
    def __init__(self, buffer: "ReplayBuffer", half_life: float) -> None:
        if not 0 < half_life < np.inf:
            raise ValueError(f"half_life must be a positive number of steps, not {half_life}.")
        super().__init__(buffer)
        self._rate = np.log(2) / half_life

    def _draw_(self, fractions: Array) -> Ints:
        store = self._buffer_._store_
        ages = -np.log1p(fractions * np.expm1(-self._rate * store.size)) / self._rate
        return np.asarray(store.added - 1 - np.minimum(ages.astype(np.int64), store.size - 1))

    def _of_(self, serials: Ints) -> Array:
        return np.asarray(np.exp(self._rate * (serials - serials.max())))
