"""One key of a batch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.base.errors import one_of
from episodepipes.core.arrays import Array
from episodepipes.core.goal import Goal
from episodepipes.core.rotations import check_form
from episodepipes.libraries import is_imported, torch

Transform = Callable[[Array], Any]


@dataclass(frozen=True)
class Field:
    """How one key of a batch is made: `key` is read, transformed, cast to `dtype`, then padded.

    - `key` names a column, a group of them such as "obs", or a `meta` value, which gets no time axis.
    - `offsets` reads other steps than the segment's own. They may leave the segment, never the episode. An int adds
      no axis; a sequence adds one after time, which `stack=True` merges into the step's first axis (a frame stack).
    - `pad` fills what lies outside the episode, with zeros or with the nearest step.
    - `transform` is a function, or several in turn, from an array of steps `[N, ...]` to another of the same N.
      It must treat each step alone, and gets a read-only array.
    - `mask` names a further key of the batch, true where this field holds real data.
    - `goal` reads a step that a `Goal` draws for each of the segment's, and `offsets` then count from there.
      `distance` names a further key of the batch: how many steps later that is, or -1 for another episode's.
    - `seconds` takes the place of `offsets`, and reads the nearest steps by each episode's own rate, its meta "fps".
      A key with a clock of its own is read at those very times. Its stale values are zeros, which a mask marks.
    - `relative_to` names a key whose value at the segment's first step is subtracted, as the state is from a chunk of
      actions. Elements are matched by name if both keys have names, and otherwise by place. The places in `absolute`
      are left as they are, and count from before any padding by `conform`. A `Pose` is given in the frame of the other.
    - `rotation` is the form, such as "6d_rows", that the rotation of each `Pose` gets. Later elements move to fit.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"action": [1, 2, 3]})
    >>> chunks = Field("action", offsets=range(2), mask="real")
    >>> batch = (ep.source([episode]) | ep.segment(3) | ep.batch(1) | ep.collate({"chunks": chunks})).peek()
    >>> batch["chunks"].tolist(), batch["real"].tolist()
    ([[[1, 2], [2, 3], [3, 0]]], [[[True, True], [True, True], [True, False]]])
    """

    key: str
    offsets: int | Sequence[int] = 0
    _: KW_ONLY
    pad: Literal["zero", "edge"] = "zero"
    transform: Transform | Sequence[Transform] = ()
    dtype: torch.dtype | DTypeLike | None = None
    mask: str | None = None
    stack: bool = False
    goal: Goal | None = None
    distance: str | None = None
    seconds: float | Sequence[float] | None = None
    relative_to: str | None = None
    absolute: Sequence[int] = ()
    rotation: str | None = None

    def __post_init__(self) -> None:
        one_of(("zero", "edge"), pad=self.pad)
        if self.seconds is not None:
            self._take_seconds(np.asarray(self.seconds, np.float64))
        object.__setattr__(self, "absolute", tuple(map(operator.index, self.absolute)))
        if self.absolute and self.relative_to is None:
            raise ValueError(f'Field "{self.key}": absolute= has a meaning only with relative_to=.')
        if self.rotation is not None:
            check_form(self.rotation)
        if is_converted(self) and self.transform:
            raise ValueError(
                f'Field "{self.key}": a transform may change what its elements are, so relative_to and rotation could '
                "not find them. Make the keys with derive() before segment, and leave transform= out."
            )
        if np.ndim(self.offsets):
            object.__setattr__(self, "offsets", tuple(map(operator.index, np.asarray(self.offsets))))
        else:
            object.__setattr__(self, "offsets", operator.index(self.offsets))  # type: ignore[arg-type]
        if self.offsets == ():
            raise ValueError(f'Field "{self.key}" has no offsets; give at least one.')
        if self.stack and isinstance(self.offsets, int):
            raise ValueError(f'Field "{self.key}": stack=True needs a sequence of offsets.')
        if not all(map(callable, transforms_of(self))):
            raise TypeError(f'Field "{self.key}": transform must be a function or a sequence of functions.')
        if not isinstance(self.goal, Goal) and (self.goal, self.distance) != (None, None):
            raise TypeError(f'Field "{self.key}": goal= takes a Goal, and distance= needs one.')
        numpy_dtype_of(self)  # refuses what is no dtype

    def _take_seconds(self, seconds: Array) -> None:
        """The offsets are then zeros, of the shape that each row's will have."""
        if np.any(self.offsets) or self.goal or seconds.ndim > 1 or not np.isfinite(seconds).all():
            raise ValueError(f'Field "{self.key}": seconds= is a number or a list, and goes with no offsets or goal.')
        object.__setattr__(self, "seconds", tuple(seconds.tolist()) if seconds.ndim else float(seconds))
        object.__setattr__(self, "offsets", np.zeros(seconds.shape, int))


def is_converted(field: Field) -> bool:
    """Whether a field's values are relative to a state, or have rotations of another form."""
    return field.relative_to is not None or field.rotation is not None


def transforms_of(field: Field) -> tuple[Transform, ...]:
    """A field's transforms, in turn."""
    given = field.transform
    return tuple(given) if type(given) is tuple or isinstance(given, Sequence) else (given,)


def reach_of(field: Field) -> tuple[int, int]:
    """The least and the greatest of a field's offsets."""
    offsets = field.offsets
    return (offsets, offsets) if isinstance(offsets, int) else (min(offsets), max(offsets))


def numpy_dtype_of(field: Field) -> np.dtype[Any] | None:
    """The dtype in which a field is gathered, if it asks for one."""
    if field.dtype is None:
        return None
    if is_imported("torch") and isinstance(field.dtype, torch.dtype):
        return _numpy_dtype_like(field.dtype)
    return np.dtype(cast(DTypeLike, field.dtype))


@cache
def _numpy_dtype_like(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy has no bfloat16, so that is gathered as float32 and cast at the end."""
    return torch.empty(0, dtype=torch.float32 if dtype == torch.bfloat16 else dtype, device="cpu").numpy().dtype
