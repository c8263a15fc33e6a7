"""JSON and JSON lines."""

import io
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import mode
from typing import Any

from episodepipes.extending import DataError, flattened, quoted
from episodepipes.formats.common.named_arrays import without_notes
from episodepipes.formats.tables.table import Table

LONGEST_NOTE = 16
"""The most items in a list that may be a note beside the steps, as a camera's matrix or its name is."""


class UnevenListsError(DataError):
    """A JSON object is sound, but its lists are not the columns of one table."""


class JsonTable(Table):
    """Nested keys are joined with "/". A row that is not an object is the column "value"."""

    def __init__(self, rows: list[Any], where: Callable[[int], str], meta: dict[str, Any] | None = None) -> None:
        self._rows, self._where, self.meta = rows, where, meta or {}
        self.length = len(rows)

    @cached_property
    def _flat(self) -> list[dict[str, Any]]:
        return [dict(flattened(row)) if isinstance(row, dict) else {"value": row} for row in self._rows]

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return list(dict.fromkeys(name for row in self._flat for name in row))

    def name_parts(self, header: Sequence[str]) -> "JsonTable":
        """The table in which each row that is a list has these names for its parts."""
        rows = list(self._rows)
        for number, row in enumerate(rows):
            if isinstance(row, list):
                if len(row) != len(header):
                    raise DataError(f"{self.where(number)} has {len(row)} values, but header= names {len(header)}")
                rows[number] = dict(zip(header, row, strict=True))
        return JsonTable(rows, self._where, dict(self.meta))

    def cells(self, name: str) -> list[Any]:
        return [row.get(name) for row in self._flat]

    def records(self) -> list[Any]:
        return self._rows

    def where(self, row: int) -> str:
        return self._where(row)


def from_json(text: str) -> JsonTable:
    """A list of rows, an object keyed by step, or an object of equally long lists. Other entries are meta."""
    value = _parse_json(text, 1)
    if isinstance(value, list):
        return JsonTable(value, "item {}".format)
    if not isinstance(value, dict):
        raise DataError("it holds one value, where a table is a list, or an object keyed by step")
    steps = sorted((key for key in value if key.isascii() and key.isdigit() and len(key) < 19), key=int)
    if not steps:
        return _from_lists(value)
    for count, key in enumerate(steps):
        if int(key) != int(steps[0]) + count:
            raise DataError(f'step "{key}" follows step "{steps[count - 1]}"; steps must count up by one')
    return JsonTable([value.pop(key) for key in steps], lambda row: f'step "{steps[row]}"', value)


def _from_lists(value: dict[str, Any]) -> JsonTable:
    inner = [list(column) if isinstance(column, dict) else None for column in value.values()]
    if inner and inner[0] and all(map(str.isdecimal, inner[0])) and inner.count(inner[0]) == len(inner):  # pandas
        value = {name: list(column.values()) for name, column in value.items()}
    entries = dict(flattened(value))
    lengths = {name: len(entry) for name, entry in entries.items() if isinstance(entry, list)}
    lengths = without_notes(_without_labels(lengths, entries), LONGEST_NOTE)
    if value and not lengths:
        raise UnevenListsError(
            f"its keys ({quoted(value, 5)}) are not step numbers, and name no lists, so it is not a table"
        )
    if len(set(lengths.values())) > 1:
        shortest, longest = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        raise UnevenListsError(
            f'"{shortest}" has {lengths[shortest]} items but "{longest}" has {lengths[longest]}, so it is not a table; '
            'for a final row or several rates, use open_dataset(url, layout="folder", episodes="*")'
        )
    lists = {name: entries.pop(name) for name in lengths}
    rows = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return JsonTable(rows, "item {}".format, entries)


def _without_labels(lengths: dict[str, int], entries: dict[str, Any]) -> dict[str, int]:
    """Leave out the short lists of text, such as the joints' names, that are as long as no list of numbers."""
    counts = {count for name, count in lengths.items() if count > LONGEST_NOTE or {*map(type, entries[name])} != {str}}
    return {name: count for name, count in lengths.items() if count in counts} or lengths


def from_json_lines(text: str) -> JsonTable:
    if re.match(r"\s*\[[ \t]*[\r\n]", text):  # an indented list, which no line of JSON starts like
        return from_json(text)
    lines = {number: line for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()}
    numbers = list(lines)
    return JsonTable(
        [_parse_json(line.rstrip(), number) for number, line in lines.items()], lambda row: f"line {numbers[row]}"
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        key = mode(key for key, _ in pairs)
        raise DataError(f'an object has the key "{key}" twice, and one of its values would be lost')
    return entries


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        hint = '; if each line is one record, pass format="jsonl"' if error.msg == "Extra data" else ""
        cause = "it ends early, so the file is cut short" if error.pos >= len(text.rstrip()) else error.msg
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise DataError(f"malformed JSON at {where}: {cause}{hint}") from error
    except DataError:
        raise
    except ValueError as error:  # a number of thousands of digits
        raise DataError(f"malformed JSON: {error}") from error
