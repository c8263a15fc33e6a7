"""`Field(relative_to=)`: which element of the state is subtracted from each element of an action."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.companions import find_mask
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field
from episodepipes.core.schema import UNSCALED, Meaning, find_doubtful_order
from episodepipes.reading.plan import Cells, ReadPlan


@dataclass(frozen=True, eq=False)
class Pairing:
    """The field's elements at `places` lose the anchor's at `anchors`, after those are brought to the field's scale."""

    places: Ints
    anchors: Ints
    factor: Array | None
    shift: Array | None

    def subtract(self, values: Array, first: Array, filled: Array) -> None:
        """Cells that are not `filled` are padding of zeros, and stay so."""
        taken = first[..., self.anchors]
        if self.factor is not None:
            taken = taken * self.factor + self.shift
        values[..., self.places] -= np.where(filled[..., None], taken, 0)


class Subtraction:
    """One field's, over one table, whose episodes may be of different robots. Each episode is paired only once."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._pairings: dict[int, Pairing] = {}

    def apply(self, plan: ReadPlan, values: Array, anchors: Array, cells: Cells) -> None:
        """Both arrays have the axes of their cells, and then those of a step."""
        field, filled = self._field, cells.rows > 0
        if values.dtype.kind != "f" or values.ndim != 5 or anchors.ndim != 5 or anchors.dtype.kind not in "iuf":
            raise DataError(
                f'{plan.episode(plan.lead).location}: "{field.key}" and "{field.relative_to}" must be vectors, and the '
                "first of floats."
            )
        first = anchors[:, :1] if plan.time_first else anchors[:, :, :1]
        places = (
            [0] if plan.addresses.whole is not None else np.where(plan.live, plan.windows.episode, plan.lead).tolist()
        )
        for place in set(places).difference(self._pairings):
            self._pairings[place] = _pair_elements(plan.episode(place), field)
        each = list(map(self._pairings.__getitem__, places))
        distinct = set(each)
        for pairing in distinct:
            own = filled
            if len(distinct) > 1:
                shape = (plan.batches, 1, -1, 1) if plan.time_first else (plan.batches, -1, 1, 1)
                own = filled & np.reshape([one is pairing for one in each], shape)
            pairing.subtract(values, first, own)


def _pair_elements(episode: Episode, field: Field) -> Pairing:
    """The pairing for an episode, which all with the same schema share."""
    keys = field.key, str(field.relative_to)
    own, other = map(episode.meaning, keys)
    size, other_size = (_count_real(episode, key) for key in keys)
    try:
        return _pair(*keys, own, other, size, other_size, tuple(field.absolute))
    except DataError as error:
        raise DataError(f"{episode.location}: {error}") from None


def _count_real(episode: Episode, key: str) -> int:
    """How many elements the key had before `conform` padded it."""
    shape = (episode[key] if key in episode else episode.meta_columns[key]).step_shape
    mask = find_mask(episode, key)
    return shape[0] if mask is None or not len(episode) else int(episode[mask][0].sum())


@lru_cache(256)
def _pair(
    key: str, anchor: str, own: Meaning, other: Meaning, size: int, other_size: int, absolute: tuple[int, ...]
) -> Pairing:
    if own.mixed or other.mixed:
        raise DataError(
            f'"{key if own.mixed else anchor}" has steps that were scaled, padded or named in different ways, or were '
            "changed after normalize, so relative_to cannot allow for that. Join datasets with merge() or mix(), "
            "which keep their episodes apart, or put normalize after collate."
        )
    if doubt := find_doubtful_order(key, own, other) or find_doubtful_order(anchor, other, own):
        raise DataError(doubt)
    places = sorted(set(range(size)) - {place % max(size, 1) for place in absolute})
    sources = _match_names(key, anchor, own.names, other.names, places) if own.names and other.names else places
    if size and (not all(-size <= place < size for place in absolute) or max(sources, default=-1) >= other_size):
        raise DataError(
            f'"{key}" has {size} numbers, and "{anchor}" has {other_size}; '
            f"absolute={list(absolute)} must lie within the first, and cover what the second lacks."
        )
    for name, meaning, used in ((key, own, places), (anchor, other, sources)):
        if turned := [place for place, one in zip(places, used, strict=True) if one in (meaning.rotations or ())]:
            raise DataError(
                f'"{name}" holds a rotation, which relative_to cannot subtract. Add {turned} to absolute=, or, to '
                f'subtract them as plain numbers, add ep.declare("{name}", rotations=[]).'
            )
    if own.unit and other.unit and own.unit != other.unit:
        raise DataError(
            f'"{key}" is in {own.unit}, and "{anchor}" in {other.unit}. Convert one with derive(), or, if a unit is '
            f'wrong, add ep.declare("{anchor}", unit="{own.unit}").'
        )
    at, taken = np.array(places, np.int64), np.array(sources, np.int64)
    if own.scale is None and other.scale is None:
        return Pairing(at, taken, None, None)
    mine, theirs = (own.scale or UNSCALED).widen(size), (other.scale or UNSCALED).widen(other_size)
    if mine.centre.ndim != 1 or theirs.centre.ndim != 1:
        raise DataError(f'"{key}" and "{anchor}" must be scaled element by element, for relative_to.')
    spread = mine.spread[at]
    return Pairing(at, taken, theirs.spread[taken] / spread, (theirs.centre[taken] - mine.centre[at]) / spread)


def _match_names(key: str, anchor: str, names: Sequence[str], others: Sequence[str], places: list[int]) -> list[int]:
    """Names match as they are, or without the words that all of a key's share, as "pan.goal" does with "pan.pos"."""
    if names[: len(others)] == others[: len(names)]:
        return places
    for own, other in ((names, others), (_find_stems(names), _find_stems(others)), (_find_stems(names), others)):
        if all(other.count(own[place]) == 1 for place in places):
            return [other.index(own[place]) for place in places]
    lacking = [names[place] for place in places if others.count(names[place]) != 1]
    raise DataError(
        f'"{anchor}" has the elements {list(others)}, so nothing to subtract from {lacking} of "{key}". List their '
        f'places in absolute=, or name both alike with ep.declare("{anchor}", names=[...]).'
    )


def _find_stems(names: Sequence[str]) -> list[str]:
    words = [re.findall(r"[^\W\d_]+|\d+", name.casefold()) for name in names]
    shared = set(words[0]).intersection(*words)
    return ["_".join(word for word in own if word not in shared) for own in words]
