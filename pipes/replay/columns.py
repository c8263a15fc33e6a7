"""A buffer's rows, as columns."""

from collections.abc import Sequence

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.pipes.replay.tape import Stretch
from episodepipes.reading.copies import Located

ROW, AGE, SERIAL = "\0row", "\0age", "\0serial"
"""Kept with each step: its observation's row, its place in its episode, and its place among all of the buffer's."""


class TapeColumn(Located):
    """`length` rows of one key, from `start`."""

    def __init__(self, stretch: Stretch, key: str, layout: Layout, start: int, length: int) -> None:
        self.stretch, self.name, self.start = stretch, key, start
        self._length_, self._known_layout_ = length, layout

    def _rows(self, steps: Ints) -> Ints:
        return steps + self.start

    def locate(self, steps: Ints) -> tuple[Array, Ints] | None:
        return self.stretch.locate(self.name, self._rows(steps))

    def read(self, steps: Ints, out: Array) -> None:
        self.stretch.take(self.name, self._rows(steps), out)


class AcrossEpisodes(TapeColumn):
    """An environment's steps, each at offsets that stay within its own episode. Several offsets give a stack."""

    def __init__(
        self, column: TapeColumn, steps: Stretch, observed: bool, offsets: int | Sequence[int], stacked: Layout
    ) -> None:
        super().__init__(column.stretch, column.name, stacked, column.start, len(column))
        self._steps, self._observed, self._offsets, self._one = steps, observed, np.array(offsets), column.step_shape

    def _rows(self, steps: Ints) -> Ints:
        steps = (steps + self.start).reshape(steps.shape + (1,) * self._offsets.ndim)
        rows = self._steps.numbers(ROW, steps) if self._observed else steps
        least = -self._steps.numbers(AGE, steps) if self._offsets.min() < 0 else 0
        return np.asarray(rows + np.maximum(self._offsets, least))

    def read(self, steps: Ints, out: Array) -> None:
        rows = self._rows(steps)
        self.stretch.take(self.name, rows, out.reshape(*rows.shape, *self._one))


class LastStep(Column):
    """True on the last step of an episode that has ended."""

    def __init__(self, length: int, ended: bool) -> None:
        super().__init__(length, (), bool)
        self._last = length - 1 if ended else -1

    def read(self, steps: Ints, out: Array) -> None:
        out[...] = steps == self._last


class LastSteps(Column):
    """True before each first step, and at the end if no episode is open."""

    def __init__(self, firsts: Column, ended: bool) -> None:
        super().__init__(len(firsts), (), bool)
        self._firsts, self._ended = firsts, ended

    def read(self, steps: Ints, out: Array) -> None:
        inner = steps < len(self) - 1
        out[...] = self._ended
        out[inner] = self._firsts._take_(steps[inner] + 1)
