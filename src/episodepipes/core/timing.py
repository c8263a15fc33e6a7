"""A column on a clock of its own, as the steps of another clock see it.

own     0    1    2              3    4
steps     a      b      c      d      e
latest    0      1      -      -      4       c and d are stale
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.blending import blend, blended_layout
from episodepipes.core.clocks import Clock, Match, Way, match_times
from episodepipes.core.column import AnyOrder, Column
from episodepipes.core.computed import Computed
from episodepipes.core.lazy import LazyColumn
from episodepipes.core.rows import INDEX, Rows
from episodepipes.core.schema import UNKNOWN, Meaning


@dataclass(frozen=True)
class Timing:
    """How the `steps` get rows of the clock `own`, which are fresh for `lifetime`: by default, as suits their rate.

    Unless both clocks are `real`, in nanoseconds, nothing goes stale and nothing is read between steps.
    """

    own: Clock
    steps: Clock
    length: int
    way: Way = "latest"
    lifetime: float | None = None
    real: bool = True

    @property
    def tolerance(self) -> float:
        if not self.real:
            return math.inf
        return self.own.lifetime if self.lifetime is None else self.lifetime

    def match(self, steps: Ints) -> Match:
        """The steps' places among the ascending times. For "linear", they are those of the rows before."""
        way: Literal["latest", "nearest"] = "nearest" if self.way == "nearest" else "latest"
        return match_times(self.own.ascending, self.steps.of_rows[steps], way, self.tolerance)

    def find_shares(self, steps: Ints, before: Ints) -> Array:
        """How far each step is on the way to the next row. Across a gap and after the last row, that is 0."""
        times, shares = self.own.ascending, np.zeros(len(steps))
        if len(times):
            waits = times[np.minimum(before + 1, len(times) - 1)] - times[before]
            passed = self.steps.of_rows[steps] - times[before]
            np.divide(passed, waits, out=shares, where=(passed > 0) & (waits > 0) & (waits <= self.tolerance))
        return shares

    def between(self, steps: Ints, later: Ints) -> "Timing":
        return replace(self, steps=Clock(self.steps.of_rows[steps] + later), length=len(steps))


class Search(AnyOrder):
    """For each step, its row; or the row `after` that, or its `share` of the way there."""

    _stable_ = True

    def __init__(self, timing: Timing, gives: Literal["row", "after", "share"] = "row") -> None:
        self._timing, self._gives = timing, gives

    def read(self, steps: Ints, out: Array) -> None:
        timing = self._timing
        places = timing.match(steps).rows
        if self._gives == "share":
            out[...] = timing.find_shares(steps, places)
            return
        if self._gives == "after":
            places += timing.find_shares(steps, places) > 0
        out[...] = places if timing.own.order is None else timing.own.order[places]

    def __len__(self) -> int:
        return self._timing.length

    @property
    def _key_(self) -> Hashable:  # type: ignore[override]
        timing = self._timing
        return self._gives, timing.own.token, timing.steps.token, timing.way, timing.tolerance

    def _layout_(self, near: int = 0) -> Layout:
        return Layout((), np.dtype(np.float64)) if self._gives == "share" else INDEX

    def _between_(self, steps: Ints, later: Ints) -> Column:
        return Search(self._timing.between(steps, later), self._gives) if self._timing.real else Rows(self, steps)


class Aligned(Rows):
    """The row of `values` that each step gets. Those of the steps' own clock need no search, and no times."""

    def __init__(self, values: Column, timing: Timing, gives: Literal["row", "after"] = "row") -> None:
        super().__init__(values, range(timing.length) if timing.own is timing.steps else Search(timing, gives))
        self.values, self.timing, self._gives = values, timing, gives
        self._timed_ = timing.real or values._timed_

    @property
    def base(self) -> Column:
        """A stream that is empty has a blank row, for its stale steps to point at."""
        if len(self.values) or not self.timing.length:
            return self.values
        return Computed([range(1)], _give_zero, token="blank", layout=self.values._layout_)

    def _fresh_(self, steps: Ints) -> Array:
        fresh = super()._fresh_(steps) if self.values._timed_ else np.ones(len(steps), bool)
        return fresh if self.timing.own is self.timing.steps else fresh & self.timing.match(steps).found

    def _between_(self, steps: Ints, later: Ints) -> Column | None:
        if not self.timing.real:
            return super()._between_(steps, later)
        return Aligned(self.values, self.timing.between(steps, later), self._gives)


def _give_zero(steps: Ints) -> int:
    return 0


class Blended(Computed):
    """The values between the rows before and after each step."""

    def __init__(self, values: Column, timing: Timing, meaning: Meaning) -> None:
        self.before, self.meaning = Aligned(values, timing), meaning
        inputs = [self.before, Aligned(values, timing, "after"), Search(timing, "share")]
        token = "between", repr(replace(meaning, texts=None, details=None, scale=None))
        super().__init__(inputs, partial(blend, meaning), token=token, layout=partial(blended_layout, values))


def align(values: Column, timing: Timing, meaning: Meaning = UNKNOWN) -> Column:
    """The column of the steps. Only "linear" needs to know what the values mean."""
    return Blended(values, timing, meaning) if timing.way == "linear" else Aligned(values, timing)


def at_steps(values: Column, steps: Ints, length: int) -> Aligned:
    """`length` steps that each have the latest row, where row j stands at `steps[j]`. Any before that are stale."""
    column = Aligned(values, Timing(Clock(steps), Clock(partial(np.arange, length)), length, real=False))
    column._timed_ |= not len(steps) or bool(steps[0] > 0)
    return column


def find_aligned(column: Column, steps: Ints) -> tuple[Aligned, Ints] | None:
    """The view of a stream that a column is made from, and its steps for these. None if it has no clock of its own."""
    while column._timed_:
        if isinstance(column, Aligned) and column.timing.real:
            return column, steps
        if isinstance(column, Rows) and not column.width:
            steps, column = column.rows_at(steps), column.base
        elif isinstance(column, Computed) and isinstance(first := column.inputs[0], Column) and not column.whole:
            column = first
        else:
            break
    return None


def realign(column: Column, way: Way | None, lifetime: float | None, meaning: Meaning | None) -> Column | None:
    """The same steps by another way or lifetime. None unless the column is a stream's rows, or some of them."""
    if isinstance(view := column.before if isinstance(column, Blended) else column, Aligned) and view.timing.real:
        old = view.timing
        timing = replace(old, way=way or old.way, lifetime=old.lifetime if lifetime is None else lifetime)
        return align(view.values, timing, meaning or getattr(column, "meaning", UNKNOWN))
    if not isinstance(column, Rows) or isinstance(column, LazyColumn):
        return None
    base = realign(column.base, way, lifetime, meaning)
    return None if base is None else Rows(base, column.index, trimmed=column.trimmed)
