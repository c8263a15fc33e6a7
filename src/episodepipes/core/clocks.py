"""Rows that have times of their own, and the one search that gives each step its row."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.names import digest
from episodepipes.core.arrays import Array, Ints

SECOND = 10**9  # nanoseconds
Way = Literal["latest", "nearest", "linear"]
Times = Array | Callable[[], Array]

_STALE_PERIODS = 3  # so that two lost messages are bridged
_JITTER = SECOND // 100  # by which an ordinary computer may hold up any stream


class Match(NamedTuple):
    """For each of some times: its row, and whether that is near enough. A time without one has the closest row."""

    rows: Ints
    found: Array


def match_times(times: Array, at: Array, way: Literal["latest", "nearest"], tolerance: float | Array) -> Match:
    """Find the row of ascending `times` for each of `at`. Of two that are equally near, it is the earlier."""
    if not len(times):
        return Match(np.zeros(len(at), np.int64), np.zeros(len(at), bool))
    if way == "latest":
        rows = times.searchsorted(at, "right") - 1
        return Match(np.maximum(rows, 0), (rows >= 0) & (at - times[rows] <= tolerance))
    after = np.minimum(times.searchsorted(at), len(times) - 1)
    before = np.maximum(after - 1, 0)
    rows = np.where(abs(times[after] - at) < abs(times[before] - at), after, before)
    return Match(rows, abs(times[rows] - at) <= tolerance)


def count_nanoseconds(times: Array, unit: int) -> Ints:
    """Times in a `unit` of so many nanoseconds. Floats are rounded to microseconds, which is all that a date has."""
    counted: Ints = (times // 1).astype(np.int64) * unit
    if times.dtype.kind == "f":
        counted = (counted + (times % 1 * unit).astype(np.int64) + 500) // 1000 * 1000
    return counted


def find_period(times: Array) -> float:
    """The usual wait between ascending times, or NaN if they have none.

    It is the wait in which a random moment falls, so that bursts do not shorten it. The longest waits are left out.
    """
    waits = np.sort(np.diff(times))
    if not len(waits := waits[waits > 0]):
        return math.nan
    waits = waits[: max(len(waits) * 99 // 100, 1)]
    return float(waits[(passed := waits.cumsum()).searchsorted(passed[-1] / 2)])


def find_rate(times: Ints) -> float:
    """The rows a second of ascending nanoseconds, with dropouts left out; or NaN."""
    waits = np.diff(times)
    usual = waits[waits <= 1.5 * find_period(times)]
    return SECOND / float(usual.mean()) if len(usual) else math.nan


def find_gaps(times: Ints) -> Ints:
    """The rows of ascending nanoseconds that go stale before the next one comes."""
    return np.flatnonzero(np.diff(times) > find_lifetime(times))


def find_lifetime(times: Ints) -> float:
    """For how many nanoseconds a row is fresh. Without a rate to go by, that is hardly longer than its own moment."""
    return float(np.fmax(_STALE_PERIODS * find_period(times), _JITTER))


class Clock:
    """The times of some rows, in any order, and when they were `logged`. A function is called on first use."""

    def __init__(self, times: Times, name: str = "", logged: Times | None = None) -> None:
        self._given, self.name, self._logged = times, name, logged

    @cached_property
    def of_rows(self) -> Array:
        """Each row's time."""
        times = self._given() if callable(self._given) else self._given
        if times.ndim != 1:
            raise DataError(f'The times of "{self.name}" have the shape {list(times.shape)}, and not one number a row.')
        return times

    @cached_property
    def order(self) -> Ints | None:
        """The rows from first to last, unless they are so already."""
        return None if (np.diff(self.of_rows) >= 0).all() else self.of_rows.argsort(kind="stable")

    @cached_property
    def ascending(self) -> Array:
        return self.of_rows if self.order is None else self.of_rows[self.order]

    @cached_property
    def logged(self) -> Ints | None:
        return self._logged() if callable(self._logged) else self._logged

    @cached_property
    def lifetime(self) -> float:
        return find_lifetime(self.ascending)

    @cached_property
    def token(self) -> str:
        """Names the times in caches."""
        return digest(np.ascontiguousarray(self.of_rows).view(np.int64))
