"""Some rows of a Parquet file, of which only the row groups that are wanted are read."""

from functools import partial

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
    SavedTable,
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
        self._runs: dict[str, SavedTable] = {}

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

    def rows_with(self, name: str, value: int) -> range | None:
        """The rows that hold a value of a column, in which those of each value must lie together."""
        if name not in self._runs:
            self._runs[name] = self.file.index(f"runs of {name}", partial(self._find_runs, name))
        runs = self._runs[name]
        at = int(runs["values"].searchsorted(value))
        return range(*runs["rows"][at].tolist()) if runs["values"][at : at + 1].tolist() == [value] else None

    def _find_runs(self, name: str) -> SavedTable:
        with naming(self.file):
            labels = self.table.array(name, None).reshape(-1)
        firsts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1])[: len(labels)])
        values, order = np.unique(labels[firsts].astype(np.int64), return_index=True)
        if len(values) < len(firsts):
            raise DataError(f'{self.file}: the rows with one "{name}" do not lie together.')
        return {"values": values, "rows": np.stack([firsts, np.append(firsts, len(labels))[1:]], 1)[order]}


class _ByGroup(EncodedColumn):
    cheap_below = 2**20

    def __init__(self, file: File, table: ParquetTable, name: str) -> None:
        super().__init__(table.length, identity=(file, name), blocks=table.first_rows)
        self._file, self._table, self._name = file, table, name

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return self._table.group(block).byte_ranges([self._name]) if self._file.remote else []

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        with naming(self._file):
            values = self._table.group(block).array(self._name, None)
            if out is not None and layout_of(values) != layout_of(out):
                raise DataError(f'"{self._name}" is {layout_of(values)} in some rows and {layout_of(out)} in others')
        return values
