"""Grouping items."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from episodepipes.base.errors import at_least
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import BatchRows, Place
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.windows import Items, Windows
from episodepipes.runtime.job import together

T = TypeVar("T")


@dataclass(eq=False)
class batch(Stage[Any, list[Any]]):
    """Group consecutive items into lists. The last may be short, unless `drop_last` is set.

    A saved state counts items, not batches, so it resumes at any batch size.

    >>> import episodepipes as ep
    >>> list(ep.source(range(5)) | ep.batch(2))
    [[0, 1], [2, 3], [4]]
    """

    size: int
    _: KW_ONLY
    drop_last: bool = False

    def __post_init__(self) -> None:
        at_least(1, size=self.size)

    def __ror__(self, pipe: Pipe[T]) -> Pipe[list[T]]:
        return super().__ror__(pipe)

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream, catalogue=False, windows=False, weight=upstream.weight * self.size)

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream(start, rows=BatchRows(int(self.size), place.rows.ranks))
        size, total = int(self.size), upstream.size
        least = size if self.drop_last else 1

        def rows_of(positions: Ints) -> Iterable[Items]:
            if len(positions) == 1:
                start = int(positions[0]) * size
                return [upstream.get(np.arange(start, start + size if total is None else min(start + size, total)))]
            wanted = (positions[:, None] * size + np.arange(min(size, total or size))).ravel()
            items = upstream.get(wanted if total is None else wanted[wanted < total])
            counts = np.full(len(positions), size) if total is None else np.minimum(size, total - positions * size)
            return (items[start:stop] for start, stop in pairwise([0, *counts.cumsum().tolist()]))

        def get(positions: Ints) -> list[Any]:
            full = [rows for rows in rows_of(positions) if len(rows) >= least]
            return [rows if type(rows) is Windows and place.unseen else together(list(rows)) for rows in full]

        return replace(
            upstream,
            get=get,
            size=None if total is None else (total + size - least) // size,
            origin=lambda positions: upstream.origin(positions * size),
            reached=lambda count: upstream.reached(count * size),
            grouping=(*upstream.grouping, mark_of("batch", {"size": size, "drop_last": self.drop_last})),
            row_spacing=0 if upstream.row_spacing else upstream.world_size,
            groups=None,
        )
