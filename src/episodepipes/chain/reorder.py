"""The kind of stage that maps positions to positions."""

from abc import abstractmethod
from typing import ClassVar

from episodepipes.chain.context import Context
from episodepipes.chain.reordering import Order, Reordering
from episodepipes.chain.stage import Passthrough


class Reorder(Reordering, Passthrough):
    """A stage that picks and orders items unseen: `order` lists their positions. The pipe can still seek.

    `order` is called for each pass, and gives a list, a range, an array or `context.permutation(size)`. How many
    positions it gives may depend only on `size`. Set `constant` if it draws nothing, and is the same in every epoch.

    >>> import episodepipes as ep
    >>> class Backwards(Reorder):
    ...     constant = True
    ...     def order(self, size, context):
    ...         return range(size - 1, -1, -1)
    >>> list(ep.source(range(4)) | Backwards())
    [3, 2, 1, 0]
    """

    constant: ClassVar[bool] = False

    @abstractmethod
    def order(self, size: int, context: Context) -> Order: ...
