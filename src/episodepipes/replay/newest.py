"""Windows over new steps, before any is drawn at random."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from episodepipes.core.arrays import Array, Ints, as_array
from episodepipes.replay.store import StepStore
from episodepipes.tensors.values import to_tensor


class Candidates(NamedTuple):
    """What is known of some steps as the starts of windows."""

    fit: Array
    """Whether the step starts a window now."""
    never: Array
    """Whether it will never start one."""
    last: Array
    """Whether that window is, so far, the last of its episode."""
    growing: Array
    """Whether its episode is still open."""
    steps: Ints
    """How far it is from its episode's first possible start."""


class NewSteps:
    """The serials of the steps that start a window over new steps: those that are ready, and those that may yet be."""

    def __init__(self) -> None:
        self._seen = 0
        self._waiting = self._ready = np.empty(0, np.int64)
        self._kind: Hashable = None

    def serve(self, kind: Hashable) -> None:
        """Take note of the kind of window that is drawn, for which the steps are queued."""
        if self._kind not in (None, kind):
            raise ValueError("A buffer's newest_first serves one kind of window, and has been used for another.")
        self._kind = kind

    def take(
        self, store: StepStore, count: int, judge: Callable[[Ints], Candidates], length: int, peeking: bool
    ) -> Ints:
        """Give up to `count` starts. Their windows do not overlap, but for the last of an episode."""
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

    def state(self, store: StepStore) -> dict[str, Any]:
        """Name the steps by their age, as serials may change when a state is loaded."""
        ages = {name: store.added - serials for name, serials in [("waiting", self._waiting), ("ready", self._ready)]}
        return {"unseen": store.added - self._seen} | {name: to_tensor(age) for name, age in ages.items()}

    @classmethod
    def load(cls, state: Mapping[str, Any] | None, store: StepStore) -> "NewSteps":
        """The queue of a restored store. With no state, no step that is there counts as new."""
        queue = cls()
        queue._seen = store.added - (int(state["unseen"]) if state else 0)
        if state:
            ages = [as_array(state[name]).astype(np.int64).reshape(-1) for name in ("waiting", "ready")]
            if queue._seen > store.added or any((age < 1).any() for age in ages):
                raise ValueError("the queue of new steps names steps that were never added")
            queue._waiting, queue._ready = (np.sort(store.added - age) for age in ages)
        return queue
