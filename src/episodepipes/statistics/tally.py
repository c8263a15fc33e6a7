"""What has been seen of one key. Tallies of separate episodes can be merged."""

import math
from collections.abc import Sequence

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.dtypes import is_bfloat16, kind_of
from episodepipes.core.inference import channel_axis
from episodepipes.statistics.saved import Summary
from episodepipes.statistics.sketch import Histogram, Sketch

_MOST_HISTOGRAMS = 1024  # channels of bytes that are counted value by value


class Tally:
    """The running statistics of steps: for each element, or for each channel of a `picture`."""

    def __init__(self, layout: Layout, picture: bool, channels: str | None = None) -> None:
        shape, self.picture, self.layout = list(layout.shape), picture, layout
        self.single = kind_of(layout.dtype) == "f" and layout.dtype.itemsize <= 4
        """Whether any steps had no more than float32's precision."""
        self._axis = channel_axis(shape, channels) if picture and len(shape) == 3 else -1
        if picture:
            shape = [size if len(shape) == 3 and axis - 3 == self._axis else 1 for axis, size in enumerate(shape)]
        self.shape, self._channels = tuple(shape), math.prod(shape)
        self.of_bytes = layout.dtype == np.uint8 and self._channels <= _MOST_HISTOGRAMS
        self.ranks = (Histogram if self.of_bytes else Sketch)(self._channels)
        self.count = 0
        self.mean, self.squares = np.zeros((2, self._channels))
        self.min, self.max = np.full((2, self._channels), [[np.inf], [-np.inf]])

    @classmethod
    def join(cls, tallies: Sequence["Tally"], channels: Ints) -> "Tally":
        """The tally of just these channels, over the steps of all."""
        joined = cls(Layout((len(channels),), tallies[0].layout.dtype), picture=False)
        joined.ranks = type(tallies[0].ranks)(len(channels))
        for tally in tallies:
            joined.ranks.merge(tally.ranks, channels)  # type: ignore[arg-type]
            joined._moments(tally.count, *(own[channels] for own in (tally.mean, tally.squares, tally.min, tally.max)))
        return joined

    def add(self, steps: Array, real: Array | None = None) -> None:
        """`real` has a flag for each of a picture's steps or pixels, and only those that it marks are counted."""
        rows = np.moveaxis(steps.astype(np.float32) if is_bfloat16(steps.dtype) else steps, self._axis, -1)
        rows = (rows if real is None else rows[real]).reshape(-1, self._channels)
        if not len(rows):
            return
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
        if not count:
            return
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
        precision = "float32" if self.single else "float64"
        return Summary(self.count, mean, std, least, most, quantiles, self.ranks.error / self.count, precision)
