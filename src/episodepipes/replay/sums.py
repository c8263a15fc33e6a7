"""Drawing by weights that change."""

import numpy as np

from episodepipes.core.arrays import Array, Ints

_WIDTH, _TOP = 16, 4096  # a wide tree, as a level costs NumPy about the same whatever its width
_SHORT = 1 - 2.0**-40


class Sums:
    """`size` weights, and above them levels in which each entry is the sum of `_WIDTH` below."""

    def __init__(self, size: int) -> None:
        depth = 0
        while size > _TOP:
            size, depth = -(-size // _WIDTH), depth + 1
        self._levels = [np.zeros(size * _WIDTH**level) for level in range(depth, -1, -1)]
        self.weights: Array = self._levels[0]

    def set(self, places: Ints, weights: Array | float) -> None:
        self.weights[places] = weights
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            places = places // _WIDTH if len(places) < _TOP else np.unique(places // _WIDTH)
            level[places] = below.reshape(-1, _WIDTH).take(places, 0).sum(1)

    def draw(self, fractions: Array) -> Ints:
        """A place for each number in [0, 1), never one of weight 0. None at all if every weight is."""
        *lower, top = self._levels
        bounds = np.append(0, top.cumsum())
        if not bounds[-1]:
            return np.empty(0, np.int64)
        left = fractions * (bounds[-1] * _SHORT)
        places: Ints = bounds.searchsorted(left, "right") - 1
        left, each = left - bounds[places], np.arange(len(places))
        for level in reversed(lower):
            bounds = np.zeros((_WIDTH + 1, len(places)))
            level.reshape(-1, _WIDTH).take(places, 0).T.cumsum(0, out=bounds[1:])
            left = np.minimum(left, bounds[-1] * _SHORT)  # rounding must not lead past the last weight
            chosen = (bounds[1:] <= left).sum(0)
            places, left = places * _WIDTH + chosen, left - bounds[chosen, each]
        return places
