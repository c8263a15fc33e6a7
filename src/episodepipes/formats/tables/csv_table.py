"""CSV, as loggers and spreadsheets write it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from episodepipes.extending import Array, DataError
from episodepipes.formats.tables.csv_layout import WORDS, blank_comments, find_delimiter, parse_rows, split_header
from episodepipes.formats.tables.table import EXACT, Table, objects

_PLAIN = re.compile(r"[-+0-9.eE]*")
_WHOLE = re.compile(r"[-+]?[0-9]{1,100}")
_EITHER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # a fraction, or thousands


def _number(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}\xa0\u202f'][0-9]{{3}})+)"
    return re.compile(rf"[-+]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?")


_NUMBERS = {".": _number(".", ","), ",": _number(",", ".")}


def _find_mark(cell: str) -> str:
    """The decimal mark in the cell, if it is a number that has one."""
    return next((mark for mark, number in _NUMBERS.items() if mark in cell and number.fullmatch(cell)), "")


class CsvTable(Table):
    def __init__(
        self, text: str, delimiter: str | None, decimal: str | None, header: int | Sequence[str] | None
    ) -> None:
        lines = blank_comments(text, header)
        self._delimiter = delimiter or find_delimiter(lines)
        self._given_decimal = decimal
        names, self._rows = split_header(list(parse_rows(lines, self._delimiter)), header)
        self._header, self._places = names, {}
        for place, name in enumerate(names):
            if name or any(self._raw(place)):
                self._places[name or ("index" if place == 0 else f"column_{place + 1}")] = place
        self._repeated = {name for name, count in Counter(names).items() if count > 1}
        self.names, self.length = list(self._places), len(self._rows)

    def refuse_short_rows(self, gaps_allowed: bool) -> None:
        """A row that is too short may lack any of its values, not just the last. Only remarks are left off so."""
        short = [row for row in self._rows if row.width < len(self._header)]
        if not short:
            return
        lacking = range(min(row.width for row in short), len(self._header))
        if len(short) < len(self._rows) and (gaps_allowed or all(map(self._holds_remarks, lacking))):
            return
        raise DataError(
            f"line {short[0].line} has {short[0].width} values, but the header names {len(self._header)} columns "
            f"({len(short)} of {len(self._rows)} rows are short), so values may stand under the wrong names; "
            "correct the header, or pass short_rows=True if it is always the last values that are left off"
        )

    def _holds_remarks(self, place: int) -> bool:
        return any(isinstance(self._value(cell), str) for cell in self._raw(place))

    def _raw(self, place: int) -> list[str]:
        return [cells[place] if place < len(cells) else "" for _, cells, _ in self._rows]

    def _column(self, name: str) -> list[str]:
        if name in self._repeated:
            raise DataError(f'two columns are named "{name}"; rename one, or leave it out of columns=')
        return self._raw(self._places[name])

    def where(self, row: int) -> str:
        return f"line {self._rows[row].line}"

    def text(self, name: str) -> Array:
        return objects(self._column(name))

    def array(self, name: str, missing: float | None) -> Array:
        raw = self._column(name)
        if raw and not any(raw) and missing is None:  # a column of remarks, in a log that has none
            return objects(raw)
        if _PLAIN.fullmatch(joined := "".join(raw)) and ("." not in joined or self._decimal == "."):
            with suppress(ValueError):
                if not (np.abs(numbers := np.array(raw, np.float64)) >= EXACT).any():
                    return numbers
        return super().array(name, missing)

    def cells(self, name: str) -> list[Any]:
        raw = self._column(name)
        values = list(map(self._value, raw))
        for row, value in enumerate(values):
            if isinstance(value, str) and _find_mark(value):
                raise DataError(
                    f'{self.where(row)} has "{value}" for "{name}", but the decimal mark is "{self._decimal}"; '
                    f'pass decimal=, or dtypes={{"{name}": str}} to read the column as text'
                )
        return values

    def records(self) -> list[Any]:
        columns = []
        for name in self.names:
            values = list(map(self._value, self._column(name)))
            columns.append(self._column(name) if str in map(type, values) else values)
        return [dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _value(self, cell: str) -> Any:
        if _WHOLE.fullmatch(cell):
            return int(cell)
        if (word := cell.lower()) in WORDS or cell == "None":  # "none" is an ordinary word
            return WORDS.get(word)
        if cell.startswith("[") and cell.endswith("]"):  # a list or an array, as pandas writes them
            with suppress(ValueError):
                return [float(item) for item in cell[1:-1].replace(",", " ").split()]
            with suppress(ValueError):
                return json.loads(cell.replace("True", "true").replace("False", "false"))
        number = cell.replace("\u2212", "-")
        if any(pattern.fullmatch(number) for pattern in _NUMBERS.values()) and _NUMBERS[self._decimal].fullmatch(
            number
        ):
            return float(re.sub(rf"[^-+0-9eE{self._decimal}]", "", number).replace(",", "."))
        return cell

    @cached_property
    def _decimal(self) -> str:
        """Among semicolons, the mark of the first number that reads only one way. Elsewhere any point decides."""
        if self._given_decimal:
            return self._given_decimal
        doubt, comma = None, False
        for line, cells, _ in self._rows:
            for cell in cells:
                if not (marks := _find_mark(cell)):
                    continue
                if _EITHER.fullmatch(cell) and ("," in cell or self._delimiter == ";"):
                    doubt = doubt or (line, cell)
                elif marks == "." or self._delimiter == ";":
                    return marks
                else:
                    comma = True
        if comma:
            return ","
        if doubt:
            raise DataError(
                f'"{doubt[1]}" on line {doubt[0]} could be a fraction or thousands; pass decimal="." or ","'
            )
        return "."
