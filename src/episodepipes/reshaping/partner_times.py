"""Giving each step of an episode its partner's row by their times, for `join(on=)`."""

from dataclasses import replace

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints
from episodepipes.core.blending import check_straight
from episodepipes.core.clocks import SECOND, Clock, Way, count_nanoseconds, find_period, match_times
from episodepipes.core.episode import Episode
from episodepipes.core.schema import UNKNOWN, Meaning
from episodepipes.core.timing import Timing, align

_UNITS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_LATEST = 4 * 10**18  # nanoseconds since 1970, which is in 2096


def time_partner(episode: Episode, partner: Episode, on: tuple[str, str], way: Way, tolerance: float | None) -> Timing:
    """With a `tolerance`, every step must have a row, and the unit does not matter. Without one, rows go stale."""
    times, theirs = _read_times(episode, on[0]), _read_times(partner, on[1])
    if not len(theirs):
        raise DataError(f"{partner.location}: has no rows to match with {episode.location}.")
    if len(back := np.flatnonzero(~(theirs[1:] >= theirs[:-1]))):
        raise DataError(f'{partner.location}: "{on[1]}" does not rise from row {back[0]} to the next.')
    if tolerance is None:
        own, steps = _apply_unit(partner, on[1], theirs), _apply_unit(episode, on[0], times)
        timing = Timing(Clock(own, on[1]), Clock(steps, on[0]), len(episode), way)
        rows, found = timing.match(np.arange(len(episode)))
        far = np.flatnonzero(~found & ~found.any())
        problem = "too far for any step to have a fresh one"
    else:
        rounding = 4 * np.spacing(abs(times)) if times.dtype.kind == "f" else 0
        at = times if way == "nearest" else times + rounding
        timing = Timing(Clock(theirs), Clock(at), len(episode), way, real=False)
        rows, found = match_times(theirs, at, "nearest" if way == "nearest" else "latest", tolerance + 2 * rounding)
        far = np.flatnonzero(~found)
        problem = f"beyond tolerance={tolerance} ({len(far)} steps are). To mask such steps, leave tolerance out"
    if len(far):
        raise DataError(
            f"{episode.location}: step {far[0]} is at {times[far[0]]}, but the nearest row of {partner.location} "
            f"that it may take is at {theirs[rows[far[0]]]}, {problem}. "
            "If the clocks differ in unit or start, derive() a key that agrees."
        )
    return timing


def align_partner(partner: Episode, timing: Timing) -> Episode:
    """The partner with a row for each step. Only floats are interpolated; flags, counts and pictures are held."""
    columns, held = {}, replace(timing, way="latest") if timing.way == "linear" else timing
    for key, column in partner.columns.items():
        blends = timing.way == "linear" and column.dtype.kind == "f"
        columns[key] = align(column, timing if blends else held, check_straight(partner, key) if blends else UNKNOWN)
    clocks = dict.fromkeys(columns if timing.real else (), Meaning(clock=timing.own.name))
    return replace(partner, length=timing.length, columns=columns, schema=partner.schema.amend(clocks))


def _read_times(episode: Episode, key: str) -> Array:
    """The times of an episode's steps, as one number each."""
    times: Array = episode[key][: len(episode)]
    if times.dtype.kind not in "iuf" or times.size != len(times):
        raise DataError(f'{episode.location}: "{key}" is {episode[key]._layout_()}, where times are one number a step.')
    return times.reshape(-1).astype(np.float64 if times.dtype.kind == "f" else np.int64)


def _apply_unit(episode: Episode, key: str, times: Array) -> Ints:
    """Without a declared unit, times must be dates in nanoseconds, or seconds with over a row in each."""
    unit = _UNITS.get(episode.schema[key].unit or "")
    if unit is None and (times > _LATEST // 4).all():
        unit = 1
    elif unit is None and not find_period(times) >= 1:
        unit = SECOND
    if unit is None or not (abs(times) < _LATEST // unit).all():
        raise DataError(
            f'{episode.location}: "{key}" must be finite times of a known unit; add ep.declare("{key}", unit="s"), '
            'or "ms", "us" or "ns".'
        )
    return count_nanoseconds(times, unit)
