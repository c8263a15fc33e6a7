"""Which step a `Goal` is, for each step of a batch."""

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.draws import below, draw, fraction
from episodepipes.core.goal import Goal, weights_of
from episodepipes.reading.plan import ReadPlan, Targets


def targets_of(goal: Goal, number: int, plan: ReadPlan, final_rows: Array) -> Targets:
    """`number` tells a batch's goals apart, and `final_rows` says for each window whether its episode offers one."""
    assert plan.seeds is not None
    seeds = draw(draw(plan.seeds, np.array([goal.seed])), np.array([number]))
    seeds = draw(seeds[:, None], np.arange(plan.width))
    for_kind, for_step, for_episode = draw(seeds, np.arange(3)[:, None, None])

    own, lengths = plan.windows.episode[:, None], plan.table.lengths
    now = np.maximum(np.minimum(plan.windows.start[:, None] + np.arange(plan.width), lengths[own] - 1), 0)
    left = np.maximum(lengths[own] + final_rows[:, None] - 1 - now, 0)
    if goal.discount is None:
        later: Ints = 1 + below(for_step, np.maximum(left, 1))
    else:
        later = 1 + (np.log1p(-fraction(for_step)) / np.log(goal.discount)).astype(np.int64)

    bounds = np.cumsum(weights_of(goal))
    kinds = (bounds / bounds[-1]).searchsorted(fraction(for_kind), "right")
    distances = np.choose(kinds, [np.minimum(later, left), left, 0, -1])
    episodes, steps = np.repeat(own, plan.width, 1), now + distances
    if (other := distances < 0).any():
        episodes[other], steps[other] = plan.addresses.draw_others(episodes[other], for_episode[other], for_step[other])
    return Targets(episodes, steps, distances)
