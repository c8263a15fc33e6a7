"""What a command gives."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from episodepipes.base.errors import printable


class Result(NamedTuple):
    """A command's findings as data and as text, and its exit status."""

    data: dict[str, Any]
    lines: list[str]
    status: int = 0


def size_text(size: float) -> str:
    """A number of bytes, such as "1.5 MB"."""
    power = min(len(str(int(size))) - 1, 12) // 3
    return f"{size / 1000**power:.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """The lines of a table, with its columns aligned."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
