"""Leaving items out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from episodepipes.base.errors import functions
from episodepipes.chain.sieve import Sieve, Skip


@dataclass(eq=False)
class filter(Sieve):
    """Keep the items for which `predicate` is true.

    Files and episodes are tested up front, and the pipe can still seek. After `segment` or `batch` it is a stream.

    >>> import episodepipes as ep
    >>> odd = ep.source(range(6)) | ep.filter(lambda n: n % 2)
    >>> len(odd), list(odd)
    (3, [1, 3, 5])
    """

    predicate: Callable[[Any], object]

    def __post_init__(self) -> None:
        functions(predicate=self.predicate)

    def _sift(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        return ((position, item) for position, item in enumerate(items) if self.predicate(item))
