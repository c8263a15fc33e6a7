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
from episodepipes.core.arrays import Array, Ints, Layout, grouped
from episodepipes.core.column import Column, Needs, fill_steps, unique_token
from episodepipes.core.companions import with_final_row
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.rows import INDEX, Rows
from episodepipes.core.schema import UNKNOWN, Schema
from episodepipes.core.table import EpisodeTable, list_models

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


class Joined:
    """The episodes that are put end to end. Each is made, and held against the `models`, when it is first read."""

    def __init__(self, table: EpisodeTable) -> None:
        self.table, self.models = table, list_models(table)
        self.pooled = Pooled(self.models[0].schema)
        for model in self.models:
            self._check_keys(model)
        for model in {(model.schema, model.source): model for model in self.models}.values():
            self.pooled = self.pooled.add(model)
        self._schemas = {model.schema for model in self.models}

    def _check_keys(self, episode: Episode) -> None:
        if episode.keys() != (first := self.models[0]).keys():
            raise DataError(
                f"{episode.location} has {quoted(episode)}, but {first.location} has {quoted(first)}; "
                "select() the keys that all have."
            )

    def episode(self, place: int) -> Episode:
        self._check_keys(episode := self.table[place])
        if episode.schema not in self._schemas and self.pooled.add(episode).schema is not self.pooled.schema:
            raise DataError(
                f"{episode.location}: its keys have other meanings than those of its file's first episode. "
                "Give concat the episodes as a list, as in source(list(episodes))."
            )
        return episode


def join_episodes(table: EpisodeTable, shifted: Shifted) -> Episode:
    """Stored episodes as one, with "is_first" true where each began."""
    if not table.lengths.any():
        raise DataError("No step reached concat: the stages before it left none.")
    episodes = Joined(table.take(table.lengths > 0))
    bounds = np.append(0, episodes.table.lengths.cumsum())
    places = [range(bounds[-1])]
    ages = Computed(places, partial(_count_ages, bounds), layout=INDEX)
    columns: dict[str, Column] = {key: EndToEnd(episodes, key, final_rows=0) for key in episodes.models[0]}
    for name, (key, offsets) in shifted.items():
        final_rows = int(np.max(offsets) > 0)
        walk = Computed(places, partial(_find_rows, bounds, final_rows), layout=INDEX)
        columns[name] = shift_column(EndToEnd(episodes, key, final_rows), walk, ages, offsets)
    stored = [columns["is_first"]] if "is_first" in columns else []
    columns["is_first"] = Computed([ages, *stored], _mark_firsts, token="firsts", layout=Layout((), np.dtype(bool)))
    location, schema = f"{len(episodes.table)} joined episodes", shift_schema(episodes.pooled.schema, shifted)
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

    def __init__(self, episodes: Joined, key: str, final_rows: int) -> None:
        self._episodes, self._name, self._final_rows, self._key_ = episodes, key, final_rows, unique_token()
        self._bounds = np.append(0, (episodes.table.lengths + final_rows).cumsum())
        models = list(map(self._find_column, episodes.models))
        self._first, self._stable_ = models[0], all(model._stable_ for model in models)
        self._timed_ = any(model._timed_ for model in models)

    def _find_column(self, episode: Episode) -> Column:
        column = with_final_row(episode, self._name) if self._final_rows else episode[self._name]
        if len(column) < len(episode) + self._final_rows:
            raise DataError(f'{episode.location}: "{self._name}" has no final row, so its last step has no next value.')
        return column

    def _column_of(self, owner: int) -> Column:
        return self._find_column(self._episodes.episode(owner))

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def _layout_(self, near: int = 0) -> Layout:
        """Texts are objects, since those of a later episode may be longer."""
        layout = self._first._layout_()
        return Layout(layout.shape, np.dtype(object)) if layout.dtype.kind in "SU" else layout

    def _block_of_(self, step: int) -> range:
        owner = int(self._bounds.searchsorted(step, "right")) - 1
        first, stop = self._bounds[owner : owner + 2].tolist()
        block = self._column_of(owner)._block_of_(step - first)
        return range(first + block.start, min(first + block.stop, stop))

    def _needs_(self, start: int, stop: int) -> Needs:
        first, last = (self._bounds.searchsorted([start, stop - 1], "right") - 1).tolist()
        downloads = []
        for owner in range(first, last + 1):
            begin, end = self._bounds[owner : owner + 2].tolist()
            downloads += self._column_of(owner)._needs_(max(start - begin, 0), min(stop, end) - begin)[0]
        return downloads, False

    def _fresh_(self, steps: Ints) -> Array:
        fresh = np.ones(len(steps), bool)
        for owner, places in grouped(self._bounds.searchsorted(steps, "right") - 1):
            fresh[places] = self._column_of(owner)._fresh_(steps[places] - self._bounds[owner])
        return fresh

    def read(self, steps: Ints, out: Array) -> None:
        owners, model = self._bounds.searchsorted(steps, "right") - 1, self._episodes.models[0]
        for owner in np.unique(owners).tolist():
            begin, end = owners.searchsorted([owner, owner + 1])
            column, own = self._column_of(owner), steps[begin:end] - self._bounds[owner]
            if column._layout_() == (out.shape[1:], out.dtype):
                fill_steps(column, own, out[begin:end])
            elif out.dtype.hasobject and column.dtype.kind in "SU" and column.step_shape == out.shape[1:]:
                out[begin:end] = column[own]
            else:
                raise DataError(
                    f'{self._episodes.table[owner].location}: a step of "{self._name}" is {column._layout_()}, but in '
                    f"{model.location} it is {model[self._name]._layout_()}; make them alike with derive()."
                )
