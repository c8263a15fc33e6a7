"""The entries of a batch, as tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.base.session import current_totals
from episodepipes.core.arrays import Array, Layout, as_array
from episodepipes.core.blocks.batch import current_cache
from episodepipes.core.draws import draw
from episodepipes.core.episode import Episode, keys_under
from episodepipes.core.field import Field, transforms_of
from episodepipes.core.goal import Goal
from episodepipes.core.origins import NOTE
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.libraries import torch
from episodepipes.reading.gather import gather
from episodepipes.reading.goals import targets_of
from episodepipes.reading.key import Key, Request
from episodepipes.reading.origins import trace_origin
from episodepipes.reading.plan import Cells, ReadPlan, Targets
from episodepipes.reading.relative import Subtraction
from episodepipes.reading.sections import SplitKey

FIRST = "is_first"

Layouts = dict[str, tuple[tuple[int, ...], np.dtype[Any], bool]]
"""For each field, the shape and dtype of a step, and whether it is per step rather than meta."""


class Fields:
    """A batch's fields by name, and by the key that they read."""

    def __init__(self, named: Mapping[str, Field]) -> None:
        self.named, self.transforms = named, any(transforms_of(field) for field in named.values())
        self.by_key: dict[str, dict[str, Field]] = {}
        self.goals: dict[Goal, list[str]] = {}
        """The keys that are read at each goal."""
        self.read_ahead = {field.key for field in named.values() if np.max(field.seconds or field.offsets) > 0}
        for name, field in named.items():
            self.by_key.setdefault(field.key, {})[name] = field
            if field.goal:
                self.goals.setdefault(field.goal, []).append(field.key)
            if field.relative_to is not None:
                self.by_key.setdefault(field.relative_to, {})[_anchor(name)] = Field(field.relative_to, pad="edge")

    def within(self, episode: Episode) -> Fields:
        """With a field for each key of a group."""
        named = {}
        for name, field in self.named.items():
            known = field.key in episode or field.key in episode.meta_columns
            keys = [] if known else keys_under(field.key, [*episode, *episode.meta_columns])
            for key in keys:  # its further entries are those of the first
                alone = field if key == keys[0] else replace(field, mask=None, distance=None)
                named[name + key.removeprefix(field.key)] = replace(alone, key=key)
            named |= {} if keys else {name: field}
        return self if named.keys() == self.named.keys() else Fields(named)


def _anchor(name: str) -> str:
    """The name of the field, which is in no batch, that another is relative to."""
    return f"\0{name}"


class TableKeys:
    """What is known of one table's keys. It `recurs` unless it was made for a single batch."""

    def __init__(self, recurs: bool) -> None:
        self._recurs = recurs
        self._keys: dict[str, Key] = {}
        self._resolved: Fields | None = None
        self.subtractions: dict[str, Subtraction] = {}
        self.notes: dict[str, dict[str, Any] | None] = {}
        """For each entry, its origin as it is noted on its tensors."""
        self._common: tuple[Fields, str, Array] | None = None

    def key(self, name: str, fields: Fields, request: Request) -> Key:
        if name not in self._keys:
            with request.cache.memory.claim((self, name), wait=True):
                if name not in self._keys:
                    self._keys[name] = Key(name, request, self._recurs, name in fields.read_ahead)
        return self._keys[name]

    def stable(self, *, in_memory: bool) -> bool:
        """Whether all keys that were read may be read early. Arrays `in_memory` may, unless the user changes them."""
        return all(key.stable or (in_memory and key.in_memory) for key in list(self._keys.values()))

    def resolved(self, fields: Fields, plan: ReadPlan) -> Fields:
        self._resolved = self._resolved or fields.within(plan.episode(plan.lead))
        return self._resolved

    def common(self, plan: ReadPlan) -> Fields:
        """A field for each per-step key, which all episodes must share."""
        if self._common is None:
            lead = plan.episode(plan.lead)
            self._common = Fields({key: Field(key) for key in lead}), lead.location, np.zeros(len(plan.table), bool)
        fields, model, checked = self._common
        if plan.addresses.whole is not None:
            return fields
        places = plan.windows.episode[plan.live]
        for place in dict.fromkeys(places[~checked[places]].tolist()):
            if (episode := plan.episode(place)).keys() != fields.named.keys():
                raise other_keys(episode.location, list(episode), model, list(fields.named))
            checked[place] = True
        return fields


class SplitKeys(TableKeys):
    """The keys of one batch's tables that lie side by side."""

    def __init__(self, keys_of: Callable[[EpisodeTable], TableKeys]) -> None:
        super().__init__(recurs=False)
        self._keys_of = keys_of

    def key(self, name: str, fields: Fields, request: Request) -> Key:
        if name not in self._keys:
            keys_of = self._keys_of
            self._keys[name] = SplitKey(name, request, lambda own: keys_of(own.plan.table).key(name, fields, own))
        return self._keys[name]

    def common(self, plan: ReadPlan) -> Fields:
        (fields, model), *others = (
            (self._keys_of(own.table).common(own), own.episode(own.lead)) for _, own in plan.sections
        )
        for other, episode in others:
            if other.named.keys() != fields.named.keys():
                raise other_keys(episode.location, list(episode), model.location, list(model))
        return fields


def entries(fields: Fields, keys: TableKeys, request: Request, layouts: Layouts) -> dict[str, list[Any]]:
    """Each field and each field's mask, with its value in each of the plan's batches. Records each field's layout."""
    plan, gathered, totals = request.plan, [], current_totals()
    targets = _targets(fields, keys, request) if fields.goals else {}
    for name, own in fields.by_key.items():
        began, key, listed = perf_counter(), keys.key(name, fields, request), list(own.values())
        cells = [key.cells(plan, field, targets) for field in listed]
        gathered.append((key, own, cells, gather(key, listed, cells, request)))
        totals["key", name] += perf_counter() - began
    found: dict[str, Any] = dict.fromkeys(fields.named)
    for key, own, cells, arrays in gathered:
        for (name, field), some, values in zip(own.items(), cells, arrays, strict=True):
            if name not in fields.named:
                continue
            if field.relative_to is not None:
                anchors = next(
                    made[list(of).index(_anchor(name))] for _, of, _, made in gathered if _anchor(name) in of
                )
                if name not in keys.subtractions:
                    keys.subtractions[name] = Subtraction(field)
                keys.subtractions[name].apply(plan, values, anchors, some)
            layouts[name] = values.shape[4:], values.dtype, key.per_step
            found[name] = _values(plan, key, field, values)
            if name not in keys.notes:
                layout = Layout(values.shape[4:], values.dtype)
                keys.notes[name] = trace_origin(name, field, plan.episode(plan.lead), layout)
            if (note := keys.notes[name]) is not None:
                for tensor in found[name]:
                    setattr(tensor, NOTE, note)
            if field.mask is not None:
                found[field.mask] = tensors(squeezed(plan, _mask(some), key.per_step, field.offsets))
            if field.distance is not None and field.goal:
                found[field.distance] = tensors(squeezed(plan, plan.distances(targets[field.goal])))
    return found


def entries_with_beginnings(
    fields: Fields, keys: TableKeys, request: Request, layouts: Layouts
) -> dict[str, list[Any]]:
    """`entries` for consecutive windows: "is_first" is true where a row starts anew, and where the episodes say so."""
    plan, flags = request.plan, fields.by_key.get(FIRST, {})
    names = [name for name, field in flags.items() if field.offsets == 0 and not field.goal] or [FIRST]
    if FIRST in plan.episode(plan.lead):
        named = {**dict.fromkeys(names, Field(FIRST)), **fields.named}
    else:
        named = {name: field for name, field in fields.named.items() if not (name in flags and name in names)}
    found = entries(Fields(named), keys, request, layouts)
    for name in names:
        fresh = tensors(squeezed(plan, plan.beginnings()))
        found[name] = list(map(_raised, found[name], fresh)) if name in found else fresh
    return found


def read_every_step(episode: Episode, named: Mapping[str, Field], size: int) -> Iterator[tuple[int, dict[str, Array]]]:
    """The entries of each step of an episode, `size` steps at a time, each part with the number of its first."""
    table, fields, keys = EpisodeTable.of([episode]), Fields(named), TableKeys(recurs=False)
    for first in range(0, len(episode), size):
        steps = np.arange(first, min(first + size, len(episode)))
        plan = ReadPlan(Windows(table, np.zeros_like(steps), steps, None), seeds=draw(0, steps))
        found = entries(fields, keys, Request(plan, current_cache()), {})
        yield first, {name: as_array(batches[0]) for name, batches in found.items()}


def _raised(flags: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    return flags.masked_fill(where.reshape(*where.shape, *[1] * (flags.ndim - where.ndim)), 1)


def _targets(fields: Fields, keys: TableKeys, request: Request) -> dict[Goal, Targets]:
    plan, targets = request.plan, {}
    for number, (goal, names) in enumerate(fields.goals.items()):
        final_rows = plan.live.copy()
        for name in names:
            final_rows[plan.live] &= (
                keys.key(name, fields, request).have_final_rows(plan, plan.windows.episode[plan.live]) > 0
            )
        targets[goal] = targets_of(goal, number, plan, final_rows)
    return targets


def _mask(cells: Cells) -> Array:
    return np.ones(cells.rows.shape, bool) if cells.real is None else cells.real.copy()


def _values(plan: ReadPlan, key: Key, field: Field, values: Array) -> list[Any]:
    if field.stack and values.ndim > 4:
        values = values.reshape(*values.shape[:3], values.shape[3] * values.shape[4], *values.shape[5:])
    values = squeezed(plan, values, key.per_step, field.offsets)
    if values.dtype.kind == "O":
        lists: list[Any] = values.tolist()
        return lists
    try:
        each = tensors(values)
    except TypeError as error:
        raise DataError(
            f'{plan.episode(plan.lead).location}: torch has no dtype for the {values.dtype} of "{key.name}"; '
            "leave it out, or give its Field a dtype or a transform."
        ) from error
    return [tensor.bfloat16() for tensor in each] if field.dtype is torch.bfloat16 else each


def squeezed(plan: ReadPlan, array: Array, per_step: bool = True, offsets: object = 0) -> Array:
    """Without the axis of time where there is none, and that of offsets where there is just one."""
    time = 1 if plan.time_first and per_step else 2
    no_time = () if per_step and plan.windows.length is not None else (time,)
    return array.squeeze((*no_time, 3) if isinstance(offsets, int) else no_time)


def tensors(array: Array) -> list[torch.Tensor]:
    """One for each batch."""
    return [torch.from_numpy(array[0])] if len(array) == 1 else list(map(torch.from_numpy, array))


def other_keys(location: str, keys: list[str], other_location: str, others: list[str]) -> DataError:
    return DataError(
        f"{location}: has the keys {quoted(keys)}, but {other_location} has {quoted(others)}; "
        "tell collate which ones to read."
    )
