"""Episodes at another rate."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from episodepipes.base.errors import DataError, lists_of_names
from episodepipes.chain.bases import Context, Map
from episodepipes.core.arrays import SAME_TIME, Array, Ints, Layout, nearest_steps
from episodepipes.core.column import Column, Needs, held
from episodepipes.core.episode import Episode, LazyColumns, expect_episode, keys_under, missing_key, rate_of
from episodepipes.pipes.subsample import Merged, merges


@dataclass(eq=False)
class resample(Map[Episode, Episode]):
    """Give each episode `fps` steps a second, over the same time. Each new step is the nearest old one.

    - `source` is the rate of the episodes, by default their meta "fps". The new ones have that key.
    - `interpolate` names keys that go in a straight line between two steps instead. That suits positions, but not
      angles that wrap or actions that are changes.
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

        def column(key: str) -> Column:
            if key in merged:
                return Merged(episode[key], steps, length, merged[key], stride, SAME_TIME)
            return (_Between if key in smooth else _Nearest)(episode[key], steps, length, stride)

        return replace(episode, length=length, columns=LazyColumns(episode.keys(), column), meta_columns=meta)


class _Nearest(Column):
    """A final row stays the final row."""

    def __init__(self, column: Column, steps: int, length: int, stride: float) -> None:
        self._column, self._steps, self._count, self._stride = column, steps, length, stride
        self._length_, self._stable_ = length + len(column) - steps, column._stable_
        self._key_ = type(self).__name__, column._key_, steps, stride

    def _places(self, steps: Ints) -> Array:
        """Among the old steps."""
        return np.where(steps < self._count, np.minimum(steps * self._stride, self._steps - 1), self._steps)

    def _layout_(self) -> Layout:
        return self._column._layout_()

    def _needs_(self, start: int, stop: int) -> Needs:
        first, last = self._places(np.array([start, stop - 1])).tolist()
        return self._column._needs_(math.floor(first), math.ceil(last) + 1)

    def read(self, steps: Ints, out: Array) -> None:
        rows = nearest_steps(self._places(steps))
        if self._stride > 1:  # so they are distinct, and need no copy
            self._column._fill_(rows, out)
        else:
            out[...] = self._column._take_(rows)


class _Between(_Nearest):
    def _layout_(self) -> Layout:
        shape, dtype = self._column._layout_()
        if dtype.kind not in "iuf":
            raise DataError(f"resample cannot interpolate between steps of {dtype}.")
        return Layout(shape, np.result_type(dtype, np.float32))

    def read(self, steps: Ints, out: Array) -> None:
        places = self._places(steps)
        before, after = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
        low, high = np.split(self._column._take_(np.append(before, after)).astype(np.float64), 2)
        out[...] = low + (places - before).reshape(-1, *[1] * (low.ndim - 1)) * (high - low)
