"""Another step, chosen at random for each step of a batch."""

import math
from dataclasses import KW_ONLY, dataclass

from episodepipes.base.errors import at_least


@dataclass(frozen=True, eq=False)
class Goal:
    """For `Field(key, goal=)`. Fields with the same `Goal` object read the same step; two objects draw apart.

    The four weights say how often it is a `later` step of the episode, its `last`, the step itself (`now`), or a step
    of any `other` episode. With none, it is a later one. Later steps are equally likely, or with `discount` each is
    that much less likely than the one before, and what falls past the end is the last. A final row counts as the last
    step if all keys that are read have one. Draws depend on `seed`, the epoch and the row's position.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": [10, 20, 30]})])
    >>> fields = {"goal": ep.Field("x", goal=Goal(last=1), distance="left")}
    >>> batch = (episodes | ep.segment(None) | ep.batch(3) | ep.collate(fields)).peek()
    >>> batch["goal"].tolist(), batch["left"].tolist()
    ([30, 30, 30], [2, 1, 0])
    """

    _: KW_ONLY
    later: float = 0.0
    last: float = 0.0
    now: float = 0.0
    other: float = 0.0
    discount: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        at_least(0, seed=self.seed)
        if not all(0 <= weight < math.inf for weight in weights_of(self)):
            raise ValueError(f"A Goal's weights must be finite and not negative, not {list(weights_of(self))}.")
        if not any(weights_of(self)):
            object.__setattr__(self, "later", 1.0)
        if self.discount is not None and not (0 < self.discount < 1 and self.later):
            raise ValueError(f"discount={self.discount} must lie between 0 and 1, and needs a weight for later=.")


def weights_of(goal: Goal) -> tuple[float, ...]:
    """A goal's four weights, in the order in which they are drawn."""
    return goal.later, goal.last, goal.now, goal.other
