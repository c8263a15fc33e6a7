"""Finding a lost picture that a final row would hide, by comparing a stream with the same one in other episodes."""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations
from statistics import mode
from typing import NamedTuple

import numpy as np

from episodepipes.extending import DataError

_CURE = 'If rows belong together as they come, pass align="start"; to skip such episodes, pass max_errors=.'


class Habit(NamedTuple):
    """How a key's rows lie beside the steps of an episode."""

    extra: int
    """The rows beyond the steps, which is 1 with a final row."""
    first: int | None = None
    """The number of its first file, if it has a numbered one for each row."""
    stride: int = 0
    """From each of those numbers to the next, or 0 if that varies."""

    @classmethod
    def of(cls, extra: int, numbers: Sequence[int]) -> "Habit":
        strides = set(np.diff(numbers).tolist())
        return cls(extra, numbers[0] if numbers else None, strides.pop() if len(strides) == 1 else 0)


def find_usual(episodes: Sequence[Mapping[str, Habit]]) -> dict[str, Habit]:
    """The habit of each key that several episodes have. Files get lost more often than they get added."""
    usual = {}
    for key in dict.fromkeys(key for habits in episodes for key in habits):
        seen = [habits[key] for habits in episodes if key in habits]
        extras = sorted((one.extra for one in seen), reverse=True)
        extra = mode(extras) if seen[0].first is None else extras[0]
        if len(seen) > 1:
            usual[key] = mode(sorted((one for one in seen if one.extra == extra), key=lambda one: one.first or 0))
    return usual


def refuse_late_start(
    location: str,
    numbers: Mapping[str, Sequence[int]],
    own: Mapping[str, Habit],
    usual: Mapping[str, Habit],
    cameras: Collection[str],
) -> None:
    """Refuse a key that starts later by just the files that it lacks, beside other episodes or another key."""
    for key in filter(usual.__contains__, numbers):
        lacking, (_, first, stride) = usual[key].extra - own[key].extra, usual[key]
        if lacking > 0 and first is not None and numbers[key][0] == first + lacking * stride != first:
            raise _describe_late(location, key, numbers[key][0], f"in other episodes at {first}")
    for key, other in permutations(numbers, 2):
        starts_late = numbers[key][0] > numbers[other][0] and numbers[key] == numbers[other][-len(numbers[key]) :]
        if starts_late and key in cameras and own[key] != usual.get(key):
            raise _describe_late(location, key, numbers[key][0], f'those of "{other}" at {numbers[other][0]}')


def refuse_unusual(
    location: str, own: Mapping[str, Habit], usual: Mapping[str, Habit], fragile: Collection[str]
) -> None:
    """Refuse rows that fit only because a final row is optional. `fragile` are the keys that can lose a row unseen."""
    changes = {key: own[key].extra - usual[key].extra for key in own if key in usual}
    of_arrays = {change for key, change in changes.items() if key not in fragile}  # as the recorder meant them
    numbered = [key for key in changes if None not in (own[key].first, usual[key].first)]
    in_place = [key for key in numbered if own[key].first == usual[key].first]
    if in_place and (moved := next((key for key in numbered if key not in in_place), None)):
        raise DataError(
            f'{location}: the files of "{moved}" start at number {own[moved].first}, and in other episodes at '
            f'{usual[moved].first}, while those of "{in_place[0]}" start as usual. So one may be lost, which would '
            f"shift all the rest. {_CURE}"
        )
    for key, change in changes.items():
        is_whole = key in in_place and own[key].stride == usual[key].stride != 0
        if change and change not in of_arrays and not is_whole:
            problem = (
                "has a final row, which other episodes lack"
                if change > 0
                else "lacks the final row that other episodes have"
            )
            raise DataError(
                f'{location}: "{key}" {problem}. So a row may be lost at the start or in the middle, which would shift '
                f"all later ones. {_CURE}"
            )


def _describe_late(location: str, key: str, first: int, others: str) -> DataError:
    return DataError(
        f'{location}: the files of "{key}" start at number {first}, and {others}. So its first seems to be lost, which '
        f'would shift all the rest. If the streams end together with no final row, pass align="end". {_CURE}'
    )
