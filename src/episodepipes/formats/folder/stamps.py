"""Times in the names of files."""

import re
from calendar import timegm
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from episodepipes.formats.folder.names import DATE, DEVICE, stem_of

_STAMP = re.compile(
    rf"(?<!\d)(?:(?P<date>{DATE})|(?P<count>[1-9]\d{{10,18}})(?![.]?\d)|(?P<seconds>[1-9]\d{{9,18}}|\d+(?=\.\d)))"
    r"(?(count)|(?:(?P<mark>[._-]?)(?P<fraction>\d+))?)"
)
"""A date and its time; a count since 1970, in any unit; or seconds with a point."""
_FRACTIONS = (3, 6, 9)  # digits


def group_stamped(names: Iterable[str]) -> dict[str, dict[str, float]]:
    """The runs of names that each have their time, by the words that they share. Each is in the order of time.

    >>> group_stamped(["cam0_1_1700000000250.png", "cam0_0_1700000000125.png", "7.png"])
    {'cam0': {'cam0_0_1700000000125.png': 1700000000125, 'cam0_1_1700000000250.png': 1700000000250}}
    """
    found = {name: stamp for name in names if (stamp := _find_stamp(stem_of(name)))}
    rests = {name: stamp.string[: stamp.start()] + stamp.string[stamp.end() :] for name, stamp in found.items()}
    counts = Counter(rests.values())
    groups: dict[str, list[str]] = defaultdict(list)
    for name, rest in rests.items():
        groups[(rest if counts[rest] > 1 else _drop_counter(rest)).strip("_-. ")].append(name)
    runs = {word: (own, _read_stamps([found[name] for name in own])) for word, own in groups.items()}
    return {
        word: dict(sorted(zip(own, times, strict=True), key=lambda pair: pair[1]))
        for word, (own, times) in runs.items()
        if len(set(times)) > max(len(own) / 2, 1)  # or else it is the time of the whole recording
    }


def _find_stamp(stem: str) -> re.Match[str] | None:
    device = DEVICE.match(stem)  # "cam1.0002" has no 1.0002 seconds
    return _STAMP.search(stem, device.end() if device and len(device[0]) - len(device[1]) < 3 else 0)


def _drop_counter(rest: str) -> str:
    """Take out the last number that is not a device's."""
    numbers = [found for found in re.finditer(rf"{DEVICE.pattern}|[_-]?\d+", rest, re.IGNORECASE) if not found[1]]
    return rest[: numbers[-1].start()] + rest[numbers[-1].end() :] if numbers else rest


def _read_stamps(stamps: Sequence[re.Match[str]]) -> Sequence[float]:
    """Give no times if the digits after the seconds are no fraction, but count frames or cameras."""
    wholes = [
        timegm(tuple(map(int, one.groups()[1:7]))) if one["date"] else int(one["count"] or one["seconds"])
        for one in stamps
    ]
    fractions = [one["fraction"] or "" for one in stamps]
    if not (width := max(map(len, fractions))):
        return wholes
    has_point = any(one["mark"] == "." for one in stamps)
    # ROS's nanoseconds are often printed without their leading zeros. A float since 1970 never has nine decimals.
    if not has_point or (width == _FRACTIONS[-1] and wholes[0] > 10**9):
        fractions = [digits.zfill(width) for digits in fractions]
    only_rises = all(before[1] < after[1] for before, after in pairwise(sorted(zip(wholes, fractions, strict=True))))
    if not has_point and (only_rises or width not in _FRACTIONS):
        return []
    return [float(f"{whole}.{digits}") for whole, digits in zip(wholes, fractions, strict=True)]
