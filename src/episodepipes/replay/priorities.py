"""Prioritised replay."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from episodepipes.core.arrays import Array, Ints, as_array
from episodepipes.replay.ids import NamedRows
from episodepipes.replay.store import SERIAL
from episodepipes.replay.sums import Sums
from episodepipes.replay.weights import StepWeights

if TYPE_CHECKING:
    from episodepipes.pipes.replay_buffer import ReplayBuffer


class SavedPriorities(NamedTuple):
    alpha: float
    highest: float
    weights: Array

    @classmethod
    def of(cls, state: Mapping[str, Any], steps: int) -> "SavedPriorities":
        """For the newest `steps`."""
        weights = as_array(state["weights"]).astype(np.float64)
        found = cls(float(state["alpha"]), float(state["highest"]), weights[max(len(weights) - steps, 0) :])
        numbers = np.append(found.weights, [found.alpha, found.highest])
        if found.weights.shape != (steps,) or not (np.isfinite(numbers) & (numbers >= 0)).all():
            raise ValueError("the priorities must be finite, not negative, and one for each step")
        return found


class Priorities(StepWeights):
    """A window is as likely as its priority to the power of `alpha`. A new one has the highest that was ever given."""

    def __init__(self, buffer: "ReplayBuffer", alpha: float) -> None:
        if not 0 <= alpha < np.inf:
            raise ValueError(f"alpha must be 0 or more, not {alpha}.")
        super().__init__(buffer)
        self.alpha = alpha
        self._windows: Hashable = None
        self._reset()

    def _reset(self) -> None:
        self._sums = Sums(self._buffer_.capacity)
        self._seen, self._highest = 0, 1.0

    def update(self, segment_ids: Any, priorities: Any) -> None:
        """Set the priorities of a batch's rows, by its `segment_id`.

        Rows of other sources, and those that have left the buffer, are passed over.
        """
        values = as_array(priorities).astype(np.float64).reshape(-1)
        if len(values) != len(segment_ids) or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"priorities must be {len(segment_ids)} finite numbers, one a row, and none negative.")
        with self._buffer_._lock_:
            serials = self._serials(self._buffer_._find_rows_(segment_ids))
            weights = np.maximum(values[serials >= 0], 1e-6) ** self.alpha  # at 0, a window would never come again
            self._set(serials[serials >= 0], weights)
            self._highest = float(weights.max(initial=self._highest))

    def importance(self, segment_ids: Any, beta: float) -> torch.Tensor:
        """Weights for the losses, which undo the bias at `beta=1`.

        They are at most 1. A row of another source gets 1, and one that is gone or masked gets 0.
        """
        with self._buffer_._lock_:
            rows = self._buffer_._find_rows_(segment_ids)
            serials = self._serials(rows)
            chances = np.where(serials >= 0, self._of_(serials), 0)
        weights = np.power(chances, -beta, out=np.zeros(len(chances)), where=chances > 0)
        weights /= weights.max(initial=0) or 1
        weights[rows.foreign] = 1
        return torch.from_numpy(weights).float()

    def _held(self) -> Ints:
        store = self._buffer_._store_
        return np.arange(store.added - store.size, store.added)

    def _state_(self) -> dict[str, Any]:
        self._catch_up()
        return {"alpha": self.alpha, "highest": self._highest, "weights": torch.from_numpy(self._of_(self._held()))}

    def _load_(self, saved: SavedPriorities | None) -> None:
        self._reset()
        if saved is not None:
            self._set(self._held(), saved.weights)
            self._seen, self._highest = self._buffer_._store_.added, saved.highest

    def _serials(self, rows: NamedRows) -> Ints:
        self._catch_up()
        store = self._buffer_._store_
        slots = store.slots_at(rows.numbers, rows.starts)
        return np.where(slots, store.pool.arrays[SERIAL][slots], -1)

    def _catch_up(self) -> None:
        """Adding a step costs nothing here until the next batch."""
        store = self._buffer_._store_
        self._set(np.arange(max(self._seen, store.added - store.size), store.added), self._highest)
        self._seen = store.added

    def _set(self, serials: Ints, weights: Array | float) -> None:
        if len(serials):
            self._sums.set(serials % self._buffer_.capacity, weights)

    def _draw_(self, fractions: Array) -> Ints:
        self._catch_up()
        newest = self._buffer_._store_.added - 1
        return newest - (newest - self._sums.draw(fractions)) % self._buffer_.capacity

    def _of_(self, serials: Ints) -> Array:
        return self._sums.weights[serials % self._buffer_.capacity]

    def _never_(self, serials: Ints) -> None:
        self._set(serials, 0.0)  # no update ever reaches them, so they would come to outweigh all others

    def _serve_(self, windows: Hashable) -> None:
        if self._windows not in (None, windows):
            raise ValueError("A buffer's priorities serve one kind of window, and have been used for another.")
        self._windows = windows
