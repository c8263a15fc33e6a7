"""Episodes of different robots in one shape."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.base.errors import DataError, at_least, one_of, quoted
from episodepipes.chain.bases import Context, Map
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.mapped import Mapped
from episodepipes.core.pictures import channel_axis, is_picture
from episodepipes.formats.lerobot.columns import Absent
from episodepipes.reading.shrunk import SLAB
from episodepipes.tensors.resizing import resize_pictures


@dataclass(eq=False)
class conform(Map[Episode, Episode]):
    """Give keys the step `shapes`, and add for each the bool column "<key>_mask", true where it holds real data.

    - A shape of three axes is a picture's, `(H, W, C)` or `(C, H, W)`, however it is stored. It is resized to that, and
      its mask is one flag a step. With `fit="pad"` it keeps its proportions between zeros, and its mask is `[H, W]`.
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

    constant = True
    _any_thread_ = True

    def __post_init__(self) -> None:
        one_of(("stretch", "pad"), fit=self.fit)
        if unknown := {*self.optional, *self.dtypes} - self.shapes.keys():
            raise ValueError(f"optional and dtypes are lists of keys in shapes, which lacks {quoted(sorted(unknown))}.")
        self._targets = {}
        for key, sizes in self.shapes.items():
            shape = tuple(np.atleast_1d(sizes).tolist())
            at_least(1, **{f'the shape of "{key}"': min(shape, default=1)})
            dtype = np.dtype(self.dtypes.get(key, np.uint8 if is_picture(shape) else np.float32))
            self._targets[key] = _Target(Layout(shape, dtype), self.fit == "pad")

    def apply(self, item: Episode, context: Context) -> Episode:
        columns = dict((episode := expect_episode(item, self)).columns)
        for key, target in self._targets.items():
            if (mask := f"{key}_mask") in episode:
                raise DataError(f'{episode.location}: has "{mask}" already; rename() it first.')
            if key in self.optional and (key not in episode or isinstance(episode[key], Absent)):
                columns[key], columns[mask] = _Zeros(len(episode), *target.layout), _Zeros(len(episode), *target.mask)
            else:
                fitted = _Fitted(episode[key], target, f'{episode.location}: "{key}"')
                columns[key], columns[mask] = fitted, _Mask(fitted, target)
        return replace(episode, columns=columns)


@dataclass(frozen=True)
class _Target:
    layout: Layout
    proportional: bool

    @property
    def mask(self) -> Layout:
        shape = self.layout.shape
        if is_picture(shape):
            shape = _upright(shape)[1:] if self.proportional else ()
        return Layout(shape, np.dtype(bool))

    def place(self, shape: tuple[int, ...]) -> tuple[slice, ...]:
        """Where a step of this shape goes; for a picture, its rows and columns."""
        if not is_picture(self.layout.shape):
            return tuple(slice(0, size) for size in shape or (1,) * len(self.layout.shape))
        own, room = np.array(_upright(shape)[1:]), np.array(_upright(self.layout.shape)[1:])
        sizes = np.maximum(np.round(own * (room / own).min()), 1).astype(int) if self.proportional else room
        return tuple(slice(first, first + size) for first, size in zip((room - sizes) // 2, sizes, strict=True))


def _upright(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A picture's channels, height and width."""
    return (shape[2], *shape[:2]) if channel_axis(shape) == -1 else shape


class _Fitted(Mapped):
    def __init__(self, column: Column, target: _Target, label: str) -> None:
        super().__init__(column, repr(target))
        self._target, self._label, self._known_layout_ = target, label, target.layout

    def place(self) -> tuple[slice, ...]:
        (own, dtype), (wanted, wanted_dtype) = self._column._layout_(), self._layout_()
        if is_picture(wanted):
            fits = is_picture(own) and _upright(own)[0] == _upright(wanted)[0]
        else:
            fits = not own or (len(own) == len(wanted) and all(map(int.__le__, own, wanted)))
        if not fits or not np.can_cast(dtype, wanted_dtype, "same_kind" if wanted_dtype.kind == "f" else "safe"):
            raise DataError(
                f"{self._label} is {self._column._layout_()}, which {self._layout_()} cannot hold; "
                f"give conform another {'dtype' if fits else 'shape'} for it."
            )
        return self._target.place(own)

    def read(self, steps: Ints, out: Array) -> None:
        place, count = self.place(), max(SLAB // max(self._column._layout_().nbytes, 1), 1)
        for first in range(0, len(steps), count):
            self._fit(self._column._take_(steps[first : first + count]), place, out[first : first + count])

    def _fit(self, values: Array, place: tuple[slice, ...], out: Array) -> None:
        if self._target.proportional or not is_picture(self.step_shape):
            out[...] = 0
        if is_picture(self.step_shape):
            values, out = (np.moveaxis(array, channel_axis(array.shape), 1) for array in (values, out))
            inside = out[:, :, *place]
            inside[...] = values if values.shape == inside.shape else resize_pictures(values, *inside.shape[2:])
        else:
            out[:, *place] = values.reshape(out[:, *place].shape)


class _Mask(Column):
    def __init__(self, fitted: _Fitted, target: _Target) -> None:
        super().__init__(len(fitted), *target.mask)
        self._fitted, self._key_, self._stable_ = fitted, ("mask", fitted._key_), True

    def read(self, steps: Ints, out: Array) -> None:
        out[...] = False
        out[:, *(self._fitted.place() if self.step_shape else ())] = True


class _Zeros(Column):
    def __init__(self, length: int, step_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        super().__init__(length, step_shape, dtype)
        self._key_, self._stable_ = ("zeros", self.shape, self.dtype.str), True

    def read(self, steps: Ints, out: Array) -> None:
        out[...] = 0
