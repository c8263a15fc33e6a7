"""The fields of a batch, and what is settled about them once for each table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.core.arrays import Array
from episodepipes.core.episode import Episode, keys_under
from episodepipes.core.field import Field, is_converted, transforms_of
from episodepipes.core.goal import Goal
from episodepipes.core.table import EpisodeTable
from episodepipes.reading.key import Key, Request
from episodepipes.reading.plan import Cells, ReadPlan
from episodepipes.reading.relative import Converter
from episodepipes.reading.sections import SplitKey
from episodepipes.reading.takes import Takes

_FIRST = "is_first"


class Fields:
    """A batch's fields by name, and by the key that they read."""

    def __init__(self, named: Mapping[str, Field]) -> None:
        self.named, self.transforms = named, any(transforms_of(field) for field in named.values())
        self.converted = [name for name, field in named.items() if is_converted(field)]
        self.by_key: dict[str, dict[str, Field]] = {}
        self.goals: dict[Goal, list[str]] = {}
        """The keys that are read at each goal."""
        self.read_ahead = {field.key for field in named.values() if np.max(field.seconds or field.offsets) > 0}
        for name, field in named.items():
            self.by_key.setdefault(field.key, {})[name] = field
            if field.goal:
                self.goals.setdefault(field.goal, []).append(field.key)
            if field.relative_to is not None:
                self.by_key.setdefault(field.relative_to, {})[name_anchor(name)] = Field(field.relative_to, pad="edge")

    def within(self, episode: Episode) -> Fields:
        """The fields, with one for each of the episode's keys in place of a field that names a group."""
        named = {}
        for name, field in self.named.items():
            known = field.key in episode or field.key in episode.meta_columns
            keys = [] if known else keys_under(field.key, [*episode, *episode.meta_columns])
            for key in keys:  # its further entries are those of the first
                alone = field if key == keys[0] else replace(field, mask=None, distance=None)
                named[name + key.removeprefix(field.key)] = replace(alone, key=key)
            if not keys:
                named[name] = field
        return self if named.keys() == self.named.keys() else Fields(named)

    def with_beginnings(self, episode: Episode) -> tuple[Fields, list[str]]:
        """The fields to read for consecutive windows, and the entries that must be true where a row starts anew."""
        flags = self.by_key.get(_FIRST, {})
        names = [name for name, field in flags.items() if field.offsets == 0 and not field.goal] or [_FIRST]
        if _FIRST in episode:
            return Fields({**dict.fromkeys(names, Field(_FIRST)), **self.named}), names
        unstored = flags.keys() & names
        return Fields({name: field for name, field in self.named.items() if name not in unstored}), names


def name_anchor(name: str) -> str:
    """The name of the field, which is in no batch, that another is relative to."""
    return f"\0{name}"


class TableKeys:
    """What is known of one table's keys. It `recurs` unless it was made for a single batch."""

    def __init__(self, recurs: bool) -> None:
        self._recurs = recurs
        self._keys: dict[str, Key] = {}
        self._resolved: Fields | None = None
        self._converters: dict[str, Converter] = {}
        self.finishers: dict[tuple[str, np.dtype[Any]], Callable[[Array], Any]] = {}
        """By a field's name and dtype: what turns its array into a batch's entry."""
        self.takes: Takes | None = None
        self._common: tuple[Fields, str, Array] | None = None

    def key(self, name: str, fields: Fields, request: Request) -> Key:
        if name not in self._keys:
            with request.cache.memory.claim((self, name), wait=True):
                if name not in self._keys:
                    converts = all(field.rotation for field in fields.named.values() if field.key == name)
                    self._keys[name] = Key(name, request, self._recurs, name in fields.read_ahead, converts)
        return self._keys[name]

    def convert(self, fields: Fields, plan: ReadPlan, gathered: dict[str, tuple[Key, Cells, Array]]) -> None:
        """Replace the values of the fields that have `relative_to` or `rotation`, and fit their masks to them."""
        for name in fields.converted:
            field, (key, cells, values) = fields.named[name], gathered[name]
            converter = self._converters.get(name) or self._converters.setdefault(name, Converter(field))
            states = None if field.relative_to is None else gathered[name_anchor(name)][2]
            gathered[name] = key, cells, converter.apply(plan, values, cells, states)
            if field.rotation is None:
                continue
            for mask in fields.by_key.get(plan.episode(plan.lead).schema[field.key].mask or "", ()):
                if any(other.key == field.key and other.rotation != field.rotation for other in fields.named.values()):
                    raise DataError(f'"{mask}" cannot mask "{field.key}" in two forms; give its fields one rotation=.')
                converter.fit_mask(plan, gathered[mask][2], gathered[mask][1])

    def stable(self, *, in_memory: bool) -> bool:
        """Whether all keys that were read may be read early. Arrays `in_memory` may, unless the user changes them."""
        return all(key.stable or (in_memory and key.in_memory) for key in list(self._keys.values()))

    def expand_groups(self, fields: Fields, plan: ReadPlan) -> Fields:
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

    def __init__(self, keys_of: Callable[[EpisodeTable], TableKeys], lead: EpisodeTable) -> None:
        """The batch's entries mean what they do in the table `lead`."""
        super().__init__(recurs=False)
        self._keys_of, self._lead = keys_of, keys_of(lead)
        self.finishers = self._lead.finishers

    def expand_groups(self, fields: Fields, plan: ReadPlan) -> Fields:
        return self._lead.expand_groups(fields, plan)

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


def other_keys(location: str, keys: list[str], other_location: str, others: list[str]) -> DataError:
    return DataError(
        f"{location}: has the keys {quoted(keys)}, but {other_location} has {quoted(others)}; "
        "tell collate which ones to read."
    )
