"""Several passes as one epoch."""

from episodepipes.chain.passes import Repeat
from episodepipes.chain.stage import Passthrough


class repeat(Repeat, Passthrough):
    """Go through the pipe `count` times, or for ever. Each pass has its own shuffles and draws.

    >>> import episodepipes as ep
    >>> list(ep.source("a b".split()) | ep.repeat() | ep.take(5))
    ['a', 'b', 'a', 'b', 'a']
    """
