"""Telling what kind of table a file is, and which of its columns are wanted."""

import codecs
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.extending import (
    Column,
    DataError,
    Episode,
    File,
    Meaning,
    MissingKeyError,
    Schema,
    at_least,
    held,
    keys_under,
    lists_of_names,
    natural,
    one_of,
    quoted,
)
from episodepipes.formats.common.errors import naming
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat
from episodepipes.formats.common.whole import content
from episodepipes.formats.flat.dividing import divide, guess_dataset, guess_division
from episodepipes.formats.flat.guess import Guess, Sample
from episodepipes.formats.tables.columns import KeySource, RecordsColumn, Source, TableColumn
from episodepipes.formats.tables.csv_table import CsvTable
from episodepipes.formats.tables.json_table import from_json, from_json_lines
from episodepipes.formats.tables.parquet_table import ParquetTable
from episodepipes.formats.tables.signs import UDACITY_HEADER, is_udacity_log, names_pictures, refuse_unnamed_steps
from episodepipes.formats.tables.table import Table

_FORMATS = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_FORMATS |= {".parquet": "parquet", ".pq": "parquet"}


@dataclass(eq=False)
class Tables(KnownFormat):
    columns: Sequence[str] | Mapping[str, str | Sequence[str]] | None = None
    _: KW_ONLY
    records: str | None = None
    dtypes: Mapping[str, DTypeLike] = field(default_factory=dict)
    missing: float | None = None
    format: Literal["csv", "json", "jsonl", "parquet"] | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    header: int | Sequence[str] | None = None
    short_rows: bool = False
    encoding: str = "utf-8-sig"
    max_bytes: int = 2 * 2**30

    layout, title, sign, reader = "table", "tables", "*.csv, *.jsonl, *.parquet, ...", "read_table"
    suffixes = tuple(_FORMATS)
    indexed = True

    def __post_init__(self) -> None:
        one_of((None, *dict.fromkeys(_FORMATS.values())), format=self.format)
        one_of((None, ".", ","), decimal=self.decimal)
        at_least(0, max_bytes=self.max_bytes)
        lists_of_names(columns=self.columns, header=self.header)
        if self.header is not None and not isinstance(self.header, Sequence):
            at_least(1, header=self.header)
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"delimiter must be one character, not {self.delimiter!r}.")
        codecs.lookup(self.encoding)
        self._dtypes = {key: np.dtype(dtype) for key, dtype in self.dtypes.items()}
        self._vectors: dict[str, Any] = {}
        self._token = repr(self)  # all that its columns depend on beside the file

    def recipe(self) -> str | None:
        return None if isinstance(self.columns, Mapping) else super().recipe()  # vectors are compared across files

    def arrange(self, found: Found) -> Arrangement:
        if found.guessing and found.poll_files(is_udacity_log, False):
            format = found.configure(self, header=UDACITY_HEADER)
        else:
            format = found.configure(self)
        pictures: list[str] = []

        def look(file: File, thorough: bool) -> Guess:
            columns: Mapping[str, Column] = {}
            guess = Guess()
            with suppress(DataError):  # which the reader reports
                columns = format.open(file).columns
                if thorough:
                    pictures[:] = [key for key, column in columns.items() if names_pictures(file, column)]
                guess = guess_division(Sample(columns, found.alone, thorough))
            refuse_unnamed_steps(file, columns)
            return guess

        guess = guess_dataset(found, self.layout, look)
        return divide(Arrangement(self.title, found.files, format, pictures=pictures), guess, self.layout, found)

    def open(self, file: File) -> Episode:
        with naming(file), file.headers_kept():
            table = self._parse(file)
            source = Source(file, self._parse, self._choices(table), self._format(file) == "parquet", self._token)
            arrays = {} if source.columnar else source.arrays(table)  # so that a bad cell shows now
            if self.records in source.choices:
                raise DataError(f'records="{self.records}" is also the name of a column')
            if not self.short_rows:
                table.refuse_short_rows(self.missing is not None)
        columns: dict[str, Column] = {
            key: TableColumn(source, key, table.length, arrays.get(key)) for key in source.choices
        }
        if self.records is not None:
            columns[self.records] = RecordsColumn(source, table)
        meta = {key: held(value) for key, value in table.meta.items() if key not in columns}
        vectors = {key: choice.names for key, choice in source.choices.items() if not isinstance(choice.names, str)}
        schema = Schema.of({key: Meaning(names=names) for key, names in vectors.items()})
        return Episode("", table.length, columns, meta_columns=meta, location=file.url, schema=schema)

    def _format(self, file: File) -> str:
        if (format := self.format or _FORMATS.get(PurePath(file.name).suffix.lower())) is None:
            raise DataError(f"its suffix is none of {quoted(_FORMATS)}; pass format=")
        return format

    def _parse(self, file: File) -> Table:
        format = self._format(file)
        if format == "parquet":
            return ParquetTable(file)
        if file.size > self.max_bytes:
            raise DataError(f"its {file.size:,} bytes are past the limit of {self.max_bytes:,}; raise max_bytes=")
        data = content(file)
        try:
            text = data.decode(self.encoding)
        except UnicodeError as error:
            raise DataError(f"it is not {self.encoding} text ({error}); pass encoding=, or save it as UTF-8") from error
        if "\0" in text:
            raise DataError(f"it holds zero bytes, so it is damaged or not {self.encoding} text; pass encoding=")
        if format == "csv":
            return CsvTable(text, self.delimiter, self.decimal, self.header)
        table = from_json(text) if format == "json" else from_json_lines(text)
        return table.name_parts(self.header) if isinstance(self.header, Sequence) else table

    def _choices(self, table: Table) -> dict[str, KeySource]:
        sources: dict[str, Any]
        if isinstance(self.columns, Mapping):
            sources = {key: _find_vector(table, asked) for key, asked in self.columns.items()}
            for key, names in sources.items():
                if (first := self._vectors.setdefault(key, names)) != names:
                    raise DataError(f'"{key}" would be made of {names}, but in another file it is of {first}')
        elif self.columns is None:
            sources = {} if self.records else {name: name for name in table.names}
        else:
            sources = {name: name for asked in self.columns for name in _match_columns(table, asked)}
        if unknown := [key for key in self._dtypes if key not in sources]:
            raise MissingKeyError(f"dtypes names {quoted(unknown)}, but the keys are {quoted(sources)}")
        return {key: KeySource(names, self._dtypes.get(key), self.missing) for key, names in sources.items()}


def _match_columns(table: Table, asked: str) -> list[str]:
    """The column of that name, or else those in the group of that name or that fit it as a pattern, in file order."""
    found = keys_under(asked, table.names) or [name for name in table.names if fnmatchcase(name, asked)]
    if not found:
        raise MissingKeyError(f'no column "{asked}"; it has {quoted(table.names)}')
    return found


def _find_vector(table: Table, asked: str | Sequence[str]) -> str | tuple[str, ...]:
    if isinstance(asked, str):
        return asked if asked in table.names else tuple(sorted(_match_columns(table, asked), key=natural))
    return tuple(name for part in asked for name in sorted(_match_columns(table, part), key=natural))
