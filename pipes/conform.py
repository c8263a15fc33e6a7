"""Episodes of different robots in one shape."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.base.errors import DataError, at_least, one_of, quoted
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.inference import channel_axis, infer
from episodepipes.core.renaming import add_columns
from episodepipes.core.schema import Meaning
from episodepipes.formats.lerobot.columns import is_absent
from episodepipes.tensors.resizing import resize_pictures


@dataclass(eq=False)
class conform(EpisodeMap):
    """Give keys the step `shapes`, and add for each the bool column "<key>_mask", true where it holds real data.

    - A picture or a map of depth is resized to its shape, `(H, W, C)` or `(C, H, W)`, however it is stored. Its mask is
      one flag a step. With `fit="pad"` it keeps its proportions between zeros, and its mask is `[H, W]`.
    - Any other key is padded with zeros at its end, and its mask has its shape. One that is too large is an error.
    - A key in `optional` may be missing, and is then zeros with a false mask.
    - Pictures are uint8 and all else float32, unless `dtypes` says otherwise.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"action": [[1, 2]]})])
    >>> episode = (episodes | ep.conform({"action": (3,), "wrist": (8, 8, 3)}, optional=["wrist"])).peek()
    >>> [episode[key][0].tolist() for key in ("action", "action_mask", "wrist_mask")]
    [[1.0, 2.0, 0.0], [True, True, False], False]
    """

    shapes: Mapping[str, Sequence[int]]
    _: KW_ONLY
    optional: Collection[str] = ()
    fit: Literal["stretch", "pad"] = "stretch"
    dtypes: Mapping[str, DTypeLike] = field(default_factory=dict)

    stepwise = True

    def __post_init__(self) -> None:
        one_of(("stretch", "pad"), fit=self.fit)
        if unknown := {*self.optional, *self.dtypes} - self.shapes.keys():
            raise ValueError(f"optional and dtypes are lists of keys in shapes, which lacks {quoted(sorted(unknown))}.")
        self._shapes = {key: tuple(np.atleast_1d(sizes).tolist()) for key, sizes in self.shapes.items()}
        for key, shape in self._shapes.items():
            at_least(1, **{f'the shape of "{key}"': min(shape, default=1)})

    def edit(self, episode: Episode) -> Episode:
        columns, meanings = dict[str, Column](), {}
        for key in self._shapes:
            if (mask := f"{key}_mask") in episode:
                raise DataError(f'{episode.location}: has "{mask}" already; rename() it first.')
            target = self._find_target(key, episode.schema[key])
            if key in self.optional and (key not in episode or is_absent(episode[key])):
                columns[key], columns[mask] = _zeros(len(episode), target.layout), _zeros(len(episode), target.mask)
            else:
                columns[key], columns[mask] = _fit_column(episode[key], target, f'{episode.location}: "{key}"')
            meanings[key] = replace(episode.schema[key], mask=mask, channels=None)
        return replace(episode, columns=add_columns(episode.columns, columns), schema=episode.schema.declare(meanings))

    def _find_target(self, key: str, declared: Meaning) -> "_WantedForm":
        """The key is judged as bytes of the wanted shape, since its own layout may take opening a file."""
        shape = self._shapes[key]
        kind = infer(key, declared, Layout(shape, np.dtype(np.uint8))).kind if len(shape) == 3 else "vector"
        in_bytes = kind == "picture" and not (declared.scale or declared.pixels)
        dtype = np.dtype(self.dtypes.get(key, np.uint8 if in_bytes else np.float32))
        return _WantedForm(Layout(shape, dtype), self.fit == "pad", kind in ("picture", "depth"), declared.channels)


@dataclass(frozen=True)
class _WantedForm:
    layout: Layout
    proportional: bool
    is_image: bool
    channels: str | None
    """Where the stored pictures have them, if that is declared."""

    @property
    def mask(self) -> Layout:
        shape = self.layout.shape
        if self.is_image:
            shape = _upright(shape)[1:] if self.proportional else ()
        return Layout(shape, np.dtype(bool))

    def place(self, shape: tuple[int, ...]) -> tuple[slice, ...]:
        """Where a step of this shape goes; for a picture, its rows and columns."""
        if not self.is_image:
            return tuple(slice(0, size) for size in shape or (1,) * len(self.layout.shape))
        own, room = np.array(_upright(shape, self.channels)[1:]), np.array(_upright(self.layout.shape)[1:])
        sizes = np.maximum(np.round(own * (room / own).min()), 1).astype(int) if self.proportional else room
        return tuple(slice(first, first + size) for first, size in zip((room - sizes) // 2, sizes, strict=True))


def _upright(shape: tuple[int, ...], channels: str | None = None) -> tuple[int, ...]:
    """A picture's channels, height and width."""
    if len(shape) == 2:
        return (1, *shape)
    return (shape[2], *shape[:2]) if channel_axis(shape, channels) == -1 else shape


def _fit_column(column: Column, target: _WantedForm, label: str) -> tuple[Column, Column]:
    """The column in the target's layout, and its mask."""
    fit, mask = partial(_fit_steps, target, label), partial(_mark_real, target, label, column)
    return (
        Computed([column], fit, token=repr(target), layout=target.layout, resizes=target.is_image),
        Computed([range(len(column))], mask, token=("mask", repr(target), column), layout=target.mask),
    )


def _find_place(target: _WantedForm, label: str, layout: Layout) -> tuple[slice, ...]:
    """Where a step of this layout goes. Raises if the target cannot hold it."""
    (own, dtype), (wanted, wanted_dtype) = layout, target.layout
    if target.is_image:
        fits = len(own) in (2, 3) and _upright(own, target.channels)[0] == _upright(wanted)[0]
    else:
        fits = not own or (len(own) == len(wanted) and all(map(int.__le__, own, wanted)))
    if not fits or not np.can_cast(dtype, wanted_dtype, "same_kind" if wanted_dtype.kind == "f" else "safe"):
        raise DataError(
            f"{label} is {layout}, which {target.layout} cannot hold; "
            f"give conform another {'dtype' if fits else 'shape'} for it."
        )
    return target.place(own)


def _fit_steps(target: _WantedForm, label: str, values: Array) -> Array:
    place, (shape, dtype) = _find_place(target, label, layout_of(values)), target.layout
    if not target.is_image:
        padded = np.zeros((len(values), *shape), dtype)
        padded[:, *place] = values.reshape(padded[:, *place].shape)
        return padded
    pictures = (
        values[:, None] if values.ndim == 3 else np.moveaxis(values, channel_axis(values.shape, target.channels), 1)
    )
    height, width = (side.stop - side.start for side in place)
    if pictures.shape[2:] != (height, width):
        pictures = resize_pictures(pictures, int(height), int(width))
    if target.proportional:
        framed = np.zeros((len(values), *shape), dtype)
        np.moveaxis(framed, channel_axis(shape), 1)[:, :, *place] = pictures
        return framed
    return np.moveaxis(pictures, 1, channel_axis(shape))


def _mark_real(target: _WantedForm, label: str, column: Column, steps: Ints) -> Array:
    """The mask of one step, which is that of all."""
    mask = np.zeros(target.mask.shape, bool)
    mask[_find_place(target, label, column._layout_()) if mask.ndim else ()] = True
    return mask


def _zeros(length: int, layout: Layout) -> Column:
    return Computed([range(length)], _give_zero, token=("zeros", str(layout)), layout=layout)


def _give_zero(steps: Ints) -> int:
    return 0
