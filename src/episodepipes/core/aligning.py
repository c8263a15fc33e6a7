"""Putting the named elements of several datasets' keys in one order."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.inference import next_keys
from episodepipes.core.renaming import add_columns
from episodepipes.core.schema import UNKNOWN, Meaning, Schema, find_conflict


class Aligner:
    """Gives an episode's elements the order of the first of these schemas that has the same names."""

    def __init__(self, schemas: Iterable[Schema]) -> None:
        self.models: dict[str, list[Meaning]] = {}
        for schema in schemas:
            for key, meaning in schema.meanings.items():
                if meaning.names or meaning.unit:
                    self.models.setdefault(key, []).append(meaning)

    def __call__(self, episode: Episode) -> Episode:
        for key, models in self.models.items():
            if key in episode:
                episode = _align_key(episode, key, models)
        return episode


def _align_key(episode: Episode, key: str, models: Sequence[Meaning]) -> Episode:
    own = episode.schema[key]
    conflicts = [find_conflict(key, replace(own, names=None), model) for model in models if model.unit][:1]
    if conflict := next(filter(None, [*conflicts, *(_find_misplaced(key, own, model) for model in models)]), None):
        raise DataError(f"{episode.location}: {conflict}")
    names = sorted(own.names or ())
    model = next((one for one in models if one.names and sorted(one.names) == names), own)
    if not own.names or not model.names or own.names == model.names or len(set(names)) < len(names):
        return episode
    order = tuple(map(own.names.index, model.names))
    following = next_keys(episode.schema, episode.keys()).get(key)
    keys = [key, following] if following and not episode.schema[following].names else [key]
    function = partial(_reorder, order)
    columns = {one: Computed([episode[one]], function, token=("reordered", order)) for one in keys}
    meanings = {one: _reorder_meaning(episode.schema[one], order) for one in keys}
    meanings[key] = replace(meanings[key], names=model.names, details=model.details)
    return replace(episode, columns=add_columns(episode.columns, columns), schema=episode.schema.declare(meanings))


def _find_misplaced(key: str, own: Meaning, model: Meaning) -> str | None:
    """Vectors of one size that share only some names, at other places, have no common order."""
    names, others = own.names or (), model.names or ()
    if len(names) != len(others) or set(names) == set(others):
        return None
    if any(name != other and name in others for name, other in zip(names, others, strict=True)):
        return (
            f'the elements of "{key}" are {list(names)}, and in another dataset {list(others)}. Give both the same '
            f'names, each in its own order, with ep.declare("{key}", names=[...]).'
        )
    return None


def _reorder(order: tuple[int, ...], values: Array) -> Array:
    """Padding stays at the end."""
    return values[..., [*order, *range(len(order), values.shape[-1])]]


def _reorder_meaning(meaning: Meaning, order: tuple[int, ...]) -> Meaning:
    if meaning.rotations:
        meaning = replace(meaning, rotations=sorted(map(order.index, meaning.rotations)))
    if (scale := meaning.scale) is not None and np.ndim(scale.centre):
        centre, spread = _reorder(order, scale.centre), _reorder(order, scale.spread)
        meaning = replace(meaning, scale=replace(scale, centre=centre, spread=spread, token=f"{scale.token}{order}"))
    return meaning


class ConflictCheck:
    """Refuses episodes whose keys differ in unit or in the order of their names, where their steps are put together."""

    def __init__(self) -> None:
        self._met: dict[str, dict[Meaning, str]] = {}
        self._passed: set[Schema] = set()

    def check(self, schema: Schema, keys: Iterable[str], location: str) -> None:
        """`keys` must be the same for all episodes that share a schema."""
        if schema in self._passed:
            return
        for key in keys:
            if (meaning := schema[key]).names or meaning.unit:
                met = self._met.setdefault(key, {})
                for other, elsewhere in list(met.items()):
                    if conflict := find_conflict(key, meaning, other):
                        raise DataError(f"{location}, unlike {elsewhere}: {conflict}")
                met.setdefault(replace(UNKNOWN, names=meaning.names, unit=meaning.unit, scale=meaning.scale), location)
        self._passed.add(schema)
