"""Times in the names of files."""

import re
from calendar import timegm
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from episodepipes.extending import natural
from episodepipes.formats.folder.names import DATE, DEVICE, stem_of

_STAMP = re.compile(
    rf"(?<!\d)(?:(?P<date>{DATE})|(?P<count>[1-9]\d{{10,18}})(?![.]?\d)|(?P<seconds>[1-9]\d{{9,18}}|\d+(?=\.\d)))"
    r"(?(count)|(?:(?P<mark>[._-]?)(?P<fraction>\d+))?)"
)
"""A date and its time; a count since 1970, in any unit; or seconds with a point."""
_FRACTIONS = (3, 6, 9)  # digits
_FEW_CAMERAS = 3  # up to which a number after the seconds may be a camera's, and no counter


class Stamped(NamedTuple):
    """Names in the order of time. They have no `times` if they give only whole seconds, and a counter."""

    names: list[str]
    times: list[float]


def group_stamped(names: Iterable[str]) -> dict[str, Stamped]:
    """The runs of names that each have their time, by the words that they share.

    >>> group_stamped(["cam0_1700000000.5.png", "cam0_1700000000.25.png", "7.png"])["cam0"].times
    [1700000000.25, 1700000000.5]
    """
    choices = {name: stamps for name in names if (stamps := _find_stamps(stem_of(name)))}
    uses = Counter(stamp[0] for stamps in choices.values() for stamp in stamps)
    found = {name: min(stamps, key=lambda stamp: uses[stamp[0]]) for name, stamps in choices.items()}
    rests = {name: stamp.string[: stamp.start()] + stamp.string[stamp.end() :] for name, stamp in found.items()}
    counts = Counter(rests.values())
    groups: dict[str, list[str]] = defaultdict(list)
    for name, rest in rests.items():
        if not uses[found[name][0]] > counts[rest] > 1:  # as a camera's serial number is
            groups[(rest if counts[rest] > 1 else _drop_counter(rest)).strip("_-. ")].append(name)
    runs = {}
    for word, own in groups.items():
        wholes, times = _read_stamps([found[name] for name in own])
        if len(set(times)) > max(len(own) / 2, 1):
            runs[word] = Stamped([name for _, name in sorted(zip(times, own, strict=True))], sorted(times))
        elif len(set(wholes)) > 1 and len(own) > _FEW_CAMERAS * len(set(wholes)):
            runs[word] = Stamped(sorted(own, key=natural), [])
    return runs


def _find_stamps(stem: str) -> list[re.Match[str]]:
    device = DEVICE.match(stem)  # "cam1.0002" has no 1.0002 seconds
    return list(_STAMP.finditer(stem, device.end() if device and len(device[0]) - len(device[1]) < 3 else 0))


def _drop_counter(rest: str) -> str:
    """Take out the last number that is not a device's."""
    numbers = [found for found in re.finditer(rf"{DEVICE.pattern}|[_-]?\d+", rest, re.IGNORECASE) if not found[1]]
    return rest[: numbers[-1].start()] + rest[numbers[-1].end() :] if numbers else rest


def _read_stamps(stamps: Sequence[re.Match[str]]) -> tuple[list[int], Sequence[float]]:
    """Give the whole numbers, and the times. There are none if the digits after the seconds are no fraction."""
    wholes = [
        timegm(tuple(map(int, one.groups()[1:7]))) if one["date"] else int(one["count"] or one["seconds"])
        for one in stamps
    ]
    fractions = [one["fraction"] or "" for one in stamps]
    if not (width := max(map(len, fractions))):
        return wholes, wholes
    has_point = any(one["mark"] == "." for one in stamps)
    # ROS's nanoseconds are often printed without their leading zeros. A float since 1970 never has nine decimals.
    if not has_point or (width == _FRACTIONS[-1] and wholes[0] > 10**9):
        fractions = [digits.zfill(width) for digits in fractions]
    only_rises = all(before[1] < after[1] for before, after in pairwise(sorted(zip(wholes, fractions, strict=True))))
    counts_on = len(set(wholes)) == 1 and max(int(digits or 0) for digits in fractions) <= len(stamps)  # "take2.17"
    if counts_on or (not has_point and (only_rises or width not in _FRACTIONS)):
        return wholes, []
    return wholes, [float(f"{whole}.{digits}") for whole, digits in zip(wholes, fractions, strict=True)]
