"""Episodes at another rate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, lists_of_names
from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context
from episodepipes.core.arrays import SAME_TIME, Array, Ints, Layout, nearest_steps
from episodepipes.core.column import Column, held
from episodepipes.core.companions import with_final_row
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode, LazyColumns, expect_episode, keys_under, missing_key, rate_of
from episodepipes.core.inference import next_keys
from episodepipes.core.rows import INDEX, Rows
from episodepipes.pipes.subsample import merge_column, merges


@dataclass(eq=False)
class resample(Map[Episode, Episode]):
    """Give each episode `fps` steps a second, over the same time. Each new step is the nearest old one.

    - `source` is the rate of the episodes, by default their meta "fps". The new ones have that key.
    - `interpolate` names keys that go in a straight line between two steps instead. That suits positions, but not
      actions that are changes. A rotation or an index is refused.
    - `sum`, `flags` and `product` are as for `subsample`: each old reward or end flag goes to just one new step.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"x": [0, 10, 20], "reward": [1, 1, 1]}, meta={"fps": 10})
    >>> faster = (ep.source([episode]) | ep.resample(20, interpolate=["x"])).peek()
    >>> faster["x"][:].tolist(), faster["reward"][:].tolist()
    ([0.0, 5.0, 10.0, 15.0, 20.0], [1, 0, 1, 0, 1])
    """

    fps: float
    _: KW_ONLY
    source: float | None = None
    interpolate: Sequence[str] = ()
    sum: Sequence[str] | None = None
    flags: Sequence[str] | None = None
    product: Sequence[str] | None = None

    constant = True

    def __post_init__(self) -> None:
        lists_of_names(interpolate=self.interpolate, sum=self.sum, flags=self.flags, product=self.product)
        if not all(rate is None or 0 < rate < math.inf for rate in (self.fps, self.source)):
            raise ValueError(f"Rates are above 0, not fps={self.fps} and source={self.source}.")

    def apply(self, item: Episode, context: Context) -> Episode:
        episode = expect_episode(item, self)
        stride, steps = (self.source or rate_of(episode)) / self.fps, len(episode)
        merged = merges(episode, self.sum, self.flags, self.product)
        if unknown := [name for name in (*self.interpolate, *merged) if not keys_under(name, episode)]:
            raise missing_key(episode, unknown[0])
        meta = {**episode.meta_columns, "fps": held(float(self.fps))}
        if stride == 1 or not steps:
            return replace(episode, meta_columns=meta)
        length = int((steps - 1 + SAME_TIME) / stride) + 1
        smooth = {key for name in self.interpolate for key in keys_under(name, episode)}
        present = {after: key for key, after in next_keys(episode.schema, episode.keys()).items()}

        def column(key: str) -> Column:
            if key in merged:
                return merge_column(episode[key], steps, length, merged[key], stride, SAME_TIME)
            if key in present and len(whole := with_final_row(episode, present[key])) > steps:
                return Rows(retime(present[key], whole), range(1, length + 1))
            return retime(key, episode[key])

        def retime(key: str, old: Column) -> Column:
            if key in smooth:
                _check_straight(episode, key)
            return (_interpolate if key in smooth else _pick_nearest)(old, _Pace(steps, length, stride))

        return replace(episode, length=length, columns=LazyColumns(episode.keys(), column), meta_columns=meta)


def _check_straight(episode: Episode, key: str) -> None:
    meaning = episode.meaning(key)
    if meaning.rotations or meaning.kind == "index":
        what, cure = ("a rotation", "rotations=[]") if meaning.rotations else ("an index", 'kind="vector"')
        raise DataError(
            f'{episode.location}: "{key}" holds {what}, which does not go in a straight line. Leave it out of '
            f'interpolate=, or, if it holds plain numbers, add ep.declare("{key}", {cure}).'
        )


class _Pace(NamedTuple):
    """How `length` new steps lie among `steps` old ones. A final row stays the final row."""

    steps: int
    length: int
    stride: float

    def places(self, new: Ints) -> Array:
        """Where new steps lie among the old."""
        return np.where(new < self.length, np.minimum(new * self.stride, self.steps - 1), self.steps)

    def new_rows(self, column: Column) -> range:
        return range(self.length + len(column) - self.steps)


def _pick_nearest(column: Column, pace: _Pace, rounding: Callable[[Array], Array] = nearest_steps) -> Column:
    """For each new step, the old one that its place rounds to."""
    round_places = partial(_round_places, pace, rounding)
    return Rows(column, Computed([pace.new_rows(column)], round_places, token=(rounding.__name__, pace), layout=INDEX))


def _round_places(pace: _Pace, rounding: Callable[[Array], Array], new: Ints) -> Array:
    return rounding(pace.places(new))


def _interpolate(column: Column, pace: _Pace) -> Column:
    inputs: list[Column | range] = [_pick_nearest(column, pace, rounding) for rounding in (np.floor, np.ceil)]
    inputs.append(pace.new_rows(column))
    return Computed(inputs, partial(_blend_steps, pace), token="between", layout=partial(_blended_layout, column))


def _blend_steps(pace: _Pace, before: Array, after: Array, new: Ints) -> Array:
    low, high, shares = before.astype(np.float64), after.astype(np.float64), pace.places(new) % 1
    blended: Array = low + shares.reshape(-1, *[1] * (low.ndim - 1)) * (high - low)
    return blended


def _blended_layout(column: Column) -> Layout:
    if column.dtype.kind not in "iuf":
        raise DataError(f"resample cannot interpolate between steps of {column.dtype}.")
    return Layout(column.step_shape, np.result_type(column.dtype, np.float32))
