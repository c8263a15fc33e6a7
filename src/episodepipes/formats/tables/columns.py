"""A table's cells, as lazy columns. Only their layouts are kept when a file is opened."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodepipes.extending import Array, ByteRanges, DataError, EncodedColumn, File, Ints, Session, layout_of
from episodepipes.formats.common.errors import naming
from episodepipes.formats.tables.table import Table, objects


@dataclass(frozen=True)
class KeySource:
    """One key's source: a column of the table, or several side by side."""

    names: str | tuple[str, ...]
    dtype: np.dtype[Any] | None
    missing: float | None

    def array(self, table: Table) -> Array:
        if isinstance(self.names, str):
            return self._read_column(table, self.names)
        parts = [self._read_column(table, name) for name in self.names]
        for name, part in zip(self.names, parts, strict=True):
            if part.dtype.hasobject and self.dtype is None:
                raise DataError(f'"{name}" holds {part[0]!r}, not numbers, so it cannot be part of a vector')
        return np.concatenate([part.reshape(len(part), int(np.prod(part.shape[1:]))) for part in parts], axis=1)

    def _read_column(self, table: Table, name: str) -> Array:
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
        """Parse a cell as a number, since JSON may hold its numbers as text."""
        try:
            return int(cell) if isinstance(cell, str) and cell.isdecimal() else float(cell)
        except (TypeError, ValueError):
            raise DataError(f'{table.where(row)} has {cell!r} for "{name}", which is not {self.dtype}') from None


@dataclass(frozen=True, eq=False)
class Source:
    """A file, and what is wanted of it."""

    file: File
    parse: Callable[[File], Table]
    choices: Mapping[str, KeySource]
    columnar: bool
    """Whether one column can be read without the others."""
    token: str

    def array(self, key: str, session: Session) -> Array:
        with naming(self.file):
            if self.columnar:
                return self.choices[key].array(self.parse(self.file))
            return session.once(self, lambda: self.arrays(self.parse(self.file)))[key]

    def arrays(self, table: Table) -> dict[str, Array]:
        return {key: choice.array(table) for key, choice in self.choices.items()}


class TableColumn(EncodedColumn):
    def __init__(self, source: Source, key: str, length: int, values: Array | None) -> None:
        shape, dtype = (None, None) if values is None else layout_of(values)
        super().__init__(length, shape, dtype, identity=(source.token, source.file, key))
        self._source, self._name = source, key

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        source, names = self._source, self._source.choices[self._name].names
        if not (source.columnar and source.file.remote):
            return [(source.file, 0, source.file.size)]
        with Session.current() as session:
            table = session.once(("table", source), lambda: source.parse(source.file))
        return table.byte_ranges([names] if isinstance(names, str) else names)

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        return self._source.array(self._name, session)


def _just_parsed() -> dict[Source, Table]:
    with Session.current() as session:
        return session.once("tables", dict)


class RecordsColumn(EncodedColumn):
    def __init__(self, source: Source, table: Table) -> None:
        super().__init__(table.length, (), object, identity=(source.token, source.file))
        self._source = source
        _just_parsed()[source] = table  # a stage that walks the records next need not parse them again

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(self._source.file, 0, self._source.file.size)]

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        return objects(list(self))

    def __iter__(self) -> Iterator[Any]:
        """Give the records freshly parsed, which costs less than copies of cached ones."""
        source = self._source
        with naming(source.file):
            return iter((_just_parsed().pop(source, None) or source.parse(source.file)).records())
