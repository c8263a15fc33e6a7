"""The statistics of keys over many episodes, with padding and stale steps left out."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.companions import find_mask
from episodepipes.core.dtypes import kind_of
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field
from episodepipes.core.inference import infer
from episodepipes.core.origins import Form
from episodepipes.core.schema import UNKNOWN, Meaning, find_conflict
from episodepipes.reading.batches import read_every_step
from episodepipes.reading.reader import StepReader, part_length
from episodepipes.statistics.saved import Summary
from episodepipes.statistics.tally import Tally


class Steps(NamedTuple):
    """Some steps of a key. `real` is its mask's, if `conform` has padded it."""

    numbers: Ints
    values: Array
    real: Array | None


class Measure:
    """One key's statistics so far. Steps with different masks are tallied apart, and joined element by element."""

    def __init__(self, name: str, location: str, meaning: Meaning, layout: Layout, chunks: bool = False) -> None:
        """Steps that are `chunks` of vectors are also measured with all their offsets together."""
        self._name, self.location, self.meaning, self._layout = name, location, meaning, layout
        label = f'{location}: "{name}" is {layout}'
        if kind_of(layout.dtype) not in "biuf" or 0 in layout.shape:
            raise DataError(f"{label}, which has no statistics.")
        if meaning.kind is None:
            raise DataError(
                f"{label}, which may be a picture, with statistics for each channel, or numbers that each get their "
                f'own. Add ep.declare("{name}", kind="vector") or kind="picture", or list the pictures in pictures=.'
            )
        if meaning.is_image and len(layout.shape) not in (2, 3):
            raise DataError(f"{label}, but a picture has 2 or 3 axes.")
        self.whole = self._new_tally()
        self.padded: dict[bytes, Tally] = {}
        self.pooled = Measure(name, location, meaning, Layout(layout.shape[1:], layout.dtype)) if chunks else None

    def _new_tally(self) -> Tally:
        return Tally(self._layout, self.meaning.is_image, self.meaning.channels)

    def add(self, steps: Steps) -> None:
        numbers, values, real = steps
        if kind_of(values.dtype) == "f" and not (finite := np.isfinite(values)).all():
            step = numbers[np.argwhere(~finite)[0, 0]]
            raise DataError(f'{self.location}: "{self._name}" has {values[~finite][0]} at step {step}.')
        if self.pooled is not None:
            cells = np.broadcast_to(True if real is None else real, values.shape)
            self.pooled.add(Steps(numbers[np.nonzero(cells.any(2))[0]], values[cells.any(2)], cells[cells.any(2)]))
        if real is None or real.all():
            self.whole.add(values)
        elif self.meaning.is_image:
            self.whole.add(values, real)
        else:
            real = np.broadcast_to(real.reshape(real.shape + (1,) * (values.ndim - real.ndim)), values.shape)
            patterns = real.reshape(len(real), -1)
            bounds = [0, *np.flatnonzero((patterns[1:] != patterns[:-1]).any(1)) + 1, len(real)]
            for start, stop in pairwise(bounds):
                self._tally_of(patterns[start].tobytes()).add(values[start:stop])

    def _tally_of(self, pattern: bytes) -> Tally:
        if pattern not in self.padded:
            self.padded[pattern] = self._new_tally()
        return self.padded[pattern]

    def merge(self, other: "Measure") -> None:
        if (other.whole.shape, other.whole.of_bytes) != (self.whole.shape, self.whole.of_bytes):
            raise DataError(
                f'{other.location}: the steps of "{self._name}" have another shape or dtype than earlier ones.'
            )
        if conflict := find_conflict(self._name, other.meaning, self.meaning):
            raise DataError(f"{other.location}, unlike {self.location}: {conflict}")
        if not self.meaning.names and other.meaning.names:  # or two orders would pass behind a key with no names
            self.meaning, self.location = replace(self.meaning, names=other.meaning.names), other.location
        self.whole.merge(other.whole)
        if self.pooled is not None and other.pooled is not None:
            self.pooled.merge(other.pooled)
        for pattern, tally in other.padded.items():
            self._tally_of(pattern).merge(tally)

    def summarize(self, shares: Sequence[float], form: Form) -> Summary:
        names = tuple(self.meaning.names) if self.meaning.names else None
        pooled = None if self.pooled is None else self.pooled.summarize(shares, form)
        return self._join_tallies(shares)._replace(names=names, form=form, size=self._count_real(), pooled=pooled)

    def _count_real(self) -> int | None:
        """How many elements of the last axis were real, if some were padding and all steps agree."""
        if self.whole.count or not self.whole.shape or self.meaning.is_image:
            return None
        masks = (np.frombuffer(pattern, bool).reshape(-1, self.whole.shape[-1]) for pattern in self.padded)
        sizes = {int(mask.any(0).sum()) for mask in masks} - {0}
        return sizes.pop() if len(sizes) == 1 else None

    def _join_tallies(self, shares: Sequence[float]) -> Summary:
        """An element that is padding everywhere gets zeros."""
        if self.whole.count and not self.padded:
            return self.whole.summary(shares)
        shape, tallies = self.whole.shape, [self.whole, *self.padded.values()]
        size = math.prod(shape)
        masks = np.stack([np.full(size, self.whole.count > 0), *(np.frombuffer(one, bool) for one in self.padded)])
        groups, owners = np.unique(masks, axis=1, return_inverse=True)
        arrays, samples, error = np.zeros((4 + len(shares), size)), 0, 0.0
        for number, members in enumerate(groups.T):
            if members.any():
                places = np.flatnonzero(owners.ravel() == number)
                found = Tally.join([tallies[member] for member in np.flatnonzero(members)], places).summary(shares)
                arrays[:, places] = found.mean, found.std, found.min, found.max, *map(found.quantiles.get, shares)
                samples, error = max(samples, found.samples), max(error, found.rank_error)
        mean, std, least, most, *quantiles = (np.asarray(array) for array in arrays.reshape(-1, *shape))
        precision = "float32" if any(tally.single for tally in tallies) else "float64"
        return Summary(samples, mean, std, least, most, dict(zip(shares, quantiles, strict=True)), error, precision)


def measure_episode(
    reader: StepReader, keys: Mapping[str, str | Field], pictures: Collection[str] | None, episode: Episode
) -> dict[str, Measure]:
    """Measure these keys in one episode. The arguments are those of `stats`."""
    if not isinstance(episode, Episode):
        raise TypeError(f"stats takes a pipe of episodes, not of {type(episode).__name__}.")
    if not len(episode):
        return {}
    measures = {}
    with reader.episode():
        for name, key in keys.items():
            parts = _read_field(episode, key) if isinstance(key, Field) else _read_key(episode, key)
            if (first := next(parts, None)) is not None:
                meaning = _find_meaning(episode, key, first)
                if pictures is not None:
                    meaning = replace(meaning, kind="picture" if name in pictures else "vector")
                chunks = isinstance(key, Field) and _is_chunk(key, first.values)
                measures[name] = Measure(name, episode.location, meaning, layout_of(first.values), chunks)
                for steps in chain([first], parts):
                    measures[name].add(steps)
    return measures


def _is_chunk(field: Field, values: Array) -> bool:
    """Whether each step of a field's values is a vector at several offsets."""
    return values.ndim == 3 and not field.stack and not isinstance(field.offsets, int)


def _find_meaning(episode: Episode, key: str | Field, steps: Steps) -> Meaning:
    if isinstance(key, str):
        return infer(key, episode.schema[key], layout_of(steps.values))
    stored = episode.meaning(key.key)
    if stored.is_image and steps.values.ndim - 1 == len(episode[key.key].step_shape):
        return replace(UNKNOWN if key.transform else stored, kind=stored.kind)
    return Meaning(kind="vector") if key.transform or key.rotation else replace(stored, kind="vector")


def _read_key(episode: Episode, key: str) -> Iterator[Steps]:
    mask = find_mask(episode, key)
    for first, values in StepReader.parts(episode[key], len(episode)):
        numbers = np.arange(first, first + len(values))
        if not (fresh := episode[key]._fresh_(numbers)).all():
            numbers, values = numbers[fresh], values[fresh]
        if len(numbers):
            yield Steps(numbers, values, None if mask is None else episode[mask][numbers])


def _read_field(episode: Episode, field: Field) -> Iterator[Steps]:
    size = max(part_length(episode[field.key]) // np.size(field.offsets), 1)
    fields = {"values": replace(field, mask="inside")}
    if not field.transform and (mask := find_mask(episode, field.key)) is not None:
        fields["real"] = Field(
            mask, field.offsets, pad=field.pad, stack=field.stack, goal=field.goal, seconds=field.seconds
        )
    if field.pad == "edge" and any(
        episode[key]._timed_ for key in (field.key, field.relative_to) if key and key in episode
    ):
        fields["unmasked"] = replace(field, mask=None)  # so that "mask" tells stale cells from repeated ones
    for start, rows in read_every_step(episode, fields, size):
        values, inside, real, kept = rows["values"], rows["inside"], rows.get("real"), rows["mask"]
        if field.pad == "edge" and field.mask is None:
            pass  # with no mask, the repeated steps are trained on as real ones
        elif field.pad == "edge" and _is_chunk(field, values):
            real = inside[..., None] & (True if real is None else real)
        else:
            kept = np.asarray(inside.reshape(len(inside), -1).all(1))
        if kept.any():
            yield Steps(start + np.flatnonzero(kept), values[kept], None if real is None else real[kept])
