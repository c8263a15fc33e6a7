"""Finding the times of each of an episode's streams."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from episodepipes.extending import Array, Column, DataError, Ints
from episodepipes.formats.folder.names import names_times, tell_kind
from episodepipes.formats.folder.parts import Entry
from episodepipes.formats.video.columns import FramesColumn
from episodepipes.formats.video.times import listed_times

_UNITS = {"s|secs?|seconds": 10**9, "ms|msec|millis": 10**6, "us|usec|micros": 10**3, "ns|nsec|nanos": 1}
_SECOND = 10**9
_SINCE_1970 = range(10**18, 4 * 10**18)  # the years 2001 to 2096
_SLACK = 0.1  # of a video's length, by which a log that shares its clock may start or end apart from it


def is_times(entry: Entry) -> bool:
    return entry.rows > 1 and (names_times(entry.key.rpartition("/")[2]) or tell_kind(entry.part) == "times")


def read_times(entry: Entry) -> Ints | None:
    """An entry as nanoseconds, or None if it is no clock: it is not one rising number a row, or it counts steps."""
    column = entry.array.column(per_step=True)
    if column.step_shape not in ((), (1,)) or column.dtype.kind not in "iufM":
        return None
    if (values := column[:].reshape(-1)).dtype.kind == "M":
        return np.asarray(values.astype("datetime64[ns]"), np.int64)
    waits = np.diff(values.astype(np.float64))
    if not np.isfinite(waits).all() or (waits < 0).mean() > 0.02 or (waits > 0).mean() <= 0.5:
        return None
    if (waits == 1).all() and values[0] <= 1:
        return None
    whole, unit = values // 1, _find_unit(entry.key, float(values[0]), float(np.median(waits)))
    times: Ints = whole.astype(np.int64) * unit + np.rint((values - whole) * float(unit)).astype(np.int64)
    return times


def _find_unit(key: str, first: float, wait: float) -> int:
    """The unit that the key names; or that makes it a date; or else the largest that gives over a row a second."""
    named = (unit for words, unit in _UNITS.items() if re.search(rf"[\W_]({words})\W?$", key, re.IGNORECASE))
    dates = (unit for unit in _UNITS.values() if int(first * unit) in _SINCE_1970 and wait * unit < 100 * _SECOND)
    return next(iter([*named, *dates, *(unit for unit in _UNITS.values() if wait * unit < _SECOND), 1]))


def find_clock(entry: Entry, clocks: Mapping[Entry, Ints]) -> Entry | None:
    """The times that have a row for each of an entry's: those in its own part, and of those the most alike in name."""

    def rank(clock: Entry) -> tuple[bool, int, int]:
        words, others = _split_words(entry.path), _split_words(clock.path)
        return clock.part == entry.part, len(words & others), -len(others - words)

    if not (fitting := [clock for clock in clocks if clock.rows == entry.rows]):
        return None
    best = max(fitting, key=rank)
    rivals = (clock for clock in fitting if rank(clock)[:2] == rank(best)[:2] and clock.part != best.part)
    return best if all(np.array_equal(clocks[rival], clocks[best]) for rival in rivals) else None


def _split_words(path: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", path.lower()))


def read_video_times(column: Column, others: Iterable[Ints]) -> Ints | None:
    """A video's own times, if the others start and end with it. That shows that they too count from its start."""
    if not isinstance(column, FramesColumn):
        return None
    times: Ints = np.rint(listed_times(column.video) * _SECOND).astype(np.int64)
    slack = max(_SLACK * (times[-1] - times[0]), 2 * np.diff(times).max(initial=0))
    ends = [max(abs(other[0] - times[0]), abs(other[-1] - times[-1])) for other in others]
    return times if ends and max(ends) <= slack else None


def refuse_apart(streams: Mapping[str, Array], location: str) -> None:
    """Refuse streams that have no moment in common with the longest, as their clocks must differ."""
    longest = max(streams, key=lambda name: np.ptp(streams[name]))
    start, end = streams[longest].min(), streams[longest].max()
    for name, times in streams.items():
        if times.max() < start or times.min() > end or (len(times) > 16 and 500 * np.ptp(times) < end - start):
            raise DataError(
                f'{location}: the times of "{name}" run from {_show(times)} and those of "{longest}" from '
                f"{_show(streams[longest])}, so they are of different clocks. If rows belong together as they come, "
                'pass align="start" or "end"; or leave one out with keys=.'
            )


def _show(times: Sequence[int] | Array) -> str:
    return f"{times[0] / _SECOND:.3f} to {times[-1] / _SECOND:.3f} s"
