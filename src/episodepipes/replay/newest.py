"""Windows over new steps, before any is drawn at random."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from episodepipes.core.arrays import Array, Ints, as_array
from episodepipes.replay.store import Store
from episodepipes.replay.weights import Candidates, StepWeights


class Queue:
    """The serials of the steps that start a window over new steps: those that are ready, and those that may yet be."""

    def __init__(self) -> None:
        self._seen = 0
        self._waiting = self._ready = np.empty(0, np.int64)
        self.windows: Hashable = None

    def take(self, store: Store, count: int, judge: Callable[[Ints], Candidates], length: int, peeking: bool) -> Ints:
        """The windows follow one another without overlap, and an episode's last ends with it."""
        oldest = store.added - store.size
        serials = np.append(self._waiting[self._waiting >= oldest], np.arange(max(self._seen, oldest), store.added))
        found = judge(serials)
        ready = found.fit & ((found.steps % length == 0) | (found.last & ~found.growing))
        self._seen, self._waiting = store.added, serials[~ready & ~found.never & (found.last | ~found.fit)]
        if ready.any():
            self._ready = np.sort(np.append(self._ready, serials[ready]), kind="stable")
        self._ready = self._ready[self._ready.searchsorted(oldest) :]
        taken = self._ready[:count]
        self._ready = self._ready if peeking else self._ready[count:]
        return taken

    def state(self, store: Store) -> dict[str, Any]:
        """By age, as serials may change when a state is loaded."""
        ages = {name: store.added - serials for name, serials in [("waiting", self._waiting), ("ready", self._ready)]}
        return {"unseen": store.added - self._seen} | {name: torch.from_numpy(age) for name, age in ages.items()}

    @classmethod
    def loaded(cls, state: Mapping[str, Any] | None, store: Store) -> "Queue":
        """With no state, no step that is there counts as new."""
        queue = cls()
        queue._seen = store.added - (int(state["unseen"]) if state else 0)
        if state:
            ages = [as_array(state[name]).astype(np.int64).reshape(-1) for name in ("waiting", "ready")]
            if queue._seen > store.added or any((age < 1).any() for age in ages):
                raise ValueError("the queue of new steps names steps that were never added")
            queue._waiting, queue._ready = (np.sort(store.added - age) for age in ages)
        return queue


class NewestFirst(StepWeights):
    def __init__(self, then: StepWeights) -> None:
        super().__init__(then._buffer_)
        self._then = then

    def _queued_(self, count: int, judge: Callable[[Ints], Candidates], length: int, peeking: bool) -> Ints:
        return self._buffer_._queue_.take(self._buffer_._store_, count, judge, length, peeking)

    def _draw_(self, fractions: Array) -> Ints:
        return self._then._draw_(fractions)

    def _of_(self, serials: Ints) -> Array:
        return self._then._of_(serials)

    def _never_(self, serials: Ints) -> None:
        self._then._never_(serials)

    def _serve_(self, windows: Hashable) -> None:
        if (queue := self._buffer_._queue_).windows not in (None, windows):
            raise ValueError("A buffer's newest_first serves one kind of window, and has been used for another.")
        self._then._serve_(windows)
        queue.windows = windows
