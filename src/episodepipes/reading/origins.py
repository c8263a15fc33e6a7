"""What a `Field` makes of its key's meaning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from episodepipes.core.arrays import Layout
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field, is_converted
from episodepipes.core.inference import infer, next_keys
from episodepipes.core.origins import Form, Origin
from episodepipes.core.schema import UNKNOWN
from episodepipes.transforms import channels_first, channels_last, flip_channels, resize, scale_pixels


def _list_transforms(field: Field) -> Sequence[Any]:
    return field.transform if isinstance(field.transform, list | tuple) else [field.transform]


def find_form(field: Field) -> Form:
    if is_converted(field):
        return " ".join(filter(None, ["relative" if field.relative_to else "", field.rotation]))
    return "flipped" if sum(transform is flip_channels for transform in _list_transforms(field)) % 2 else "stored"


def trace_origin(name: str, field: Field, episode: Episode, layout: Layout) -> dict[str, Any] | None:
    """The note for the entry `name`, whose steps have this layout. None for text, and a vector that is just its key."""
    meaning = episode.schema[field.key]
    changed = is_converted(field)
    if field.rotation:
        meaning = replace(meaning, names=None)
    for transform in _list_transforms(field):
        if transform is channels_first or transform is channels_last:
            meaning = replace(meaning, channels="first" if transform is channels_first else "last")
        elif isinstance(transform, scale_pixels):
            meaning = replace(meaning, pixels=(transform.low, transform.high))
        elif not (transform is flip_channels or isinstance(transform, resize)):
            meaning, changed = UNKNOWN, True
    meaning = infer(field.key, meaning, layout)
    pairs = next_keys(episode.schema, episode.keys())
    next_of = next((key for key, following in pairs.items() if following == field.key), None)
    one_vector = len(layout.shape) < 2 and not (layout.shape and np.ndim(field.offsets))
    is_plain = name == field.key and one_vector and not (changed or next_of or meaning.mask or meaning.names)
    if layout.dtype.hasobject or is_plain:
        return None
    origin = Origin(
        key=field.key,
        next_of=next_of,
        changed=changed,
        form=find_form(field),
        names=tuple(meaning.names) if meaning.names else None,
        step_axes=len(layout.shape),
        stacked=np.size(field.offsets) if field.stack else 1,
        kind=meaning.kind,
        channels=meaning.channels,
        pixels=meaning.pixels,
        mask=meaning.mask or None,
    )
    return vars(origin)
