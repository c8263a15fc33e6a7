"""What has been seen of one key. Tallies of separate episodes can be merged."""

import math
from collections.abc import Sequence

import numpy as np

from episodepipes.core.arrays import Array, Layout
from episodepipes.core.pictures import channel_axis, is_picture
from episodepipes.statistics.saved import Summary
from episodepipes.statistics.sketch import Histogram, Sketch

_MOST_CELLS = 1024  # in a matrix that is not taken for a picture of one channel, such as depth


def looks_like_a_picture(shape: Sequence[int]) -> bool:
    return is_picture(shape) or (len(shape) == 2 and math.prod(shape) > _MOST_CELLS)


class Tally:
    """For each element of a step, or for each channel of a `picture`."""

    def __init__(self, layout: Layout, picture: bool) -> None:
        shape, self.picture, self.layout = list(layout.shape), picture, layout
        self.single = layout.dtype.kind == "f" and layout.dtype.itemsize <= 4
        """Whether any steps had no more than float32's precision."""
        self._axis = channel_axis(shape) if picture and len(shape) == 3 else -1
        if picture:
            shape = [size if len(shape) == 3 and axis - 3 == self._axis else 1 for axis, size in enumerate(shape)]
        self.shape, self._channels = tuple(shape), math.prod(shape)
        self.of_bytes = layout.dtype == np.uint8 and self._channels <= _MOST_CELLS
        self.ranks = (Histogram if self.of_bytes else Sketch)(self._channels)
        self.count = 0
        self.mean, self.squares = np.zeros((2, self._channels))
        self.min, self.max = np.full((2, self._channels), [[np.inf], [-np.inf]])

    def add(self, steps: Array) -> None:
        rows = np.moveaxis(steps, self._axis, -1).reshape(-1, self._channels)
        self.ranks.add(rows)
        if isinstance(self.ranks, Histogram):
            self.count += len(rows)
        else:
            mean = rows.mean(0, np.float64)
            self._moments(len(rows), mean, np.square(rows - mean).sum(0), rows.min(0), rows.max(0))

    def merge(self, other: "Tally") -> None:
        self.ranks.merge(other.ranks)  # type: ignore[arg-type]
        self.single |= other.single
        self._moments(other.count, other.mean, other.squares, other.min, other.max)

    def _moments(self, count: int, mean: Array, squares: Array, least: Array, most: Array) -> None:
        """Chan's update, which keeps its precision where the mean is far larger than the deviation."""
        gap, share = mean - self.mean, count / (self.count + count)
        self.squares = self.squares + squares + gap**2 * self.count * share
        self.mean, self.count = self.mean + gap * share, self.count + count
        self.min, self.max = np.minimum(self.min, least), np.maximum(self.max, most)

    def summary(self, shares: Sequence[float]) -> Summary:
        mean, squares, least, most = self.mean, self.squares, self.min, self.max
        if isinstance(self.ranks, Histogram):
            mean, (least, most) = self.ranks.counts @ np.arange(256.0) / self.count, self.ranks.quantiles([0, 1])
            squares = (self.ranks.counts * np.square(np.arange(256) - mean[:, None])).sum(1)
        mean, std = np.where(least == most, least, mean), np.where(least == most, 0, np.sqrt(squares / self.count))
        mean, std, least, most = (values.reshape(self.shape) for values in (mean, std, least, most))
        quantiles = {
            share: row.reshape(self.shape) for share, row in zip(shares, self.ranks.quantiles(shares), strict=True)
        }
        return Summary(self.count, mean, std, least, most, quantiles, self.ranks.error / self.count)
