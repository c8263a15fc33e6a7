"""Taking the keys of several datasets together: in one order, without conflict, and under one schema."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array
from episodepipes.core.companions import count_real
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.inference import next_keys
from episodepipes.core.pose import reorder_pose
from episodepipes.core.renaming import add_columns
from episodepipes.core.schema import NO_SCHEMA, Meaning, Schema, find_conflict, find_doubtful_order


class Aligner:
    """Gives an episode's elements the order of the first of these schemas that has the same names."""

    def __init__(self, schemas: Iterable[Schema]) -> None:
        self.models: dict[str, list[Meaning]] = {}
        for schema in schemas:
            for key, meaning in schema.meanings.items():
                if _may_conflict(meaning):
                    self.models.setdefault(key, []).append(meaning)

    def __call__(self, episode: Episode) -> Episode:
        for key, models in self.models.items():
            if key in episode:
                episode = _align_key(episode, key, models)
        return episode


def _may_conflict(meaning: Meaning) -> bool:
    return bool(meaning.names or meaning.former_names or meaning.unit or meaning.poses)


def _align_key(episode: Episode, key: str, models: Sequence[Meaning]) -> Episode:
    own = episode.schema[key]
    unnamed = replace(own, names=None, former_names=None, poses=None)
    conflicts = [find_conflict(key, unnamed, model) for model in models if model.unit][:1]
    for model in models:
        conflicts += [_find_misplaced(key, own, model), find_doubtful_order(key, own, model)]
    if conflict := next(filter(None, conflicts), None):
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
    """A pose whose parts come apart is left as a rotation of no known form."""
    if places := meaning.rotation_places:
        poses = [moved for pose in meaning.poses or () if (moved := reorder_pose(pose, order))]
        meaning = replace(meaning, rotations=sorted(map(order.index, places)), poses=poses or None)
    if (scale := meaning.scale) is not None and np.ndim(scale.centre):
        centre, spread = _reorder(order, scale.centre), _reorder(order, scale.spread)
        meaning = replace(meaning, scale=replace(scale, centre=centre, spread=spread, token=f"{scale.token}{order}"))
    return meaning


class ConflictCheck:
    """Refuses episodes whose keys differ in unit or in the order of their names, where their steps are put together."""

    def __init__(self, any_form: bool = False) -> None:
        self._any_form = any_form
        self._met: dict[str, dict[Meaning, str]] = {}
        self._passed: set[Schema] = set()

    def check(self, schema: Schema, keys: Iterable[str], location: str) -> None:
        """`keys` must be the same for all episodes that share a schema."""
        if schema in self._passed:
            return
        for key in keys:
            if _may_conflict(meaning := replace(schema[key], poses=None) if self._any_form else schema[key]):
                met = self._met.setdefault(key, {})
                for other, elsewhere in list(met.items()):
                    if conflict := find_conflict(key, meaning, other):
                        raise DataError(f"{location}, unlike {elsewhere}: {conflict}")
                met.setdefault(replace(meaning, texts=None, details=None), location)
        self._passed.add(schema)


@dataclass(frozen=True)
class Pooled:
    """The schema of steps from many episodes, once `concat` or a buffer has put them in the same columns."""

    schema: Schema = NO_SCHEMA
    sizes: Mapping[str, int] = field(default_factory=dict)
    """For each key that has come, how many of a step's elements `conform` had found real, or else 0."""

    @staticmethod
    def of_plain(plain: Mapping[str, Mapping[str, Any]]) -> "Pooled":
        meanings = {key: Meaning(**one["meaning"]) for key, one in plain.items()}
        return Pooled(Schema(meanings), {key: int(one["size"]) for key, one in plain.items()})

    def as_plain(self) -> dict[str, Any]:
        """The pool as plain data, for a buffer's state."""
        return {key: {"meaning": self.schema[key].as_plain(), "size": size} for key, size in self.sizes.items()}

    def add(self, episode: Episode) -> "Pooled":
        """The pool with an episode's steps too. A conflict is an error."""
        meanings, sizes = {}, dict(self.sizes)
        for key in episode:
            own, pooled = episode.schema[key], self.schema[key]
            size = count_real(episode[own.mask]) if own.mask and own.mask in episode else 0
            if conflict := find_conflict(key, own, pooled):
                raise DataError(f"{episode.location}, unlike the episodes before it: {conflict}")
            meanings[key] = _pool_meanings(pooled, own, sizes[key] == size) if key in sizes else own
            sizes.setdefault(key, size)
        return Pooled(self.schema.declare(meanings), sizes)


def _pool_meanings(one: Meaning, other: Meaning, padded_alike: bool) -> Meaning:
    """What either declares, but for that on which they differ."""
    if one == other and padded_alike:
        return one
    first, second = one.known(), other.known()
    differing = {name for name in ("names", "texts", "pixels") if first.get(name) and second.get(name)}
    differing = {name for name in differing if first[name] != second[name]}
    differing |= {name for name in ("scale", "poses") if first.get(name) != second.get(name)}
    pooled = {name: value for name, value in (second | first).items() if name not in differing}
    if "poses" in differing:
        pooled["rotations"] = sorted({*one.rotation_places, *other.rotation_places})
    if differing & {"names", "scale"} or not padded_alike:
        pooled["mixed"] = True
    return Meaning(**pooled)
