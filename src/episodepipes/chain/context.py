"""What a stage may know beside its items."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from episodepipes.chain.view import Groups
from episodepipes.core.arrays import Ints
from episodepipes.core.draws import Bits, draw, permute


@dataclass(frozen=True)
class Positions:
    """A list of positions that is computed, not stored: `at` gives the entries at an array of places."""

    count: int
    at: Callable[[Ints], Ints]


@dataclass(frozen=True)
class Context:
    """What a stage may know beside its item. `position` is counted before `shard`, so no world size changes it."""

    epoch: int
    position: int
    _key: int

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator that depends only on the stage, its seed, the epoch, the pass and the position."""
        return np.random.Generator(np.random.Philox(key=self._key << 64 | self.position))

    def permutation(self, size: int) -> Positions:
        """For `Reorder.order`: the stage's random order of `size` positions in this pass. It takes no memory."""
        return Positions(size, partial(permute, size=size, key=self._key))


@dataclass(frozen=True)
class Site(Context):
    """The `Context` that stages really get, with what only the library's own need."""

    link: int = 0
    """The token of the stage's link."""
    pass_: int = 0
    scattered: bool = False
    row_spacing: int = 0
    groups: Groups | None = None

    @staticmethod
    def of(context: Context) -> "Site":
        assert isinstance(context, Site)
        return context

    @property
    def key(self) -> int:
        """The bits from which all the stage's draws in this pass come."""
        return self._key

    def draw_row_seeds(self, count: int) -> Bits:
        """For the rows of a batch: by each one's own position, if `batch` was the last stage to count."""
        if self.row_spacing:
            return draw(self._key, self.position + self.row_spacing * np.arange(count))
        return draw(draw(self._key, np.array([self.position])), np.arange(count))
