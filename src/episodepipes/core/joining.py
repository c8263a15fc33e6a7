"""Many episodes as one, for `concat`.

rows    a0 a1 a2 b0 b1 b2      two episodes of two steps, each followed by its final row
walk    0  1  3  4             the row of each step of the joined episode
ages    0  1  0  1             each step's place in its own episode
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.aligning import Pooled
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, Needs, fill_steps, unique_token
from episodepipes.core.companions import with_final_row
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.rows import INDEX, Rows
from episodepipes.core.schema import UNKNOWN, Schema

Offsets = int | Sequence[int]
Shifted = Mapping[str, tuple[str, Offsets]]
"""For each new key, the key that it is read from, and at which offsets."""


def shift_column(rows: Column, walk: Column, ages: Column, offsets: Offsets) -> Column:
    """A key along the walk, at offsets that stay within each step's own episode. Several give a stack."""
    if not np.ndim(offsets) and not offsets:
        return Rows(rows, walk)
    layout = Layout(np.shape(offsets), INDEX.dtype)
    token = "shift", tuple(np.ravel(offsets).tolist()), np.ndim(offsets)
    return Rows(rows, Computed([walk, ages], partial(_shift_rows, np.array(offsets)), token=token, layout=layout))


def _shift_rows(offsets: Ints, rows: Ints, ages: Ints) -> Ints:
    if offsets.ndim:
        rows, ages = rows[:, None], ages[:, None]
    return rows + np.maximum(offsets, -ages)


def shift_schema(schema: Schema, shifted: Shifted) -> Schema:
    """A key at one offset holds what its source holds. A stack has no known meaning."""
    meanings = {}
    for name, (key, offsets) in shifted.items():
        single = replace(schema[key], role=None, following=None)
        meanings[name] = UNKNOWN if np.ndim(offsets) else single
        if not np.ndim(offsets) and offsets == 1 and name != key:
            meanings.setdefault(key, replace(schema[key], following=name))
    return schema.declare(meanings)


def join_episodes(episodes: Sequence[Episode], shifted: Shifted) -> Episode:
    """Stored episodes as one, with "is_first" true where each began."""
    if not (episodes := [episode for episode in episodes if len(episode)]):
        raise DataError("No step reached concat: the stages before it left none.")
    for episode in episodes:
        if episode.keys() != episodes[0].keys():
            raise DataError(
                f"{episode.location} has {quoted(episode)}, but {episodes[0].location} has "
                f"{quoted(episodes[0])}; select() the keys that all have."
            )
    pooled = Pooled(episodes[0].schema)
    for episode in {(episode.schema, episode.source): episode for episode in episodes}.values():
        pooled = pooled.add(episode)
    bounds = np.cumsum([0, *map(len, episodes)])
    places = [range(bounds[-1])]
    ages = Computed(places, partial(_count_ages, bounds), layout=INDEX)
    columns: dict[str, Column] = {key: EndToEnd(episodes, key, final_rows=0) for key in episodes[0]}
    for name, (key, offsets) in shifted.items():
        final_rows = int(np.max(offsets) > 0)
        walk = Computed(places, partial(_find_rows, bounds, final_rows), layout=INDEX)
        columns[name] = shift_column(EndToEnd(episodes, key, final_rows), walk, ages, offsets)
    stored = [columns["is_first"]] if "is_first" in columns else []
    columns["is_first"] = Computed([ages, *stored], _mark_firsts, token="firsts", layout=Layout((), np.dtype(bool)))
    location, schema = f"{len(episodes)} joined episodes", shift_schema(pooled.schema, shifted)
    return Episode("concat", int(bounds[-1]), columns, location=location, number=0, schema=schema)


def _count_ages(bounds: Ints, places: Ints) -> Ints:
    return places - bounds[bounds.searchsorted(places, "right") - 1]


def _find_rows(bounds: Ints, final_rows: int, places: Ints) -> Ints:
    return places + final_rows * (bounds.searchsorted(places, "right") - 1)


def _mark_firsts(ages: Ints, stored: Array | None = None) -> Array:
    firsts: Array = ages == 0
    return firsts if stored is None else firsts | stored.reshape(-1).astype(bool)


class EndToEnd(Column):
    """One key of many episodes, end to end, with 1 or 0 `final_rows` of each."""

    def __init__(self, episodes: Sequence[Episode], key: str, final_rows: int) -> None:
        self._columns = [with_final_row(episode, key) if final_rows else episode[key] for episode in episodes]
        for episode, column in zip(episodes, self._columns, strict=True):
            if len(column) < len(episode) + final_rows:
                raise DataError(f'{episode.location}: "{key}" has no final row, so its last step has no next value.')
        self._episodes, self._name, self._key_ = episodes, key, unique_token()
        self._bounds = np.cumsum([0, *(len(episode) + final_rows for episode in episodes)])
        self._stable_ = all(episode[key]._stable_ for episode in episodes)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def _layout_(self, near: int = 0) -> Layout:
        return self._columns[0]._layout_()

    def _block_of_(self, step: int) -> range:
        owner = int(self._bounds.searchsorted(step, "right")) - 1
        first, stop = self._bounds[owner : owner + 2].tolist()
        block = self._columns[owner]._block_of_(step - first)
        return range(first + block.start, min(first + block.stop, stop))

    def _needs_(self, start: int, stop: int) -> Needs:
        first, last = (self._bounds.searchsorted([start, stop - 1], "right") - 1).tolist()
        downloads = []
        for owner in range(first, last + 1):
            begin, end = self._bounds[owner : owner + 2].tolist()
            downloads += self._columns[owner]._needs_(max(start - begin, 0), min(stop, end) - begin)[0]
        return downloads, False

    def read(self, steps: Ints, out: Array) -> None:
        owners, model = self._bounds.searchsorted(steps, "right") - 1, self._episodes[0]
        for owner in np.unique(owners).tolist():
            begin, end = owners.searchsorted([owner, owner + 1])
            column, own = self._columns[owner], steps[begin:end] - self._bounds[owner]
            if column._layout_() == (out.shape[1:], out.dtype):
                fill_steps(column, own, out[begin:end])
            elif out.dtype.kind in "SU":
                out[begin:end] = column[own]
            else:
                raise DataError(
                    f'{self._episodes[owner].location}: a step of "{self._name}" is {column._layout_()}, but in '
                    f"{model.location} it is {model[self._name]._layout_()}; make them alike with derive()."
                )
