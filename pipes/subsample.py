"""Action repeat for stored episodes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from episodepipes.base.errors import at_least, lists_of_names, one_of
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.arrays import Ints
from episodepipes.core.column import Column, held
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.inference import next_keys
from episodepipes.core.retiming import (
    choose_merges,
    find_next_rows,
    merge_column,
    stride_column,
)
from episodepipes.core.rows import INDEX, Rows
from episodepipes.core.table import EpisodeTable


@dataclass(eq=False)
class subsample(EpisodeMap):
    """Keep every `k`-th step, as if each action had been repeated `k` times. The last step may stand for fewer.

    - `sum` names the keys that are added up over the steps that one stands for; by default the rewards.
    - `product` names those that are multiplied; by default the discounts, and flags such as "not_done".
    - `flags` names those that are true if any of theirs is; by default the flags of a start, an end or a success.
    - `offset` is as for `n_step`. With 0, a step stands for itself and those after it, and a final row stays. With 1,
      it stands for itself and those before it, and the first and last rows stay.

    A key of next observations gives the one after the whole repeat. An "fps" in the episode's meta is divided by `k`.

    >>> import episodepipes as ep
    >>> episode = ep.Episode.from_arrays({"obs": range(5), "reward": [1] * 5, "done": [0, 0, 0, 0, 1]})
    >>> fewer = (ep.source([episode]) | ep.subsample(3, offset=0)).peek()
    >>> [fewer[key][:].tolist() for key in fewer]
    [[0, 3], [3, 2], [0, 1]]
    """

    k: int
    _: KW_ONLY
    offset: Literal[0, 1]
    sum: Sequence[str] | None = None
    flags: Sequence[str] | None = None
    product: Sequence[str] | None = None

    def __post_init__(self) -> None:
        at_least(1, k=self.k)
        one_of((0, 1), offset=self.offset)
        lists_of_names(sum=self.sum, flags=self.flags, product=self.product)

    def count_steps(self, table: EpisodeTable) -> Ints:
        return self._count(table.lengths)

    def _count(self, steps: ArrayLike) -> Ints:
        return np.where(steps, -(-np.subtract(steps, self.offset) // self.k) + self.offset, 0)

    def edit(self, episode: Episode) -> Episode:
        steps = len(episode)
        length = int(self._count(steps))
        columns: dict[str, Column] = {}
        for key, column in episode.columns.items():
            final = not self.offset and len(column) > steps
            columns[key] = stride_column(column, self.k, length + final, steps - 1 + final)
        for key in filter(None, next_keys(episode.schema, episode.keys()).values()):
            rows = partial(find_next_rows, self.k, steps, length)
            index = Computed([range(length)], rows, token=("next", self.k, steps), layout=INDEX)
            columns[key] = Rows(episode[key], index)
        for key, merge in choose_merges(episode, self.sum, self.flags, self.product).items():
            columns[key] = merge_column(episode[key], steps, length, merge, self.k, (self.k - 1) * self.offset)
        meta = dict(episode.meta_columns)
        if "fps" in meta and meta["fps"].dtype.kind in "iuf":
            meta["fps"] = held(episode.meta["fps"] / self.k)
        return replace(episode, length=length, columns=columns, meta_columns=meta)
