"""A buffer's keys, as columns that span all of its episodes."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, MissingKeyError, quoted
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode
from episodepipes.core.located import Located
from episodepipes.core.mapped import Mapped
from episodepipes.pipes.concat import Offsets, stacked_layout
from episodepipes.replay.lanes import HISTORY
from episodepipes.replay.store import AGE, ENDED, FLAG, StepStore

Shifted = Mapping[str, tuple[str, Offsets]]


class Whole(Episode):
    """All rows of an index. A column that is one longer has a final row in each episode."""

    def __post_init__(self, about: object) -> None:
        """A column may also be one shorter, to say that it has none even where `n_step` left the others one."""


def whole_of(store: StepStore, shifted: Shifted | None, lock: AbstractContextManager[Any]) -> Whole:
    """The buffer's rows, or after `concat(shifted)` the places of its walk."""
    assert store.keys is not None
    keys, observed = [*store.keys.layouts, "is_first", "is_terminal"], store.keys.observed
    length = len(store.lanes.index.slots) - 1
    columns: dict[str, Column] = {}
    for name, (key, offsets) in {**{key: (key, 0) for key in keys}, **(shifted or {})}.items():
        if key not in keys:
            raise MissingKeyError(f'the buffer: no key "{key}"; it has {quoted(keys)}.')
        if np.min(offsets) < -HISTORY or np.max(offsets) > (key in observed):
            raise DataError(
                f'concat can shift "{key}" of a buffer from -{HISTORY} to {int(key in observed)}, not by {offsets}; '
                "a next value must be given to add() as following=."
            )
        column = Stored(store, key, length + (key in observed)) if shifted is None else Walked(store, key, offsets)
        columns[name] = Guarded(column, lock) if key in store.rules.writable else column
    ended = Stored(store, ENDED, length) if shifted is None else Walked(store, ENDED, 0)
    columns["is_last"] = LastSteps(ended, store.clock)
    return Whole("the buffer", length, columns, location="the buffer")


class Stored(Located):
    """One key, by row."""

    def __init__(self, store: StepStore, key: str, length: int) -> None:
        self._arrays, self._index, self._name = store.pool.arrays, store.lanes.index, key
        super().__init__(length, self._arrays[key].shape[1:], self._arrays[key].dtype)

    def locate(self, steps: Ints) -> tuple[Array, Ints]:
        return self._arrays[self._name], self._index.slots.take(steps)

    def read(self, steps: Ints, out: Array) -> None:
        array, slots = self.locate(steps)
        array.take(slots, 0, out.reshape(*slots.shape, *array.shape[1:]), "clip")


class Walked(Stored):
    """One key by its place in the walk, at offsets that stay within each step's episode. Several give a stack."""

    def __init__(self, store: StepStore, key: str, offsets: int | Sequence[int]) -> None:
        super().__init__(store, key, len(store.lanes.index.walk) - 1)
        self._known_layout_, self._offsets = stacked_layout(self, offsets), np.array(offsets)

    def locate(self, steps: Ints) -> tuple[Array, Ints]:
        rows, offsets = self._index.walk.take(steps).reshape(steps.shape + (1,) * self._offsets.ndim), self._offsets
        if offsets.min() < 0:
            offsets = np.maximum(offsets, -self._arrays[AGE].take(self._index.slots.take(rows)))
        return super().locate(rows + offsets)


class Guarded(Mapped):
    """A key that `update` may write, read so that no step is half new."""

    def __init__(self, column: Column, lock: AbstractContextManager[Any]) -> None:
        super().__init__(column, "guarded")
        self._known_layout_, self._lock = column._layout_(), lock

    def read(self, steps: Ints, out: Array) -> None:
        with self._lock:
            self._column.read(steps, out)


class LastSteps(Mapped):
    """True on the last step of each episode that had ended by `clock`."""

    def __init__(self, ended: Column, clock: int) -> None:
        super().__init__(ended, clock)
        self._known_layout_: Layout = FLAG
        self._clock = clock

    def read(self, steps: Ints, out: Array) -> None:
        out[...] = self._column._take_(steps) <= self._clock
