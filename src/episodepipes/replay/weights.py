"""The weights that a buffer hands to users, for `sample`."""

import math
from typing import Any

import numpy as np

from episodepipes.core.arrays import Ints, as_array
from episodepipes.replay.chances import PriorityTree, Uniform
from episodepipes.replay.ids import NamedRows, find_ids
from episodepipes.replay.ring import Ring
from episodepipes.replay.store import SERIAL
from episodepipes.tensors.values import as_kind_of


class StepWeights:
    """The chances of one buffer's steps. With `newest_first`, each new step comes once before any is drawn."""

    def __init__(self, ring: Ring, chances: Uniform, newest_first: bool = False) -> None:
        self.ring, self.chances, self.newest_first = ring, chances, newest_first


class Priorities(StepWeights):
    """A window is as likely as its priority to the power of `alpha`. A new one has the highest that was ever given."""

    def __init__(self, ring: Ring, tree: PriorityTree) -> None:
        super().__init__(ring, tree)
        self.alpha, self._tree = tree.alpha, tree

    def update(self, segment_ids: Any, priorities: Any) -> None:
        """Set the priorities of a batch's rows. Give the batch, or its `segment_id`.

        Rows of other sources, and those that have left the buffer, are passed over.
        """
        segment_ids, values = find_ids(segment_ids), as_array(priorities).astype(np.float64).reshape(-1)
        count = math.prod(np.shape(segment_ids)[:2]) if np.ndim(segment_ids) == 3 else len(segment_ids)
        if len(values) != count or not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"priorities must be {count} finite numbers, one a row, and none negative.")
        with self.ring.lock:
            serials = self._find_serials(self.ring.find_rows(segment_ids))
            self._tree.update(serials[serials >= 0], values[serials >= 0])

    def importance(self, segment_ids: Any, beta: float) -> Any:
        """Weights for a batch's losses, in its kind of array, which undo the bias at `beta=1`.

        They are at most 1. A row of another source gets 1, and one that is gone or masked gets 0.
        """
        with self.ring.lock:
            rows = self.ring.find_rows(segment_ids := find_ids(segment_ids))
            serials = self._find_serials(rows)
            chances = np.where(serials >= 0, self._tree.weigh(serials), 0)
        weights = np.power(chances, -beta, out=np.zeros(len(chances)), where=chances > 0)
        weights /= weights.max(initial=0) or 1
        weights[rows.foreign] = 1
        weights = weights.reshape(np.shape(segment_ids)[:2]) if np.ndim(segment_ids) == 3 else weights
        return as_kind_of(weights.astype(np.float32), segment_ids)

    def _find_serials(self, rows: NamedRows) -> Ints:
        """The serial of each row's first step, or -1 if that is not in the buffer."""
        store = self.ring.store
        self._tree.catch_up(store)
        slots = store.slots_at(rows.numbers, rows.starts)
        return np.where(slots, store.pool.arrays[SERIAL][slots], -1)
