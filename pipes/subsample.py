"""Action repeat for stored episodes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from episodepipes.base.errors import at_least, lists_of_names, one_of
from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column, held
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.inference import RAISED_FLAGS, keys_with_role, next_keys
from episodepipes.core.rows import INDEX, Rows
from episodepipes.core.schema import Role


@dataclass(eq=False)
class subsample(Map[Episode, Episode]):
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

    constant = True

    def __post_init__(self) -> None:
        at_least(1, k=self.k)
        one_of((0, 1), offset=self.offset)
        lists_of_names(sum=self.sum, flags=self.flags, product=self.product)

    def apply(self, item: Episode, context: Context) -> Episode:
        episode = expect_episode(item, self)
        steps = len(episode)
        length = -(-max(steps - self.offset, 0) // self.k) + (self.offset if steps else 0)
        columns: dict[str, Column] = {}
        for key, column in episode.columns.items():
            final = not self.offset and len(column) > steps
            columns[key] = _stride_column(column, self.k, length + final, steps - 1 + final)
        for key in filter(None, next_keys(episode.schema, episode.keys()).values()):
            rows = partial(_find_next_rows, self.k, steps, length)
            index = Computed([range(length)], rows, token=("next", self.k, steps), layout=INDEX)
            columns[key] = Rows(episode[key], index)
        for key, merge in merges(episode, self.sum, self.flags, self.product).items():
            columns[key] = merge_column(episode[key], steps, length, merge, self.k, (self.k - 1) * self.offset)
        meta = dict(episode.meta_columns)
        if "fps" in meta and meta["fps"].dtype.kind in "iuf":
            meta["fps"] = held(episode.meta["fps"] / self.k)
        return replace(episode, length=length, columns=columns, meta_columns=meta)


Names = Sequence[str] | None


def merges(episode: Episode, sums: Names, flags: Names, products: Names) -> dict[str, np.ufunc]:
    """How the steps that one stands for are combined, for the keys that are named or else by their roles."""

    def find(*roles: Role) -> list[str]:
        """A nested key with a final row is part of the observation, and keeps that row."""
        keys = keys_with_role(episode.schema, episode.keys(), *roles)
        return [key for key in keys if not {"/", "."} & set(key) or len(episode[key]) == len(episode)]

    ways: list[tuple[Names, list[str], np.ufunc]] = [
        (sums, find("reward"), np.add),
        (flags, find(*RAISED_FLAGS), np.maximum),
        (products, find("discount", "continues"), np.multiply),
    ]
    by_role = {key: merge for named, keys, merge in ways if named is None for key in keys}
    return by_role | {key: merge for named, _, merge in ways for key in named or ()}


def _find_next_rows(k: int, steps: int, length: int, new: Ints) -> Ints:
    """The old steps that lead to the step after each new one."""
    return np.where(new < length - 1, np.minimum((new + 1) * k, steps - 1) - 1, steps - 1)


def _stride_column(column: Column, k: int, length: int, last: int) -> Column:
    """`length` of a column's rows: every `k`-th, and none past `last`."""
    if (length - 1) * k <= last:
        return Rows(column, range(0, length * k, k))
    rows = Computed([range(0, length * k, k)], partial(np.minimum, last), token=("at most", last), layout=INDEX)
    return Rows(column, rows)


def merge_column(column: Column, steps: int, length: int, merge: np.ufunc, stride: float, shift: float) -> Column:
    """Old step i goes into new step `(i + shift) // stride`. A new step that gets none is 0, or 1 in a product."""
    function = partial(_merge_steps, steps, length, merge, stride, shift)
    return Computed([column], function, token=(merge.__name__, steps, stride, shift), length=length, whole=True)


def _merge_steps(steps: int, length: int, merge: np.ufunc, stride: float, shift: float, values: Array) -> Array:
    owners = ((np.arange(steps) + shift) // stride).astype(np.int64)
    filled, starts = np.unique(owners, return_index=True)
    kept = values.dtype if merge is np.multiply else None  # NumPy would make numbers of flags
    found = merge.reduceat(values[:steps], starts, dtype=kept) if steps else values[:0]
    merged = np.full((length, *found.shape[1:]), merge is np.multiply, found.dtype)
    merged[filled] = found
    return merged
