"""Finding the times of each of an episode's streams."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np

from episodepipes.extending import Array, Column, DataError, Ints, match_times
from episodepipes.formats.folder.names import names_times, tell_kind
from episodepipes.formats.folder.parts import PartArray
from episodepipes.formats.video.columns import FramesColumn
from episodepipes.formats.video.times import listed_times

_UNITS = {"s|secs?|seconds": 10**9, "ms|msec|millis": 10**6, "us|usec|micros": 10**3, "ns|nsec|nanos": 1}
_SECOND = 10**9
_SINCE_1970 = range(10**18, 4 * 10**18)  # the years 2001 to 2096
_SAME_MOMENT = 10_000  # nanoseconds, by which a float may miss the time that it stands for
_SLACK = 0.1  # of a video's length, by which a log that shares its clock may start or end apart from it


def is_times(entry: PartArray) -> bool:
    return entry.rows > 1 and (names_times(entry.key.rpartition("/")[2]) or tell_kind(entry.part) == "times")


def read_times(entry: PartArray) -> Ints | None:
    """An entry as nanoseconds, or None if it is no clock: it is not one rising number a row, or it counts steps."""
    column = entry.array.column(per_step=True)
    if column.step_shape not in ((), (1,)) or column.dtype.kind not in "iufMOU":
        return None
    if (values := column[:].reshape(-1)).dtype.kind in "MOU":
        with suppress(ValueError, TypeError):
            dates = values if values.dtype.kind == "M" else list(map(_parse_date, values))
            return np.asarray(np.asarray(dates, "datetime64[ns]"), np.int64)
        return None
    waits = np.diff(values.astype(np.float64))
    if not np.isfinite(waits).all() or (waits < 0).mean() > 0.02 or (waits > 0).mean() <= 0.5:
        return None
    named = (unit for words, unit in _UNITS.items() if re.search(rf"[\W_]({words})\W?$", entry.key, re.IGNORECASE))
    if (unit := next(named, None)) is None and (waits == 1).all() and values[0] <= 1:
        return None
    whole, unit = values // 1, unit or _guess_unit(float(values[0]), float(np.median(waits)))
    digits = -3 if values.dtype.kind == "f" and values[0] > 10**9 else 0  # a date in a float has only microseconds
    rests = np.round((values - whole).astype(np.float64) * unit, digits)
    times: Ints = whole.astype(np.int64) * unit + rests.astype(np.int64)
    return times


def _parse_date(text: str) -> datetime:
    """A date in UTC, without its zone."""
    date = datetime.fromisoformat(text)
    return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date


def _guess_unit(first: float, wait: float) -> int:
    """The unit that makes a time a date, or else the largest that gives over a row a second."""
    dates = (unit for unit in _UNITS.values() if int(first * unit) in _SINCE_1970 and wait * unit < 100 * _SECOND)
    return next(iter([*dates, *(unit for unit in _UNITS.values() if wait * unit < _SECOND), 1]))


def find_clock(entry: PartArray, clocks: Mapping[PartArray, Ints]) -> PartArray | None:
    """The times that have a row for each of an entry's: those in its own part, and of those the most alike in name."""

    def rank(clock: PartArray) -> tuple[bool, int, int]:
        words, others = _split_words(entry.path), _split_words(clock.path)
        return clock.part == entry.part, len(words & others), -len(others - words)

    if not (fitting := [clock for clock in clocks if clock.rows == entry.rows]):
        return None
    best = max(fitting, key=rank)
    rivals = [clock for clock in fitting if rank(clock)[:2] == rank(best)[:2] and clock.part != best.part]
    rivals += [clock for clock in fitting if rank(clock) == rank(best) and best.part != entry.part]
    return best if all(np.array_equal(clocks[rival], clocks[best]) for rival in rivals) else None


def _split_words(path: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", path.lower()))


def keep_step(clocks: Collection[Ints]) -> bool:
    """Whether each row of these clocks is nearest to the same row of the others, as when one loop writes them all."""
    count = min(map(len, clocks), default=0)
    for one, other in pairwise(times[:count] for times in clocks):
        offsets = np.abs(other - one - (other[0] - one[0] if _lie_apart(one, other) else 0))
        if 2 * max(np.quantile(offsets, 0.95), offsets[-1]) > np.median(np.diff(one)):
            return False
    return True


def overlap(clocks: Collection[Ints]) -> bool:
    """Whether these times are of one clock, so that they show which rows belong together."""
    return not any(_lie_apart(one, other) for one, other in pairwise(clocks))


def read_video_times(column: Column, others: Collection[Ints], align: str) -> Ints | None:
    """A video's own times, if it starts or ends with the others as `align` says, or else they all count from then."""
    if not isinstance(column, FramesColumn) or not others:
        return None
    times: Ints = np.rint(listed_times(column.video) * _SECOND).astype(np.int64)
    if align != "exact":
        return _shift(times, max(others, key=np.ptp), align)
    slack = max(_SLACK * (times[-1] - times[0]), 2 * np.diff(times).max(initial=0))
    return times if all(np.abs(other[[0, -1]] - times[[0, -1]]).max() <= slack for other in others) else None


def share_clock(streams: Mapping[str, Ints], align: str, location: str) -> dict[str, Ints]:
    """Put the streams on the clock of the longest. One that has no moment in common with it needs `align`."""
    name_of_longest, longest = max(streams.items(), key=lambda stream: np.ptp(stream[1]))
    shared = {}
    for name, times in streams.items():
        has_other_unit = 500 * np.ptp(times) < np.ptp(longest)
        if (has_other_unit and len(times) > 16) or (_lie_apart(times, longest) and align == "exact"):
            cure = 'If they start or end together, pass align="start" or "end"'
            raise DataError(
                f'{location}: the times of "{name}" run from {_show(times)} and those of "{name_of_longest}" from '
                f"{_show(longest)}, so they are of different clocks. "
                f"{'Name the unit of each, as in time_us' if has_other_unit else cure}; or leave one out with keys=."
            )
        shared[name] = _shift(times, longest, align) if _lie_apart(times, longest) else times
    moments = np.sort(next(iter(shared.values())))  # a camera's, if there is one
    for name, times in shared.items():
        match = match_times(moments, times, "nearest", _SAME_MOMENT)
        shared[name] = np.where(match.found, moments[match.rows], times)
    return shared


def _lie_apart(one: Ints, other: Ints) -> bool:
    return bool(one.max() < other.min() or one.min() > other.max())


def _shift(times: Ints, to: Ints, align: str) -> Ints:
    end = 0 if align == "start" else -1
    return np.asarray(times - times[end] + to[end])


def _show(times: Sequence[int] | Array) -> str:
    return f"{times[0] / _SECOND:.3f} to {times[-1] / _SECOND:.3f} s"
