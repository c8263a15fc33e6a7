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
from episodepipes.core.inference import next_keys
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.origins import Origin, change_entries, entries_of, note_origin, origin_of, plain_origin
from episodepipes.core.schema import Meaning
from episodepipes.statistics.scaling import Scaling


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
    return scaling.forward_padded(values, real, meaning.channels)


def scale_batch(batch: object, scalings: Mapping[str, Scaling]) -> dict[str, Any]:
    """An entry is scaled by the statistics under its own name, or else by those of the key that it was read from."""
    entries = entries_of(batch, "normalize")
    origins = {name: origin_of(name, entry) for name, entry in entries.items()}
    # Statistics under the name of an entry that is relative or transformed are that entry's alone.
    shared = {key for key in scalings if key not in origins or not origins[key].changed}
    masks = {origin.key: entries[name] for name, origin in origins.items() if not origin.changed}
    changes, unused = {}, set(scalings)
    for name, origin in origins.items():
        kin = [] if origin.changed else [key for key in (origin.key, origin.next_of) if key in shared]
        if name in scalings or kin:
            key = name if name in scalings else str(kin[0])
            real = masks.get(name + "_mask", masks.get(origin.mask or "")) if origin.mask else None
            changes[name] = partial(_scale_entry, name, origin, scalings[key], real)
            unused.discard(key)
    return change_entries(batch, changes | dict.fromkeys(sorted(unused), np.asarray), "normalize")


def _scale_entry(name: str, origin: Origin, scaling: Scaling, real: Any, values: Any) -> Any:
    if origin.scaled_as is not None and scaling.key == name:
        raise DataError(_scaled_already(name, origin.scaled_as))
    scaling.check_source(name, origin.form, origin.names)
    if origin.pixels is None and (origin.changed or origin.step_axes is None):
        scaling.check_pixels(name, values)
    scaling = scaling.for_pixels(origin.pixels)
    if origin.stacked > 1 and origin.step_axes and not scaling.fits(values.shape):
        steps = values.unflatten(-origin.step_axes, (origin.stacked, -1))
        scaled = scaling.forward(steps, origin.channels).reshape(values.shape)
    elif real is not None and real.shape == values.shape:
        scaled = scaling.forward_padded(values, real, origin.channels)
    else:
        scaled = scaling.forward(values, origin.channels)
    if origin is plain_origin(scaling.key):
        return scaled
    return note_origin(scaled, replace(origin, pixels=None, scaled_as=None if scaling.key == name else scaling.key))


def _scaled_already(name: str, key: str) -> str:
    return (
        f'an earlier normalize has scaled "{name}" along with "{key}". Leave it out of this one, or give both their '
        "statistics in one normalize."
    )
