"""A random order for a stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodepipes.base.errors import at_least
from episodepipes.chain.bases import Stream
from episodepipes.chain.context import Context, Site
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.traits import Traits
from episodepipes.core.draws import below, draw, permute


@dataclass(eq=False)
class shuffle_buffer(Stream[Any, Any], Passthrough):
    """Shuffle a stream: each new item takes the place of a random one among `size` that wait.

    Every item is given once. Before `collate` the buffer holds references only, and resuming rebuilds it exactly.

    >>> import episodepipes as ep
    >>> mixed = list(ep.source(iter(range(6))) | ep.shuffle_buffer(3))
    >>> mixed != sorted(mixed) == list(range(6))
    True
    """

    size: int
    seed: int = 0

    keeps_count = True

    def __post_init__(self) -> None:
        at_least(1, size=self.size)
        at_least(0, seed=self.seed)

    def _traits_(self, upstream: Traits) -> Traits:
        return super()._traits_(upstream.as_drawn("shuffle_buffer"))

    def run(self, items: Iterator[Any], context: Context) -> Iterator[Any]:
        key = int(draw(Site.of(context).key, np.array([context.position]))[0])
        waiting: list[Any] = []
        slots = self._slots(key)
        for item in items:
            if len(waiting) < self.size:
                waiting.append(item)
            else:
                slot = next(slots)
                leaving, waiting[slot] = waiting[slot], item
                yield leaving
        for slot in permute(np.arange(len(waiting)), len(waiting), key ^ 1).tolist():
            yield waiting[slot]

    def _slots(self, key: int) -> Iterator[int]:
        for start in range(0, 2**62, 1024):
            yield from below(draw(key, np.arange(start, start + 1024)), self.size).tolist()
