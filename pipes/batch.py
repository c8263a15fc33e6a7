"""Grouping items."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

from episodepipes.base.errors import at_least
from episodepipes.chain.grouping import batch_view
from episodepipes.chain.link import Place
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View

T = TypeVar("T")


@dataclass(eq=False)
class batch(Stage[Any, list[Any]]):
    """Group consecutive items into lists. The last may be short, unless `drop_last` leaves it out.

    With `pad`, masked rows fill the last batch of windows or episodes.

    A saved state counts items, not batches, so it resumes at any batch size.

    >>> import episodepipes as ep
    >>> list(ep.source(range(5)) | ep.batch(2))
    [[0, 1], [2, 3], [4]]
    """

    size: int
    _: KW_ONLY
    drop_last: bool = False
    pad: bool = False

    def __post_init__(self) -> None:
        at_least(1, size=self.size)
        if self.pad and self.drop_last:
            raise ValueError("The last batch is either padded or dropped; give pad or drop_last.")

    def __ror__(self, pipe: Pipe[T]) -> Pipe[list[T]]:
        return super().__ror__(pipe)

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream, catalogue=False, windows=False, weight=upstream.weight * self.size)

    def _open_(self, place: Place, start: int) -> View:
        return batch_view(place, start, int(self.size), self.drop_last, self.pad)
