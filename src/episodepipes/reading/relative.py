"""`Field(relative_to=, rotation=)` on a batch, whose rows may be of different robots."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array
from episodepipes.core.companions import count_real, find_mask
from episodepipes.core.conversion import Conversion
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field
from episodepipes.core.schema import UNKNOWN, Meaning, Scale
from episodepipes.reading.pairing import plan_conversion
from episodepipes.reading.plan import Cells, ReadPlan


@dataclass(frozen=True, eq=False)
class ScaledConversion:
    """A conversion between keys that `normalize` may have scaled, and `conform` may have `padded`."""

    conversion: Conversion
    padded: bool
    own: Scale | None
    state: Scale | None
    result: Scale | None
    """A difference is divided by its element's spread, and has no centre."""

    def apply(self, values: Array, state: Array | None) -> Array:
        result = self.conversion.forward(
            _unscale(values, self.own), state if state is None else _unscale(state, self.state)
        )
        return result if self.result is None else (result - self.result.centre) / self.result.spread


def _unscale(values: Array, scale: Scale | None) -> Array:
    return values if scale is None else values[..., : len(scale.centre)] * scale.spread + scale.centre


class Converter:
    """One field's conversions over one table. Each episode's is found only once."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._known: dict[int, ScaledConversion] = {}

    def apply(self, plan: ReadPlan, values: Array, cells: Cells, states: Array | None) -> Array:
        """The arrays have the axes of their cells, and then those of a step. `values` is reused if the result fits."""
        field, location = self._field, plan.episode(plan.lead).location
        if values.dtype.kind != "f" or values.ndim != 5:
            raise DataError(f'{location}: "{field.key}" must be a vector of floats, for relative_to or rotation.')
        if states is not None:
            if states.ndim != 5 or states.dtype.kind not in "iuf":
                raise DataError(f'{location}: "{field.key}" and "{field.relative_to}" must be vectors of numbers.')
            states = np.broadcast_to(
                states[:, :1] if plan.time_first else states[:, :, :1], (*values.shape[:4], states.shape[4])
            )
        out = None
        for one, own in self._share_out(plan, cells):
            size = one.conversion.move(one.conversion.size)
            width = values.shape[4] if one.padded else size
            if out is None:
                out = values if width == values.shape[4] else np.zeros((*values.shape[:4], width), values.dtype)
            if size > width or width != out.shape[4]:
                raise DataError(
                    f'{location}: as {field.rotation}, "{field.key}" has {size} numbers in some rows of the batch, '
                    f"which has room for {out.shape[4]}. Give conform() a shape that holds those of every robot."
                )
            given, state = values[own], None if states is None else states[own]
            result = one.apply(given, state)
            if one.conversion.turns and np.isnan(result).any() and np.isfinite(given).all():
                raise DataError(
                    f'{location}, or another episode of its batch: a rotation in "{field.key}" or in its state is all '
                    "zeros or not a number. Leave out such steps, as with segment(where=)."
                )
            out[own, :size], out[own, size:] = result, 0
        assert out is not None
        return out

    def fit_mask(self, plan: ReadPlan, mask: Array, cells: Cells) -> None:
        """Make the mask of `conform` true on as many elements as the field now has."""
        for one, own in self._share_out(plan, cells):
            mask[own] = np.arange(mask.shape[4]) < one.conversion.move(one.conversion.size)

    def _share_out(self, plan: ReadPlan, cells: Cells) -> Iterator[tuple[ScaledConversion, Array]]:
        """Each conversion with its cells. Those that are padding of zeros belong to none, and stay zeros."""
        whole = plan.addresses.whole is not None
        places = [0] if whole else np.where(plan.live, plan.windows.episode, plan.lead).tolist()
        for place in set(places).difference(self._known):
            self._known[place] = find_conversion(plan.episode(place), self._field)
        each, filled = list(map(self._known.__getitem__, places)), cells.rows > 0
        shape = (plan.batches, 1, -1, 1) if plan.time_first else (plan.batches, -1, 1, 1)
        for one in (distinct := dict.fromkeys(each)):
            yield one, filled & np.reshape([own is one for own in each], shape) if len(distinct) > 1 else filled


def find_conversion(episode: Episode, field: Field) -> ScaledConversion:
    """The conversion for an episode, which all with the same schema share."""
    key, anchor = field.key, field.relative_to
    own = episode.meaning(key), _count_real(episode, key)
    other = (UNKNOWN, 0) if anchor is None else (episode.meaning(anchor), _count_real(episode, anchor))
    try:
        return _plan(key, anchor, tuple(field.absolute), field.rotation, *own, *other)
    except DataError as error:
        raise DataError(f"{episode.location}: {error}") from None


def _count_real(episode: Episode, key: str) -> int:
    """How many elements the key had before `conform` padded it."""
    shape = (episode[key] if key in episode else episode.meta_columns[key]).step_shape
    mask = find_mask(episode, key)
    return shape[0] if mask is None or not len(episode) else count_real(episode[mask])


@lru_cache(256)
def _plan(
    key: str, anchor: str | None, absolute: tuple[int, ...], form: str | None,
    own: Meaning, size: int, other: Meaning, other_size: int,
) -> ScaledConversion:  # fmt: skip
    field = Field(key, relative_to=anchor, absolute=absolute, rotation=form)
    conversion = plan_conversion(field, own, size, other, other_size)
    mine, theirs, result = _cut_scale(key, own, size), _cut_scale(anchor, other, other_size), None
    if mine is not None:
        scaled = set(np.flatnonzero((mine.centre != 0) | (mine.spread != 1)).tolist())
        for pose, _, frame in conversion.turns:
            if scaled.intersection(pose.rotation_places if frame is None else pose.places):
                raise DataError(
                    f'normalize has scaled the pose in "{key}", and that scale does not hold in another frame or form. '
                    "Give stats() the same fields as collate(), and put normalize after that."
                )
        centre, spread = np.zeros(conversion.move(size)), np.ones(conversion.move(size))
        for place in scaled:
            centre[conversion.move(place)] = 0 if place in conversion.places else mine.centre[place]
            spread[conversion.move(place)] = mine.spread[place]
        result = Scale.of(centre, spread)
    return ScaledConversion(conversion, own.mask is not None, mine, theirs, result)


def _cut_scale(key: str | None, meaning: Meaning, size: int) -> Scale | None:
    """The scale of a key's real elements."""
    if meaning.scale is None:
        return None
    if (scale := meaning.scale.widen(size)).centre.ndim != 1:
        raise DataError(f'"{key}" must be scaled element by element, for relative_to or rotation.')
    return Scale.of(scale.centre[:size], scale.spread[:size])
