"""How likely each step of a buffer is to start a window. Steps are named by their serials, under the buffer's lock."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints, as_array
from episodepipes.replay.store import StepStore
from episodepipes.replay.sums import Sums
from episodepipes.tensors.values import to_tensor


class Uniform:
    """All steps are equally likely."""

    def draw(self, store: StepStore, fractions: Array) -> Ints:
        """Give a serial for each number in [0, 1)."""
        return np.asarray(store.added - 1 - (fractions * store.size).astype(np.int64))

    def weigh(self, serials: Ints) -> Array:
        """Give numbers in proportion to these steps' chances."""
        return np.ones(len(serials))

    def rule_out(self, serials: Ints) -> None:
        """Take note that these steps will never start a window."""

    def serve(self, kind: Hashable) -> None:
        """Take note of the kind of window that is drawn, on which it depends what is ruled out."""


class Recency(Uniform):
    """A step's chance halves with every `half_life` steps that came after it."""

    def __init__(self, half_life: float) -> None:
        if not 0 < half_life < np.inf:
            raise ValueError(f"half_life must be a positive number of steps, not {half_life}.")
        self._rate = np.log(2) / half_life

    def draw(self, store: StepStore, fractions: Array) -> Ints:
        ages = -np.log1p(fractions * np.expm1(-self._rate * store.size)) / self._rate
        return np.asarray(store.added - 1 - np.minimum(ages.astype(np.int64), store.size - 1))

    def weigh(self, serials: Ints) -> Array:
        return np.asarray(np.exp(self._rate * (serials - serials.max())))


class SavedPriorities(NamedTuple):
    alpha: float
    highest: float
    weights: Array

    @classmethod
    def of(cls, state: Mapping[str, Any], steps: int) -> "SavedPriorities":
        """Check the priorities of a state, and keep those of the newest `steps`."""
        weights = as_array(state["weights"]).astype(np.float64)
        found = cls(float(state["alpha"]), float(state["highest"]), weights[max(len(weights) - steps, 0) :])
        numbers = np.append(found.weights, [found.alpha, found.highest])
        if found.weights.shape != (steps,) or not (np.isfinite(numbers) & (numbers >= 0)).all():
            raise ValueError("the priorities must be finite, not negative, and one for each step")
        return found


class PriorityTree(Uniform):
    """A step's chance goes with its priority to the power of `alpha`. A new step has the highest so far."""

    def __init__(self, capacity: int, alpha: float) -> None:
        if not 0 <= alpha < np.inf:
            raise ValueError(f"alpha must be 0 or more, not {alpha}.")
        self.alpha, self._capacity = alpha, capacity
        self._sums, self._seen, self._highest = Sums(capacity), 0, 1.0
        self._kind: Hashable = None

    def catch_up(self, store: StepStore) -> None:
        """Weigh the steps that were added since the last call, so that adding costs nothing here."""
        self._set(np.arange(max(self._seen, store.added - store.size), store.added), self._highest)
        self._seen = store.added

    def update(self, serials: Ints, priorities: Array) -> None:
        weights = np.maximum(priorities, 1e-6) ** self.alpha  # at 0, a window would never come again
        self._set(serials, weights)
        self._highest = float(weights.max(initial=self._highest))

    def _set(self, serials: Ints, weights: Array | float) -> None:
        if len(serials):
            self._sums.set(serials % self._capacity, weights)

    def draw(self, store: StepStore, fractions: Array) -> Ints:
        self.catch_up(store)
        newest = store.added - 1
        return newest - (newest - self._sums.draw(fractions)) % self._capacity

    def weigh(self, serials: Ints) -> Array:
        return self._sums.weights[serials % self._capacity]

    def rule_out(self, serials: Ints) -> None:
        self._set(serials, 0.0)  # no update ever reaches them, so they would come to outweigh all others

    def serve(self, kind: Hashable) -> None:
        if self._kind not in (None, kind):
            raise ValueError("A buffer's priorities serve one kind of window, and have been used for another.")
        self._kind = kind

    def state(self, store: StepStore) -> dict[str, Any]:
        self.catch_up(store)
        weights = self.weigh(np.arange(store.added - store.size, store.added))
        return {"alpha": self.alpha, "highest": self._highest, "weights": to_tensor(weights)}

    def load(self, store: StepStore, saved: SavedPriorities | None) -> None:
        """Start anew for a store that was just restored."""
        self._sums, self._seen, self._highest = Sums(self._capacity), 0, 1.0
        if saved is not None:
            self._set(np.arange(store.added - store.size, store.added), saved.weights)
            self._seen, self._highest = store.added, saved.highest
