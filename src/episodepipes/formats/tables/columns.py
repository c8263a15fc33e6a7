"""A table's cells, as lazy columns. Only their layouts are kept when a file is opened."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Layout, layout_of
from episodepipes.core.column import Needs
from episodepipes.core.errors import DataError
from episodepipes.core.job import once_a_job
from episodepipes.formats.tables.table import Table, objects
from episodepipes.formats.whole import parsing
from episodepipes.storage.blocks import FoundLayout
from episodepipes.storage.file import File

_PARSED = 8  # about how much larger Python's objects are than their text


@dataclass(frozen=True)
class Choice:
    """One key's source: a column of the table, or several side by side."""

    names: str | tuple[str, ...]
    dtype: np.dtype[Any] | None
    missing: float | None

    def array(self, table: Table) -> Array:
        if isinstance(self.names, str):
            return self._one(table, self.names)
        parts = [self._one(table, name) for name in self.names]
        for name, part in zip(self.names, parts, strict=True):
            if part.dtype.hasobject and self.dtype is None:
                raise DataError(f'"{name}" holds {part[0]!r}, not numbers, so it cannot be part of a vector')
        return np.concatenate([part.reshape(len(part), int(np.prod(part.shape[1:]))) for part in parts], axis=1)

    def _one(self, table: Table, name: str) -> Array:
        if self.dtype is not None and self.dtype.kind in "OU":
            return table.text(name)
        values = table.array(name, self.missing)
        if self.dtype is None:
            return values
        if values.dtype.hasobject:
            values = np.array([self._number(table, name, row, cell) for row, cell in enumerate(values)])
        with np.errstate(all="ignore"):
            cast = values.astype(self.dtype)
        changed = np.isinf(cast) != np.isinf(values) if self.dtype.kind == "f" else cast != values
        if changed.any():
            row = int(np.argwhere(changed)[0, 0])
            raise DataError(f'{table.where(row)} has {values[row]} for "{name}", which {self.dtype} cannot hold')
        return cast

    def _number(self, table: Table, name: str, row: int, cell: Any) -> float:
        """JSON may hold its numbers as text."""
        try:
            return int(cell) if isinstance(cell, str) and cell.isdecimal() else float(cell)
        except (TypeError, ValueError):
            raise DataError(f'{table.where(row)} has {cell!r} for "{name}", which is not {self.dtype}') from None


@dataclass(frozen=True, eq=False)
class Source:
    """A file, and what is wanted of it."""

    file: File
    parse: Callable[[File], Table]
    choices: Mapping[str, Choice]
    columnar: bool
    """Whether one column can be read without the others."""
    token: str

    def array(self, key: str) -> Array:
        with parsing(self.file):
            if self.columnar:
                return self.choices[key].array(self.parse(self.file))
            return once_a_job(self, lambda: self.arrays(self.parse(self.file)))[key]

    def arrays(self, table: Table) -> dict[str, Array]:
        return {key: choice.array(table) for key, choice in self.choices.items()}


class TableColumn(FoundLayout):
    def __init__(self, source: Source, key: str, length: int, values: Array | None) -> None:
        self._source, self._name, self._length_ = source, key, length
        self._found = None if values is None else layout_of(values)
        self._key_ = f"{source.token}\0{source.file._stamp}\0{key}"

    def _needs_(self, start: int, stop: int) -> Needs:
        source, names = self._source, self._source.choices[self._name].names
        if not (source.columnar and source.file._distant):
            return source.file._spans(0, source.file.size), True
        table = once_a_job(("table", source), lambda: source.parse(source.file))
        return table.spans([names] if isinstance(names, str) else names), True

    def _decode(self) -> Array:
        return self._source.array(self._name)

    def _objects_size(self) -> int:
        return self._source.file.size


def _just_parsed() -> dict[Source, Table]:
    return once_a_job("tables", dict)


class RecordsColumn(FoundLayout):
    def __init__(self, source: Source, table: Table) -> None:
        self._source, self._length_, self._found = source, table.length, Layout((), np.dtype(object))
        self._key_ = f"{source.token}\0{source.file._stamp}"
        _just_parsed()[source] = table  # a stage that walks the records next need not parse them again

    def _needs_(self, start: int, stop: int) -> Needs:
        return self._source.file._spans(0, self._source.file.size), True

    def _records(self) -> list[Any]:
        source = self._source
        with parsing(source.file):
            return (_just_parsed().pop(source, None) or source.parse(source.file)).records()

    def _decode(self) -> Array:
        return objects(self._records())

    def _objects_size(self) -> int:
        return _PARSED * self._source.file.size

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        return iter(self._records()[start:stop])
