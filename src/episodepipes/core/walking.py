"""Going through a whole column in bounded memory."""

from collections.abc import Iterator

from episodepipes.core.arrays import Array
from episodepipes.core.column import Column

_PART = 16 * 2**20  # bytes


def part_length(column: Column) -> int:
    return max(_PART // max(column._layout_().nbytes, 1), 1)


def parts_of(column: Column, length: int) -> Iterator[tuple[int, Array]]:
    """The first `length` steps, some at a time, each part with the number of its first."""
    some = part_length(column) if length else 1
    for first in range(0, length, some):
        yield first, column[first : min(first + some, length)]
