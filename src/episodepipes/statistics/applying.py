"""Scaling the keys of an episode or the entries of a batch, together with all that holds the same quantity."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed, float32_layout
from episodepipes.core.episode import Episode
from episodepipes.core.inference import channel_axis, next_keys
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.origins import Origin, change_entries, entries_of, note_origin, origin_of, plain_origin
from episodepipes.core.schema import Meaning
from episodepipes.statistics.scaling import Scaling, Sources


def scale_episode(episode: Episode, scalings: Mapping[str, Scaling]) -> Episode:
    """A key that holds the next values of a scaled one is scaled alike, unless it has statistics of its own."""
    schema, chosen = episode.schema, dict(scalings)
    for key in scalings:
        if key not in episode:
            episode[key]  # raises, and says whether the key is meta or missing
        scalings[key].check_source(key, "stored", schema[key].names)
    for key, following in next_keys(schema, episode.keys()).items():
        if following and key in scalings:
            chosen.setdefault(following, scalings[key])
        elif following in scalings and schema[following].scale and schema[following].scale == schema[key].scale:
            raise DataError(f"{episode.location}: {_scaled_already(following, key)}")
    chosen = {key: scaling.for_pixels(schema[key].pixels) for key, scaling in chosen.items()}
    meanings = {key: scaling.describe(schema[key]) for key, scaling in chosen.items()}
    columns = LazyColumns(episode.keys(), partial(_scale_column, episode, chosen))
    return replace(episode, columns=columns, schema=schema.declare(meanings))


def _scale_column(episode: Episode, scalings: Mapping[str, Scaling], key: str) -> Column:
    column = episode[key]
    if (scaling := scalings.get(key)) is None:
        return column
    meaning = episode.schema[key]
    inputs = [column, episode[meaning.mask]] if meaning.mask and meaning.mask in episode else [column]
    function = partial(_scale_steps, scaling, meaning)
    return Computed(inputs, function, token=("scaled", scaling.scale.token), layout=partial(float32_layout, column))


def _scale_steps(scaling: Scaling, meaning: Meaning, values: Array, real: Array | None = None) -> Any:
    if real is None:
        return scaling.forward(values, meaning.channels)
    real = _align_mask(real, real.ndim - 1, values.shape, values.ndim - 1, meaning.channels)
    return scaling.forward_padded(values, real, meaning.channels)


def _align_mask(real: Any, mask_axes: int, shape: tuple[int, ...], step_axes: int, channels: str | None) -> Any:
    """Give a mask the axes that values of this shape have beyond it: their offsets', and a picture's own."""
    lead, step = list(real.shape[: real.ndim - mask_axes]), list(real.shape[real.ndim - mask_axes :])
    if (mask_axes, step_axes) == (2, 3):  # a flag for each pixel
        step.insert(3 + channel_axis(shape, channels), 1)
    return real.reshape(*lead, *[1] * (len(shape) - len(lead) - len(step)), *step)


def choose_scalings(origins: Mapping[str, Origin], scalings: Mapping[str, Scaling]) -> dict[str, Scaling]:
    """An entry is scaled by the statistics under its own name, or else by those of the key that it was read from."""
    # Statistics under the name of an entry that is relative or transformed are that entry's alone.
    shared = {key for key in scalings if key not in origins or not origins[key].changed}
    chosen = {}
    for name, origin in origins.items():
        kin = [] if origin.changed else [key for key in (origin.key, origin.next_of) if key in shared]
        if name in scalings or kin:
            chosen[name] = scalings[name if name in scalings else str(kin[0])]
    return chosen


def scale_batch(batch: object, scalings: Mapping[str, Scaling], sources: Sources | None = None) -> dict[str, Any]:
    entries = entries_of(batch, "normalize")
    origins = {name: origin_of(name, entry) for name, entry in entries.items()}
    chosen, changes = choose_scalings(origins, scalings), {}
    for name, scaling in chosen.items():
        real = None if origins[name].mask is None else _find_real(name, entries, origins)
        changes[name] = partial(_scale_entry, name, origins[name], scaling, real, sources)
    unused = scalings.keys() - {scaling.key for scaling in chosen.values()}
    return change_entries(batch, changes | dict.fromkeys(sorted(unused), np.asarray), "normalize")


def _find_real(name: str, entries: Mapping[str, Any], origins: Mapping[str, Origin]) -> Any:
    """The mask of an entry that `conform` has padded, in a shape that broadcasts against it."""
    origin, shape = origins[name], tuple(entries[name].shape)
    step_axes = origin.step_axes or 0
    masks = [other for other, own in origins.items() if own.key == origin.mask and not own.changed]
    for mask in sorted(masks, key=lambda other: (tuple(entries[other].shape) != shape, other != f"{name}_mask")):
        real, mask_axes = entries[mask], origins[mask].step_axes
        if mask_axes is None:  # it has no note, as is so for one flag or one vector of them
            mask_axes = 0 if origin.kind in ("picture", "depth") else step_axes
        if real.ndim <= len(shape):
            real = _align_mask(real, mask_axes, shape, step_axes, origin.channels)
            if real.ndim == len(shape) and all(own in (1, size) for own, size in zip(real.shape, shape, strict=True)):
                return real
    raise DataError(
        f'conform may have padded "{name}", and without its mask normalize would move the padding. Add '
        f'"{origin.mask}" to the fields of collate, stacked as "{name}" is, or put normalize before segment.'
    )


def _scale_entry(name: str, origin: Origin, scaling: Scaling, real: Any, sources: Sources | None, values: Any) -> Any:
    if origin.scaled_as is not None and scaling.key == name:
        raise DataError(_scaled_already(name, origin.scaled_as))
    scaling.check_source(name, origin.form, origin.names)
    if sources is not None and origin.step_axes is not None:  # single steps and meta have no time to come first
        sources = sources._replace(axis=int(origin.time_first))
    if origin.pixels is None and (origin.changed or origin.step_axes is None):
        scaling.check_pixels(name, values)
    scaling, shape = scaling.for_pixels(origin.pixels), tuple(values.shape)
    if origin.stacked > 1 and origin.step_axes and not scaling.fits(shape):
        values = _unstack(values, origin.step_axes, origin.stacked)
        real = None if real is None else _unstack(real, origin.step_axes, origin.stacked)
    if real is None:
        scaled = scaling.forward(values, origin.channels, sources)
    else:
        scaled = scaling.forward_padded(values, real, origin.channels, sources)
    scaled = scaled if tuple(scaled.shape) == shape else scaled.reshape(shape)
    if origin is plain_origin(scaling.key):
        return scaled
    return note_origin(scaled, replace(origin, pixels=None, scaled_as=None if scaling.key == name else scaling.key))


def _unstack(values: Any, step_axes: int, stacked: int) -> Any:
    """Give back their own axis to the steps of a stack. A mask may have one flag for all."""
    axis = values.ndim - step_axes
    count = min(stacked, values.shape[axis])
    return values.reshape(*values.shape[:axis], count, values.shape[axis] // count, *values.shape[axis + 1 :])


def _scaled_already(name: str, key: str) -> str:
    return (
        f'an earlier normalize has scaled "{name}" along with "{key}". Leave it out of this one, or give both their '
        "statistics in one normalize."
    )
