"""Parquet, whose footer gives its length and whose columns are read singly and keep their types."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from episodepipes.extending import Array, ByteRanges, CodecError, DataError, File, Ints, PipeError, SavedTable, Texts
from episodepipes.formats.hdf5.watched import Watched
from episodepipes.formats.tables.footers import cut_footer, has_large_footer, split_footer, whole_footer
from episodepipes.formats.tables.table import Table, objects
from episodepipes.libraries import pa, pq


class ParquetTable(Table):
    def __init__(self, file: File) -> None:
        self._file = file
        self._group: int | None = None
        self._index = file.index("parquet", partial(self._scan, True)) if has_large_footer(file) else self._scan(False)
        self.bounds: Ints = self._index["bounds"]
        """The first row of each row group, and the end."""
        self.length = int(self.bounds[-1])
        self._paths = {"/".join(path): path for path in json.loads(self._index["paths"][0])}
        self.names = list(self._paths)

    def _scan(self, is_large: bool) -> SavedTable:
        with self._open_file() as (parquet, groups):
            lengths = [parquet.metadata.row_group(number).num_rows for number in groups]
            _check_row_counts(parquet.metadata, lengths, self._file.size)
            paths = json.dumps([path for field in parquet.schema_arrow for path in _paths(field)])
            split = split_footer(self._file, parquet.metadata) if is_large else {}
        return {"bounds": np.cumsum([0, *lengths], dtype=np.int64), "paths": Texts.of([paths]), **split}

    @property
    def first_rows(self) -> Ints:
        """Where the row groups start, as the `blocks` of a column."""
        return self.bounds[: max(len(self.bounds) - 1, 1)]

    def group(self, number: int) -> "ParquetTable":
        """The table of one row group."""
        part = copy.copy(self)
        part._group, part.length = number, int(self.bounds[number + 1] - self.bounds[number])  # noqa: SLF001
        return part

    def _find_footer(self) -> tuple[Any, int | None]:
        """A parsed footer that spares reading the file's own, if there is one, and this table's group in it."""
        if self._group is None or len(self.bounds) <= 2:
            return None, self._group
        if "footer" in self._index:
            return cut_footer(self._index, self._group), 0
        return whole_footer(self._file), self._group

    @contextmanager
    def _open_file(self) -> Iterator[tuple[Any, Sequence[int]]]:
        """The file, and the numbers of this table's row groups in it."""
        stream = Watched(self._file)
        with stream.attached():
            try:
                footer, group = self._find_footer()
                parquet = pq.ParquetFile(
                    pa.PythonFile(stream, "r"), metadata=footer, pre_buffer=False, page_checksum_verification=True
                )
                yield parquet, range(parquet.num_row_groups) if group is None else [group]
            except (PipeError, MemoryError):
                raise
            except pa.ArrowNotImplementedError as error:
                raise CodecError(f"{self._file}: this build of pyarrow cannot decode it ({error}).") from error
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise DataError(f"not a Parquet file, or cut short or damaged ({str(error).strip()})") from error

    def _read(self, columns: list[str] | None) -> Any:
        with self._open_file() as (parquet, groups):
            table = parquet.read_row_groups(list(groups), columns, use_threads=False)
            table.validate(full=True)
        if table.num_rows != self.length:
            raise DataError(f"it is damaged: {table.num_rows} of its {self.length} rows are there")
        return pa.table(list(map(_plain, table.columns)), table.column_names)

    def _column(self, name: str) -> Any:
        top, *inner = self._paths[name]
        values = self._read([top])[top].combine_chunks()
        for part in inner:
            values = values.flatten()[values.type.get_field_index(part)]
        return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values

    def byte_ranges(self, names: Sequence[str]) -> ByteRanges:
        tops, ranges = tuple(f"{self._paths[name][0]}." for name in names), []
        with self._open_file() as (parquet, groups):
            for group in map(parquet.metadata.row_group, groups):
                for part in map(group.column, range(group.num_columns)):
                    if f"{part.path_in_schema}.".startswith(tops):
                        ranges.append((self._file, *_extent(part)))
        return ranges

    def chunk(self, name: str) -> tuple[int, int, str]:
        """Where a column of the first group starts and stops in the file, and its codec, or "" if it is nested."""
        with self._open_file() as (parquet, groups):
            group = parquet.metadata.row_group(groups[0])
            for part in map(group.column, range(group.num_columns)):
                if part.path_in_schema == ".".join(self._paths[name]):
                    return *_extent(part), part.compression
        return 0, 0, ""

    def where(self, row: int) -> str:
        return f"row {row}"

    def cells(self, name: str) -> list[Any]:
        cells: list[Any] = self._column(name).to_pylist()
        return cells

    def typed_cells(self, name: str) -> list[Any]:
        """`cells`, in which a number or a regular list of numbers is an array of the column's own dtype."""
        column = self._column(name)
        cells, kind = column.to_pylist(), column.type
        while _is_list(kind):
            kind = kind.value_type
        if not _is_number(kind):
            return list(cells)
        dtype = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
        return [_as_numbers(cell, dtype) for cell in cells]

    def records(self) -> list[Any]:
        return list(self.each_record(None))

    def each_record(self, names: list[str] | None) -> Iterator[Any]:
        for part in self._read(names).to_batches(4096):
            yield from part.to_pylist()

    def array(self, name: str, missing: float | None) -> Array:
        column = self._column(name)
        shape, values, whole = [len(column)], column, True
        while _is_list(values.type):
            whole &= not values.null_count
            if len(sizes := np.unique(values.value_lengths().drop_null().to_numpy())) > 1:
                return objects(column.to_pylist())
            shape, values = [*shape, int(sizes.max(initial=0))], values.flatten()
        if not _is_number(values.type):
            return self.text(name) if _is_text(column.type) else objects(column.to_pylist())
        numbers = np.array(values.drop_null().to_numpy(zero_copy_only=False))
        if whole and not values.null_count:
            return numbers.reshape(shape)
        filled = super().array(name, missing)
        with np.errstate(invalid="ignore"):
            typed = filled.astype(numbers.dtype)
        return typed if np.array_equal(typed, filled, equal_nan=True) else filled


def _check_row_counts(footer: Any, group_lengths: list[int], size: int) -> None:
    """Refuse a footer that contradicts itself, before room is made for the rows that it claims."""
    sound = min(group_lengths, default=0) >= 0 and sum(group_lengths) == footer.num_rows
    if sound and footer.num_rows > size:  # which is rare, and asking for each column's count is slow
        groups = map(footer.row_group, range(footer.num_row_groups))
        sound = all(
            group.num_rows <= group.column(at).num_values for group in groups for at in range(group.num_columns)
        )
    if not sound:
        raise DataError(f"it is damaged: its footer claims {footer.num_rows:,} rows, which its columns do not hold")


def _as_numbers(cell: Any, dtype: np.dtype[Any]) -> Any:
    try:
        return None if cell is None else np.array(cell, dtype)
    except (ValueError, TypeError):  # ragged, or with gaps
        return cell


def _extent(chunk: Any) -> tuple[int, int]:
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return start, start + chunk.total_compressed_size


def _plain(column: Any) -> Any:
    """Times as whole numbers, which Python's own would round, and tensors as nested lists."""
    column = column.combine_chunks()
    if (stored := _storage_type(column.type)) != column.type:
        column = column.cast(stored)
    if pa.types.is_temporal(column.type):
        return column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
    if isinstance(column.type, pa.FixedShapeTensorType) and len(column) and not column.null_count:
        tensors = column.to_numpy_ndarray()
        column = pa.array(tensors.ravel())
        for size in tensors.shape[:0:-1]:
            column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _storage_type(kind: Any) -> Any:
    """The type as it is read while no library, such as `datasets`, has registered extension types of its own."""
    if isinstance(kind, pa.ExtensionType):
        return _storage_type(kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_storage_type(field.type)) for field in kind])
    if not _is_list(kind):
        return kind
    items = kind.value_field.with_type(_storage_type(kind.value_type))
    return pa.large_list(items) if pa.types.is_large_list(kind) else pa.list_(items, getattr(kind, "list_size", -1))


def _paths(field: Any) -> Iterator[tuple[str, ...]]:
    if pa.types.is_struct(kind := _storage_type(field.type)):
        yield from ((field.name, *path) for inner in kind for path in _paths(inner))
    else:
        yield (field.name,)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))
