"""All that a `Field` and `normalize` do to one robot's key, as an entry of the file that `Deployment` reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, layout_of, nearest_steps
from episodepipes.core.companions import find_mask
from episodepipes.core.episode import Episode, rate_of
from episodepipes.core.field import Field, is_converted, transforms_of
from episodepipes.core.origins import Origin, plain_origin
from episodepipes.core.schema import UNSCALED, Scale, is_permuted
from episodepipes.deploy import DeployedEntry
from episodepipes.reading.batches import read_every_step
from episodepipes.reading.origins import trace_origin
from episodepipes.reading.relative import find_conversion
from episodepipes.statistics.applying import choose_scalings
from episodepipes.statistics.scaling import Scaling
from episodepipes.transforms import channels_first, channels_last, flip_channels, resize, scale_pixels


def describe_entries(
    fields: Mapping[str, Field], stages: Sequence[Mapping[str, Scaling]], episode: Episode
) -> dict[str, DeployedEntry]:
    """`stages` has the scalings of each `normalize` after `collate`. One step is read, for its shapes and masks."""
    present = {
        name: replace(field, offsets=0, seconds=None, stack=False, mask=None, goal=None, distance=None)
        for name, field in fields.items()
    }
    _, sample = next(read_every_step(episode, present, 1))
    notes = {name: trace_origin(name, field, episode, layout_of(sample[name])) for name, field in fields.items()}
    origins = {name: Origin(**note) if note else plain_origin(name) for name, note in notes.items()}
    chosen = [choose_scalings(origins, scalings) for scalings in stages]
    entries = {}
    for name, field in fields.items():
        scalings = [one[name] for one in chosen if name in one]
        try:
            entries[name] = _describe_entry(episode, field, sample[name], origins[name], scalings, fields)
        except DataError as error:
            raise DataError(
                f'"{name}" cannot be deployed: {error} To make it yourself, list it in leave_out=.'
            ) from None
    return entries


def _describe_entry(
    episode: Episode, field: Field, steps: Array, origin: Origin, scalings: list[Scaling], fields: Mapping[str, Field]
) -> DeployedEntry:
    key, meaning, mask = field.key, episode.meaning(field.key), find_mask(episode, field.key)
    offsets = (
        field.offsets if field.seconds is None else nearest_steps(np.multiply(field.seconds, rate_of(episode))).tolist()
    )
    dtype = "text" if steps.dtype.kind in "OSU" else "float32" if scalings else steps.dtype.name
    entry = DeployedEntry(
        key=key, offsets=offsets, pad=field.pad, stack=field.stack, mask=field.mask, relative_to=field.relative_to,
        dtype=dtype, shape=steps.shape[1:],
    )  # fmt: skip
    if field.goal or meaning.mixed or (field.transform and not meaning.is_image):
        raise DataError("it is a goal, or a function has changed it, or its steps were scaled in several ways.")
    if any(key == _find_conformed_mask(episode, one) for one in episode):
        return replace(entry, constant=_shrink(steps[0]))
    if mask is not None and not episode[mask][0].any():
        return replace(entry, constant=0 if scalings else _shrink(steps[0]))
    needed = meaning.is_image or meaning.role in ("observation", "task")
    masked = any(one.key == mask and (one.offsets, one.pad) == (field.offsets, "zero") for one in fields.values())
    entry = replace(entry, needed=needed, names=meaning.names, masks_outside=masked)
    if meaning.is_image:
        if scalings and mask is not None and episode[mask].step_shape:
            raise DataError('it is normalised between the bars of fit="pad"; put normalize before conform.')
        entry, real = _describe_picture(entry, episode, field, origin), tuple(entry.shape)
    else:
        entry = replace(entry, robot_shape=(real := _find_robot_shape(episode, key)))
        before = meaning.scale
        if is_converted(field):
            found = find_conversion(episode, field)
            state_shape = _find_robot_shape(episode, field.relative_to) if field.relative_to else ()
            state_names = episode.meaning(field.relative_to).names if field.relative_to else None
            entry = replace(entry, conversion=found.conversion, state_shape=state_shape, state_names=state_names)
            before, real = found.result, (found.conversion.move(found.conversion.size),)
        entry = replace(entry, before=_cut_terms(before or UNSCALED, real))
    return replace(entry, after=_cut_terms(_join_scalings(entry, origin, scalings), real))


def restore_order(entry: DeployedEntry, unmerged: Episode) -> DeployedEntry:
    """Let the robot keep the order of elements that its episodes had before `merge`."""
    names, order = _find_own_order(unmerged, entry.key, entry.names)
    state_names, state_order = _find_own_order(unmerged, entry.relative_to, entry.state_names)
    return replace(entry, names=names, order=order, state_names=state_names, state_order=state_order)


def _find_own_order(
    unmerged: Episode, key: str | None, names: Sequence[str] | None
) -> tuple[Sequence[str] | None, list[int] | None]:
    """A key that was renamed since is known by the names of its elements."""
    if key is None or not names:
        return names, None
    named = (tuple(unmerged.schema[one].names or ()) for one in ([key] if key in unmerged else unmerged))
    orders = {own for own in named if sorted(own) == sorted(names)}
    if len(orders) > 1:
        raise DataError(f'The robot has the elements of "{key}" in several orders; rename that key before merge.')
    own = next(iter(orders), names)
    return own, list(map(own.index, names)) if is_permuted(own, names) else None


def _find_conformed_mask(episode: Episode, key: str) -> str | None:
    """A picture that `conform` has only resized has no padding, but its one flag a step is there all the same."""
    mask = f"{key}_mask"
    if mask in episode and episode.meaning(key).is_image and episode.meaning(mask).kind == "flag":
        return mask
    return episode.schema[key].mask


def _shrink(constant: Array) -> Any:
    return constant.flat[0].item() if (constant == constant.flat[0]).all() else constant


def _find_robot_shape(episode: Episode, key: str) -> tuple[int, ...]:
    """The shape of a key's step before `conform`."""
    if (mask := find_mask(episode, key)) is not None:
        return tuple((np.argwhere(episode[mask][0]).max(0) + 1).tolist())
    return (episode[key] if key in episode else episode.meta_columns[key]).step_shape


def _join_scalings(entry: DeployedEntry, origin: Origin, scalings: list[Scaling]) -> Scale:
    """The one scale that does them all, and broadcasts against the entry's steps at all its offsets."""
    shape, centre, spread = (*np.shape(entry.offsets), *entry.shape), np.zeros(()), np.ones(())
    for number, scaling in enumerate(scalings):
        scaling = scaling.for_pixels(None if number else origin.pixels)
        scaling = scaling.widen(shape[-1]) if origin.mask and origin.kind == "vector" and shape else scaling
        is_flat = entry.stack and not scaling.fits(shape)
        fitted = shape if is_flat else scaling.shape_terms(shape, origin.channels)
        centre = centre + scaling.scale.centre.reshape(fitted) * spread
        spread = spread * scaling.scale.spread.reshape(fitted)
    return Scale.of(centre, spread)


def _cut_terms(scale: Scale, real: tuple[int, ...]) -> tuple[Array, Array]:
    """A centre and a spread for just the real elements."""
    scale = scale.widen(real[-1]) if real and scale.centre.ndim == 1 else scale
    cut: Any = (..., *map(slice, real[max(len(real) - scale.centre.ndim, 0) :]))
    return scale.centre[cut], scale.spread[cut]


def _describe_picture(entry: DeployedEntry, episode: Episode, field: Field, origin: Origin) -> DeployedEntry:
    """All steps work on `[H, W, C]`, and the channels move last of all."""
    column, meaning, mask = episode[field.key], episode.meaning(field.key), _find_conformed_mask(episode, field.key)
    shape = column.step_shape
    shape = (*shape[1:], shape[0]) if meaning.channels == "first" else shape
    steps: list[Sequence[Any]] = [("expect", None if mask else shape[:2], column.dtype == np.uint8)]
    if meaning.scale is not None:
        steps.append(("scale", meaning.scale.centre.ravel(), meaning.scale.spread.ravel()))
    if mask:
        steps.append(("resize", *shape[:2], bool(episode[mask].step_shape)))
    for transform in transforms_of(field):
        if isinstance(transform, scale_pixels):
            spread = 255 / (transform.high - transform.low)
            steps.append(("scale", -transform.low * spread, spread))
        elif isinstance(transform, resize) and transform.interpolation == "bilinear":
            steps.append(("resize", transform.height, transform.width))
        elif transform is flip_channels:
            steps.append(("flip",))
        elif transform is not channels_first and transform is not channels_last:
            raise DataError(f"a file cannot hold its transform {transform!r}.")
    if origin.channels == "first":
        steps.append(("channels_first",))
    return replace(entry, robot_shape=shape, picture=steps)
