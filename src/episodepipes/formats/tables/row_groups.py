"""Some rows of a Parquet file, of which only the row groups that are wanted are read."""

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    File,
    Ints,
    MissingKeyError,
    Session,
    layout_of,
    quoted,
)
from episodepipes.formats.common.errors import naming
from episodepipes.formats.tables.cells import ParquetCells
from episodepipes.formats.tables.parquet_table import ParquetTable


class RowGroups:
    """An opened file."""

    def __init__(self, file: File) -> None:
        with naming(file), file.headers_kept():
            self.file, self.table = file, ParquetTable(file)
        self._columns: dict[str, Column] = {}
        self._cells: dict[str, Column] = {}

    def column(self, name: str) -> Column:
        if name not in self.table.names:
            raise MissingKeyError(
                f'{self.file}: no column "{name}"; leave it out of keys=. It has {quoted(self.table.names)}.'
            )
        return self._columns.get(name) or self._columns.setdefault(name, _ByGroup(self.file, self.table, name))

    def cells(self, name: str) -> Column:
        """A column of large cells of bytes, which are read singly."""
        if name not in self._cells:
            self._cells[name] = ParquetCells(self.file, self.table, name, self.column(name))
        return self._cells[name]

    def runs(self, name: str) -> dict[int, range]:
        """The rows that hold each value of a column, which must lie together."""
        with naming(self.file):
            labels = self.table.array(name, None).reshape(-1)
        firsts = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist()] if len(labels) else []
        found = {int(labels[a]): range(a, b) for a, b in zip(firsts, [*firsts[1:], len(labels)], strict=False)}
        if len(found) < len(firsts):
            raise DataError(f'{self.file}: the rows with one "{name}" do not lie together.')
        return found


class _ByGroup(EncodedColumn):
    cheap_below = 2**20

    def __init__(self, file: File, table: ParquetTable, name: str) -> None:
        super().__init__(table.length, identity=(file, name), blocks=np.cumsum([0, *table.group_lengths[:-1]]))
        self._file, self._table, self._name = file, table, name

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return self._table.group(block).byte_ranges([self._name]) if self._file.remote else []

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        with naming(self._file):
            values = self._table.group(block).array(self._name, None)
            if out is not None and layout_of(values) != layout_of(out):
                raise DataError(f'"{self._name}" is {layout_of(values)} in some rows and {layout_of(out)} in others')
        return values
