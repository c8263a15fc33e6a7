"""Leaving items out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodepipes.base.errors import functions
from episodepipes.chain.sieve import Sieve, Skip
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable


@dataclass(eq=False)
class filter(Sieve):
    """Keep the items for which `predicate` is true.

    Files and episodes are tested up front, and the pipe can still seek. After `segment` or `batch` it is a stream.
    Between a `ReplayBuffer` and `sample`, an episode is tested again whenever it has changed.

    >>> import episodepipes as ep
    >>> odd = ep.source(range(6)) | ep.filter(lambda n: n % 2)
    >>> len(odd), list(odd)
    (3, [1, 3, 5])
    """

    predicate: Callable[[Any], object]

    stepwise = True

    def __post_init__(self) -> None:
        functions(predicate=self.predicate)

    def transform(self, table: EpisodeTable) -> EpisodeTable:
        return table.take(np.array(table.evaluate(self._keeps), bool))

    def _keeps(self, episode: Episode) -> bool:
        return bool(self.predicate(episode))

    def _sift(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        return ((position, item) for position, item in enumerate(items) if self.predicate(item))
