"""A buffer's keys, as columns that span all of its episodes."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import AnyOrder, ArrayColumn, Column, unique_token
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.joining import Shifted, shift_column, shift_schema
from episodepipes.core.rows import Rows
from episodepipes.core.schema import Meaning, Schema
from episodepipes.replay.lanes import HISTORY
from episodepipes.replay.store import AGE, ENDED, FLAG, StepStore

_SCHEMA = Schema(
    {
        "is_first": Meaning(kind="flag", role="first"),
        "is_last": Meaning(kind="flag", role="last"),
        "is_terminal": Meaning(kind="flag", role="terminal"),
    }
)


class AllRows(Episode):
    """All rows of a buffer's index, as one episode. A column that is one longer has a final row in each episode."""

    def __post_init__(self, about: object) -> None:
        """A column may also be one shorter, to say that it has none even where `n_step` left the others one."""


def view_key(store: StepStore, key: str, final_rows: bool = False) -> Rows:
    """One of the pool's arrays, by row."""
    slots = store.lanes.index.slots
    return Rows(ArrayColumn(store.pool.arrays[key]), slots if final_rows else slots[:-1])


def view_rows(store: StepStore, lock: AbstractContextManager[Any]) -> AllRows:
    """The store's keys by row. The view holds until the store's `revision` changes."""
    assert store.keys is not None
    columns: dict[str, Column] = {}
    for key in (*store.keys.layouts, "is_first", "is_terminal"):
        rows = view_key(store, key, final_rows=key in store.keys.observed)
        columns[key] = WritableKey(rows, lock) if key in store.rules.writable else rows
    columns["is_last"] = Computed([view_key(store, ENDED)], partial(np.greater_equal, store.clock), layout=FLAG)
    schema = store.pooled.schema.join(_SCHEMA)
    return AllRows("the buffer", len(columns["is_last"]), columns, location="the buffer", schema=schema)


def view_walk(store: StepStore, shifted: Shifted, rows: Episode) -> Episode:
    """The keys of `rows` along each environment's steps, with those that `concat` shifts."""
    walk = store.lanes.index.walk[:-1]
    ages = Rows(view_key(store, AGE), walk)
    columns: dict[str, Column] = {key: Rows(rows[key], walk) for key in rows}
    for name, (key, offsets) in shifted.items():
        most = len(rows[key]) - rows.length
        if np.min(offsets) < -HISTORY or np.max(offsets) > most:
            raise DataError(
                f'concat can shift "{key}" of a buffer from -{HISTORY} to {most}, not by {offsets}; '
                "a next value must be given to add() as following=."
            )
        columns[name] = shift_column(rows[key], ArrayColumn(walk), ages, offsets)
    return replace(rows, columns=columns, schema=shift_schema(rows.schema, shifted))


class WritableKey(AnyOrder):
    """A stored key that `update` may write. It is read under the lock, so that no step is half new."""

    def __init__(self, rows: Rows, lock: AbstractContextManager[Any]) -> None:
        self._rows, self._lock, self._layout = rows, lock, rows._layout_()

    def read(self, steps: Ints, out: Array) -> None:
        with self._lock:
            self._rows.read(steps, out)

    @property
    def _key_(self) -> Hashable:  # type: ignore[override]
        """A new name for each view that asks, so that nothing computed from it outlasts an update."""
        return unique_token()

    def __len__(self) -> int:
        return len(self._rows)

    def _layout_(self, near: int = 0) -> Layout:
        return self._layout
