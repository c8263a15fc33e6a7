"""Streams that each have their own times, as one episode."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.clocks import SECOND, Clock, Times, find_rate
from episodepipes.core.column import Column, held
from episodepipes.core.computed import Computed
from episodepipes.core.episode import Episode
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.rows import Rows
from episodepipes.core.schema import NO_SCHEMA, Meaning, Schema
from episodepipes.core.timing import Aligned, Timing, find_aligned

_MOST_STEPS = 10**8
_ALIKE = 1.1  # rates within this factor count as one, lest jitter choose another camera in each episode


@dataclass(frozen=True, eq=False)
class Timed:
    """One stream of a recording, such as a topic: `columns` whose rows were captured at `times`, in int64 nanoseconds.

    - `logged` are the times at which the rows were written down, if those are others. Either may be a function that
      gives them on first use. With `logged`, the rows stay in their order, and opening needs no other times.
    - A `camera` may be the default clock. A stream that is sent only `on_change` never goes stale.
    """

    name: str
    times: Times
    columns: Mapping[str, Column]
    _: KW_ONLY
    logged: Times | None = None
    camera: bool = False
    on_change: bool = False

    @cached_property
    def _clock_(self) -> Clock:
        return Clock(self.times, self.name, self.logged)

    @cached_property
    def _rate_(self) -> float:
        logged = self._clock_.logged
        return find_rate(self._clock_.ascending if logged is None else np.sort(logged))


def timed_episode(
    streams: Sequence[Timed], clock: str | float | None = None, *, location: str = "", schema: Schema = NO_SCHEMA
) -> Episode:
    """The episode whose steps follow `clock`: a stream's name, a rate in Hz, or by default the slowest camera.

    It has the meta "fps", and "timestamp" in seconds from its first step. No column is made until it is asked for.

    >>> from episodepipes.extending import ArrayColumn
    >>> force = Timed("force", np.arange(50) * 10**7, {"force": ArrayColumn(np.arange(50))})
    >>> timed_episode([force], clock=10)["force"][:]
    array([ 0, 10, 20, 30, 40])
    """
    if clock is None or isinstance(clock, str):
        lead = _choose_stream(streams, clock, location)
        steps, rate = lead._clock_, _round_rate(lead._rate_)
        length = len(steps.of_rows if steps.logged is None else steps.logged)
        order = steps.order if steps.logged is None else None
    else:
        steps, rate, order = Clock(_tick(streams, clock, location)), float(clock), None
        length = len(steps.of_rows)
    owners = {key: stream for stream in streams for key in stream.columns}
    make = partial(_make_column, owners, steps, length, order)
    meta = {} if math.isnan(rate) else {"fps": held(rate)}
    schema = schema.amend({key: Meaning(clock=stream.name) for key, stream in owners.items()})
    columns = LazyColumns(dict.fromkeys([*owners, "timestamp"]), make)
    return Episode("", length, columns, meta_columns=meta, location=location, schema=schema)


def _make_column(owners: Mapping[str, Timed], steps: Clock, length: int, order: Ints | None, key: str) -> Column:
    column: Column
    if (stream := owners.get(key)) is None:
        column = _Seconds([range(length)], partial(_count_seconds, steps), layout=Layout((), np.dtype(np.float64)))
        column.clock = steps
    else:
        lifetime = math.inf if stream.on_change else None
        column = Aligned(stream.columns[key], Timing(stream._clock_, steps, length, lifetime=lifetime))
    return column if order is None else Rows(column, order)


class _Seconds(Computed):
    """The steps' times, which are also its name in caches, and so are not read until it needs one."""

    clock: Clock

    @property
    def _key_(self) -> str:  # type: ignore[override]
        return f"seconds {self.clock.token}"


def _count_seconds(clock: Clock, steps: Ints) -> Array:
    seconds: Array = (clock.of_rows[steps] - clock.ascending[:1]) / SECOND
    return seconds


def _choose_stream(streams: Sequence[Timed], name: str | None, location: str) -> Timed:
    if name is not None:
        named = [stream for stream in streams if stream.name.lstrip("/") == name.lstrip("/")]
        if named := named or [stream for stream in streams if name.lstrip("/") in stream.columns]:
            return named[0]
        problem = f'has no stream "{name}"'
    else:
        cameras = sorted((stream for stream in streams if stream.camera), key=lambda stream: stream.name)
        if moving := [camera for camera in cameras if camera._rate_ > 0]:
            slowest = min(camera._rate_ for camera in moving)
            return next(camera for camera in moving if camera._rate_ <= slowest * _ALIKE)
        problem = "has no camera with two frames or more, whose times its steps could follow"
    rates = {one.name: f"{one._rate_:.4g} Hz" if one._rate_ > 0 else "no rate" for one in streams}
    listed = ", ".join(f'"{name}" ({rate})' for name, rate in rates.items()) or "none"
    raise DataError(f"{location}: {problem}. Pass clock= with a rate in Hz, or with one of its streams: {listed}.")


def _tick(streams: Sequence[Timed], rate: float, location: str) -> Ints:
    """Even times for as long as any camera runs; or without one, any stream that has a rate."""
    if isinstance(rate, bool) or not 0 < rate < math.inf:
        raise ValueError(f"clock is the name of a stream, or a rate above 0, not {rate!r}.")
    running = [stream for stream in streams if stream._rate_ > 0]
    running = [one for one in running if one.camera] or [one for one in running if not one.on_change] or running
    if not (spans := [times[[0, -1]] for one in running or streams if len(times := one._clock_.ascending)]):
        return np.zeros(0, np.int64)
    first, last = int(np.min(spans)), int(np.max(spans))
    if (count := int((last - first + 1) * rate / SECOND) + 1) > _MOST_STEPS:
        raise DataError(
            f"{location}: its times span {(last - first) / SECOND:,.0f} s, which at {rate} Hz are {count:,} steps. "
            "If its streams do not share one clock, name one of them in clock=."
        )
    ticks: Ints = first + np.rint(np.arange(count) * (SECOND / rate)).astype(np.int64)
    return ticks


def _round_rate(rate: float) -> float:
    """Recordings of one camera should agree on their "fps", which jitter would keep them from."""
    whole = float(np.rint(rate))
    return whole if abs(rate - whole) < 0.02 * rate else float(f"{rate:.2g}")


class SeenStream(NamedTuple):
    """A stream in an episode, which may be part of its recording: the times of those steps, and which are fresh."""

    timing: Timing
    at: Ints
    fresh: Array


def list_streams(episode: Episode) -> dict[str, SeenStream]:
    """The streams of an episode's keys, by name, but for those whose times cannot be read."""
    streams, steps = {}, np.arange(len(episode))
    for key in episode if len(episode) else ():
        if (name := episode.schema[key].clock) and name not in streams:
            with suppress(DataError):
                if found := find_aligned(episode[key], steps):
                    view, rows = found
                    streams[name] = SeenStream(view.timing, view.timing.steps.of_rows[rows], view._fresh_(rows))
    return streams


def find_dropouts(episode: Episode, keys: Iterable[str]) -> Ints:
    """The steps before which the stream that they follow was silent for too long, as one of these keys shows."""
    for key in keys:
        if found := find_aligned(episode[key], np.arange(len(episode))):
            clock, rows = found[0].timing.steps, found[1]
            silences = clock.ascending[:-1][np.diff(clock.ascending) > clock.lifetime]
            return np.flatnonzero(np.diff(silences.searchsorted(clock.of_rows[rows]))) + 1
    return np.zeros(0, np.int64)
