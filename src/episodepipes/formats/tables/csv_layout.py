"""Where the header and the rows of a CSV file are."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from episodepipes.extending import DataError, quoted

WORDS: dict[str, Any] = {"true": True, "false": False, **dict.fromkeys(["", "na", "n/a", "#n/a", "null"])}
WORDS |= {sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")}
"""What stands for a value among numbers, in any case of letters."""

_SAMPLE = 200  # rows from which the delimiter and the width are told
_STARTS_WITH_NUMBER = re.compile(r"\s*[-+]?(\.?[0-9]|nan\b|inf\b)")
_DELIMITERS = "\t;|,"
_NUMERIC = re.compile(r"[-+]?[0-9.,]*[0-9][0-9.,]*([eE][-+]?[0-9]+)?")


class CsvRow(NamedTuple):
    line: int
    cells: list[str]
    """Stripped, and without the empty ones at the end."""
    width: int
    """The number of cells, with those empty ones."""


def blank_comments(text: str, header: object) -> list[str]:
    """The lines, with those at the top that start with "#" blank, but for one that is the header.

    That is the last if numbers follow it, as `np.savetxt` writes, or if it has as many values as the next line.
    """
    lines = io.StringIO(text, newline="").readlines()
    for place, line in enumerate(lines):
        if line.strip() and not line.startswith("#"):
            break
        following = next(filter(str.strip, islice(lines, place + 1, None)), "") if line.strip() else ""
        as_wide = not following.startswith("#") and any(line.count(d) == following.count(d) > 0 for d in _DELIMITERS)
        kept = place + 1 == header if header is not None else as_wide or _STARTS_WITH_NUMBER.match(following)
        lines[place] = line[1:].lstrip(" ") if kept else "\n"
    return lines


def parse_rows(lines: list[str], delimiter: str) -> Iterator[CsvRow]:
    """Give all rows that are not blank."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            while cells and not cells[-1]:
                cells.pop()
            if cells or lines[line - 1].strip() == '""':  # which is how one column says that a value is missing
                yield CsvRow(line, cells, len(raw))
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"line {line} is not well-formed CSV ({error}); look for a stray quote") from error


def find_delimiter(lines: list[str]) -> str:
    """Find the delimiter that gives most numbers, and the evenest rows. A comma, as a decimal mark too, loses a tie."""

    def score(delimiter: str) -> tuple[bool, float, int]:
        sample: list[CsvRow] = []
        try:
            sample += islice(parse_rows(lines, delimiter), _SAMPLE)
        except DataError:
            sample = sample if delimiter == "," else []
        width = _usual_width(sample)
        even = [row.cells for row in sample if len(row.cells) == width]
        numbers = sum(bool(_NUMERIC.fullmatch(cell)) for cell in even[-1]) if even else 0
        return width > 1, numbers / max(width, 1), len(even)

    best = max(_DELIMITERS, key=score)
    if score(best)[0]:
        return best
    several, numbers, _ = score(" ")
    return " " if several and numbers == 1 else ","


def _usual_width(sample: Sequence[CsvRow]) -> int:
    """The commonest number of cells in a row, and of equally common ones the greatest."""
    counts = Counter(len(row.cells) for row in sample if row.cells)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def split_header(found: list[CsvRow], header: int | Sequence[str] | None) -> tuple[list[str], list[CsvRow]]:
    """The columns' names and the rows of data. Rows above the header, being narrower than the table, are its title."""
    if isinstance(header, Sequence):
        return _check_rows(list(header), found)
    if header is not None:
        below = [row for row in found if row.line >= header]
        if not below or below[0].line != header:
            raise DataError(f"header={header}, but that line is blank or past the end")
        return _check_rows(below[0].cells, below[1:])
    if not found:
        raise DataError("the file holds no header and no rows")
    width = _usual_width(found[:_SAMPLE])
    place = next(place for place, row in enumerate(found) if len(row.cells) >= width)
    while _is_title(found, place):
        place += 1
    for row in found[: place + 1]:
        filled = [cell for cell in row.cells if cell]
        numbers = [cell for cell in filled if _NUMERIC.fullmatch(cell)]
        if numbers and (row is found[place] or len(numbers) == len(filled) > 1):
            raise DataError(
                f"line {row.line} holds numbers ({quoted(numbers, 3)}) where the header should be; pass header= the "
                "names of the columns, or the number of the line that has them"
            )
    if _words_above_numbers(found, place + 1):
        raise DataError(
            f"line {found[place].line} and line {found[place + 1].line} both look like a header; pass header= the "
            "number of the one that is, and delete a line of units"
        )
    return _check_rows(found[place].cells, found[place + 1 :])


def _is_title(found: list[CsvRow], place: int) -> bool:
    """A row as wide as the table is still a title if a blank line parts it from a row of words above numbers."""
    return _words_above_numbers(found, place + 1) and found[place + 1].line > found[place].line + 1


def _words_above_numbers(found: list[CsvRow], place: int) -> bool:
    if len(found) < place + 2 or any(map(_NUMERIC.fullmatch, words := found[place].cells)):
        return False
    pairs = zip(words, found[place + 1].cells, strict=False)
    return any(word.lower() not in (*WORDS, "none") and _NUMERIC.fullmatch(cell) for word, cell in pairs)


def _check_rows(names: list[str], data: list[CsvRow]) -> tuple[list[str], list[CsvRow]]:
    for row in data:
        if len(row.cells) > len(names):
            raise DataError(
                f"line {row.line} has {len(row.cells)} values, but the header names {len(names)} columns "
                f"({quoted(names, 5)}); if the header or the delimiter is mistaken, pass header= or delimiter="
            )
        if row.cells == names:
            raise DataError(f"line {row.line} repeats the header; if a second log starts there, split the file")
    return names, data
