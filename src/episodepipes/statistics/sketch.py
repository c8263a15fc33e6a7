"""Quantiles of many channels in bounded memory, with no randomness."""

from collections.abc import Sequence

import numpy as np

from episodepipes.core.arrays import Array, Ints

_VALUES, _LEAST_ROWS = 2**23, 2**12


class Sketch:
    """Keeps every row until there are too many. Then it sorts each channel, and keeps every other row at twice the
    weight, which moves no rank by more than the old weight. `error` adds up those weights.
    """

    def __init__(self, channels: int) -> None:
        self._capacity = max(_VALUES // max(channels, 1), _LEAST_ROWS)
        self.levels: list[list[Array]] = []
        self._rows: list[int] = []
        self._halvings = self.error = 0

    def add(self, rows: Array, level: int = 0) -> None:
        while level >= len(self.levels):
            self.levels.append([])
            self._rows.append(0)
        self.levels[level].append(rows)
        self._rows[level] += len(rows)
        if self._rows[level] > self._capacity:
            rows = np.sort(np.concatenate(self.levels[level]), 0)
            odd = len(rows) % 2
            self.levels[level], self._rows[level] = [rows[:odd].copy()], odd
            self._halvings += 1
            self.error += 2**level
            self.add(rows[odd + self._halvings % 2 :: 2].copy(), level + 1)

    def merge(self, other: "Sketch", channels: Ints | slice = slice(None)) -> None:
        self.error += other.error
        for level, parts in enumerate(other.levels):
            for rows in parts:
                self.add(rows[:, channels], level)

    def quantiles(self, shares: Sequence[float]) -> Array:
        parts = [(rows, 2**level) for level, parts in enumerate(self.levels) for rows in parts]
        values = np.concatenate([rows for rows, _ in parts])
        weights = np.concatenate([np.full(len(rows), weight) for rows, weight in parts])
        orders = ((channel, channel.argsort()) for channel in values.T)
        return np.stack([_find_quantiles(channel[order], weights[order], shares) for channel, order in orders], 1)


class Histogram:
    """The same for bytes, which it counts, and so is exact at any size."""

    error = 0

    def __init__(self, channels: int) -> None:
        self.counts = np.zeros((channels, 256), np.int64)

    def add(self, rows: Array) -> None:
        for counts, channel in zip(self.counts, rows.T, strict=True):
            counts += np.bincount(channel, minlength=256)

    def merge(self, other: "Histogram", channels: Ints | slice = slice(None)) -> None:
        self.counts += other.counts[channels]

    def quantiles(self, shares: Sequence[float]) -> Array:
        return np.stack([_find_quantiles(np.arange(256), counts, shares) for counts in self.counts], 1)


def _find_quantiles(ascending: Array, weights: Array, shares: Sequence[float]) -> Array:
    """What `np.quantile` gives with each value repeated as often as its weight."""
    ends = weights.cumsum()
    ranks = np.multiply(shares, ends[-1] - 1)
    low, high = (ascending[ends.searchsorted(near(ranks), "right")].astype(np.float64) for near in (np.floor, np.ceil))
    return np.asarray(low + (high - low) * (ranks % 1))
