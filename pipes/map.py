"""A function as a stage."""

from collections.abc import Callable
from typing import cast

from episodepipes.base.errors import functions
from episodepipes.chain.bases import Executor, Map
from episodepipes.chain.context import Context
from episodepipes.chain.stage import A, B
from episodepipes.core.episode import Episode
from episodepipes.core.renaming import forget_replaced


class map(Map[A, B]):
    """Apply a function of the item alone to each item. For random draws, subclass `Map`.

    It shares the workers of a neighbouring stage such as `collate`, or has `workers` of its own; order is kept.
    Before `segment` or `sample`, its results are kept for all epochs. A column that it replaces loses its meaning.

    >>> import episodepipes as ep
    >>> list(ep.source([1, 2]) | ep.map(lambda n: n * 10))
    [10, 20]
    """

    constant = True

    def __init__(self, function: Callable[[A], B], *, workers: int | None = 0, executor: Executor = "threads") -> None:
        functions(function=function)
        self.function, self.workers, self.executor = function, workers, executor

    def apply(self, item: A, context: Context) -> B:
        result = self.function(item)
        if isinstance(item, Episode) and isinstance(result, Episode):
            return cast(B, forget_replaced(item, result))
        return result
