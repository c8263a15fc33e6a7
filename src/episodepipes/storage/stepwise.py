"""Columns that decode each step on its own."""

import threading
from abc import abstractmethod

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, copy_steps
from episodepipes.core.job import count
from episodepipes.core.meter import MISSES
from episodepipes.storage.blocks import BlockCache, current_reading


class _Decoded:
    """The steps of one column that have been decoded so far."""

    def __init__(self, length: int, layout: Layout) -> None:
        self.steps = np.empty((length, *layout.shape), layout.dtype)
        self.filled = np.zeros(length, bool)
        self.lock = threading.Lock()
        self.nbytes = self.steps.nbytes


class StepwiseColumn(Column):
    @abstractmethod
    def _decode_steps(self, steps: Ints, out: Array) -> None:
        """`read`, without the cache."""

    @abstractmethod
    def _steps_in_all(self) -> int:
        """Of this key, in the whole dataset."""

    def _cache(self) -> BlockCache | None:
        """A cache pays only if it can hold them all; otherwise it would only add a copy."""
        if (reading := current_reading.get()) is None or not reading.cache.capacity:
            return None
        layout = self._layout_()
        fits = 0 < self._steps_in_all() * layout.nbytes <= reading.cache.capacity
        return reading.cache if fits and not layout.dtype.hasobject else None

    def read(self, steps: Ints, out: Array) -> None:
        if (cache := self._cache()) is None:
            count(MISSES)
            self._decode_steps(steps, out)
            return
        known = cache.get(self._key_, lambda: _Decoded(len(self), self._layout_()))
        with known.lock:
            if len(new := steps[~known.filled[steps]]):
                self._decode_steps(new, out[: len(new)])
                known.steps[new], known.filled[new] = out[: len(new)], True
        if len(new) < len(steps):
            copy_steps(known.steps, steps, out)
