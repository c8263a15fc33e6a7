"""The order of `shuffle(lanes=)`, which keeps few episodes in use at a time."""

import numpy as np

from episodepipes.chain.context import Positions
from episodepipes.chain.view import Groups
from episodepipes.core.arrays import Ints
from episodepipes.core.draws import draw, permute


def order_in_lanes(groups: Groups, lanes: int, span: int | None, key: int) -> Positions:
    """Shuffled runs, each shuffled within, cut into equal lanes and read across them.

    runs:  aaaa bbb ccccc dd      lanes:  aaaabbb      order:  a c a c a c a c b c b d b d
                                          cccccdd
    """
    counts = np.diff(groups.bounds)
    longest = max(int(counts.max(initial=1)) if span is None else span // groups.stride, 1)
    runs = -(-counts // longest)
    owners = np.repeat(np.arange(len(counts)), runs)
    firsts = groups.bounds[owners] + (np.arange(len(owners)) - (runs.cumsum() - runs)[owners]) * longest
    sizes = np.minimum(groups.bounds[owners + 1] - firsts, longest)

    shuffled = np.argsort(draw(key, np.arange(len(sizes))))  # distinct draws, so any sort gives this order
    firsts, bounds = firsts[shuffled], np.concatenate([[0], sizes[shuffled].cumsum()])
    lane_size, longer_lanes = divmod(int(bounds[-1]), lanes)

    def order(positions: Ints) -> Ints:
        along, lane = np.divmod(positions, lanes)
        listed = lane * lane_size + np.minimum(lane, longer_lanes) + along
        run = bounds.searchsorted(listed, "right") - 1
        within = permute(listed - bounds[run], bounds[run + 1] - bounds[run], draw(key ^ 1, run))
        return np.asarray(firsts[run] + within, np.int64)

    return Positions(int(bounds[-1]), order)
