"""The statistics of keys over many episodes, with padding left out."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Layout, layout_of
from episodepipes.core.companions import find_mask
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

    first: int
    values: Array
    real: Array | None


class Measure:
    """One key's statistics so far. Steps with different masks are tallied apart, and joined element by element."""

    def __init__(self, name: str, location: str, meaning: Meaning, layout: Layout) -> None:
        self._name, self.location, self.meaning, self._layout = name, location, meaning, layout
        label = f'{location}: "{name}" is {layout}'
        if layout.dtype.kind not in "biuf" or 0 in layout.shape:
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

    def _new_tally(self) -> Tally:
        return Tally(self._layout, self.meaning.is_image, self.meaning.channels)

    def add(self, steps: Steps) -> None:
        first, values, real = steps
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            step = first + np.argwhere(~finite)[0, 0]
            raise DataError(f'{self.location}: "{self._name}" has {values[~finite][0]} at step {step}.')
        if real is None or real.all():
            self.whole.add(values)
        elif self.meaning.is_image:
            self.whole.add(values, real)
        else:
            real = np.broadcast_to(real.reshape(real.shape + (1,) * (values.ndim - real.ndim)), values.shape)
            patterns, owners = np.unique(real.reshape(len(real), -1), axis=0, return_inverse=True)
            for number, pattern in enumerate(patterns):
                self._tally_of(pattern.tobytes()).add(values[owners.ravel() == number])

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
        for pattern, tally in other.padded.items():
            self._tally_of(pattern).merge(tally)

    def summarize(self, shares: Sequence[float], form: Form) -> Summary:
        names = tuple(self.meaning.names) if self.meaning.names else None
        return self._join_tallies(shares)._replace(names=names, form=form)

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
                measures[name] = Measure(name, episode.location, meaning, layout_of(first.values))
                for steps in chain([first], parts):
                    measures[name].add(steps)
    return measures


def _find_meaning(episode: Episode, key: str | Field, steps: Steps) -> Meaning:
    if isinstance(key, str):
        return infer(key, episode.schema[key], layout_of(steps.values))
    stored = episode.meaning(key.key)
    if stored.is_image and steps.values.ndim - 1 == len(episode[key.key].step_shape):
        return replace(UNKNOWN if key.transform else stored, kind=stored.kind)
    return Meaning(kind="vector") if key.transform else replace(stored, kind="vector")


def _read_key(episode: Episode, key: str) -> Iterator[Steps]:
    mask = find_mask(episode, key)
    for first, values in StepReader.parts(episode[key], len(episode)):
        yield Steps(first, values, None if mask is None else episode[mask][first : first + len(values)])


def _read_field(episode: Episode, field: Field) -> Iterator[Steps]:
    size = max(part_length(episode[field.key]) // np.size(field.offsets), 1)
    fields = {"values": replace(field, mask="inside")}
    if not field.transform and (mask := find_mask(episode, field.key)) is not None:
        fields["real"] = replace(field, key=mask, dtype=None, mask=None, distance=None, relative_to=None, absolute=())
    for start, rows in read_every_step(episode, fields, size):
        whole = rows["inside"].reshape(len(rows["inside"]), -1).all(1) | (field.pad == "edge")
        if whole.any():
            real = rows["real"][whole] if "real" in rows else None
            yield Steps(start + int(whole.argmax()), rows["values"][whole], real)
