"""Several pipes as one."""

import math
from collections.abc import Sequence
from typing import TypeVar

from episodepipes.base.errors import at_least, one_of
from episodepipes.chain.link import Link
from episodepipes.chain.mixing import Mix
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.schedule import ROUND, Until

T = TypeVar("T")


def mix(
    pipes: Sequence[Pipe[T]],
    weights: Sequence[float] | None = None,
    *,
    until: Until = "all",
    per: int = ROUND,
    seed: int = 0,
) -> Pipe[T]:
    """Take from each pipe in proportion to `weights`, or to its length, in a random order that keeps each pipe's own.

    A pipe that runs out starts a new pass, with new shuffles. `until` says when the epoch ends: once "all" pipes have
    been gone through, just before the "first" would start again, or "never". Without weights, every item comes once.
    `collate` gives each row's place in `pipes` as "source", and so does a mix of batches.

    The proportions hold, but for rounding, in every `per` items. Give the batch size to have them in every batch.

    >>> import episodepipes as ep
    >>> letters = list(ep.mix([ep.source("a b c d".split()), ep.source(["z"])], [2, 1]))
    >>> sorted(letters), [letter for letter in letters if letter != "z"]
    (['a', 'b', 'c', 'd', 'z', 'z'], ['a', 'b', 'c', 'd'])
    """
    if not isinstance(pipes, Sequence) or not pipes or not all(isinstance(pipe, Pipe) for pipe in pipes):
        raise TypeError("mix takes a list of one or more pipes.")
    if weights is not None and (len(weights) != len(pipes) or not all(0 < w < math.inf for w in weights)):
        raise ValueError(f"mix needs one weight above 0 for each of its {len(pipes)} pipes, not {list(weights)}.")
    one_of(("all", "first", "never"), until=until)
    at_least(1, per=per)
    at_least(0, seed=seed)
    shares = None if weights is None else [float(weight) for weight in weights]
    return Pipe(Link(Mix([pipe._link_ for pipe in pipes], shares, until, int(per), seed), None))
