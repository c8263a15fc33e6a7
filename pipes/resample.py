"""Episodes at another rate."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from episodepipes.base.errors import lists_of_names
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.arrays import SAME_TIME, Array, Ints
from episodepipes.core.blending import check_straight
from episodepipes.core.column import Column, held
from episodepipes.core.companions import with_final_row
from episodepipes.core.episode import Episode, keys_under, missing_key, rate_of
from episodepipes.core.inference import next_keys
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.retiming import choose_merges, merge_column, time_steps
from episodepipes.core.rows import Rows
from episodepipes.core.table import EpisodeTable
from episodepipes.core.timing import align


@dataclass(eq=False)
class resample(EpisodeMap):
    """Give each episode `fps` steps a second, over the same time. Each new step is the nearest old one.

    - To get more of a recording's faster streams, give the rate to `open_dataset(clock=)` instead.
    - `source` is the rate of the episodes, by default their meta "fps". The new ones have that key.
    - `interpolate` names keys that go in a straight line between two steps instead. That suits positions, but not
      actions that are changes. A `Pose` turns on the sphere. Any other rotation, or an index, is refused.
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

    def __post_init__(self) -> None:
        lists_of_names(interpolate=self.interpolate, sum=self.sum, flags=self.flags, product=self.product)
        if not all(rate is None or 0 < rate < math.inf for rate in (self.fps, self.source)):
            raise ValueError(f"Rates are above 0, not fps={self.fps} and source={self.source}.")

    def count_steps(self, table: EpisodeTable) -> Ints:
        return _count_steps(table.lengths, (self.source or table.rates()) / self.fps)

    def edit(self, episode: Episode) -> Episode:
        stride, steps = (self.source or rate_of(episode)) / self.fps, len(episode)
        merged = choose_merges(episode, self.sum, self.flags, self.product)
        if unknown := [name for name in (*self.interpolate, *merged) if not keys_under(name, episode)]:
            raise missing_key(episode, unknown[0])
        meta = {**episode.meta_columns, "fps": held(float(self.fps))}
        if stride == 1 or not steps:
            return replace(episode, meta_columns=meta)
        length = int(_count_steps(steps, stride))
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
                return align(old, time_steps(steps, len(old), length, stride, "linear"), check_straight(episode, key))
            return align(old, time_steps(steps, len(old), length, stride, "nearest"))

        return replace(episode, length=length, columns=LazyColumns(episode.keys(), column), meta_columns=meta)


def _count_steps(steps: Ints | int, stride: Array | float) -> Ints:
    return np.where(steps, np.floor((steps - 1 + SAME_TIME) / np.asarray(stride)).astype(np.int64) + 1, 0)
