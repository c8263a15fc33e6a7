"""Some rows of a Parquet file, of which only the row groups that are wanted are read."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout, layout_of
from episodepipes.core.column import Column, Needs, copy_steps
from episodepipes.core.errors import DataError, MissingKeyError, quoted
from episodepipes.formats.tables.parquet_table import ParquetTable
from episodepipes.formats.whole import parsing
from episodepipes.storage.blocks import Loose, active_reading
from episodepipes.storage.file import File

_COSTLY = 2**20  # bytes of a row group's column, from which decoding it again and again is worth a warning


class RowGroups:
    """An opened file."""

    def __init__(self, file: File) -> None:
        with parsing(file), file._headers_kept():
            self.file, self.table = file, ParquetTable(file)
        self.bounds = np.cumsum([0, *self.table.group_lengths])
        self.layouts: dict[str, Layout] = {}

    def groups(self, start: int, stop: int) -> range:
        first, last = self.bounds.searchsorted([start, stop - 1], "right").tolist()
        return range(first - 1, last)

    def values(self, name: str, group: int) -> Array:
        reading = active_reading()
        return reading.kept((self.file._stamp, name, group), partial(self._decoded, name, group, reading.decoded))

    def _decoded(self, name: str, group: int, decoded: list[Any]) -> Loose:
        with parsing(self.file):
            values = self.table.group(group).array(name, None)
        cells = values.flat if values.dtype.hasobject else ()
        size = values.nbytes + sum(len(cell) for cell in cells if isinstance(cell, bytes | str))
        if size >= _COSTLY:
            decoded.append((self.file._stamp, name, group))
        return Loose(values, size)

    def runs(self, name: str) -> dict[int, range]:
        """The rows that hold each value of a column, which must lie together."""
        with parsing(self.file):
            labels = self.table.array(name, None).reshape(-1)
        firsts = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist()] if len(labels) else []
        found = {int(labels[a]): range(a, b) for a, b in zip(firsts, [*firsts[1:], len(labels)], strict=False)}
        if len(found) < len(firsts):
            raise DataError(f'{self.file}: the rows with one "{name}" do not lie together.')
        return found


class Rows(Column):
    def __init__(self, source: RowGroups, name: str, rows: range) -> None:
        if name not in source.table.names:
            raise MissingKeyError(
                f'{source.file}: no column "{name}"; leave it out of keys=. It has {quoted(source.table.names)}.'
            )
        self._source, self._name, self._start, self._length_ = source, name, rows.start, len(rows)
        self._key_ = source.file._stamp, name, rows.start, len(rows)

    def _layout_(self) -> Layout:
        source = self._source
        if self._name not in source.layouts:
            group = min(source.groups(self._start, self._start + 1)[0], len(source.bounds) - 2)
            source.layouts[self._name] = layout_of(source.values(self._name, group))
        return source.layouts[self._name]

    def _needs_(self, start: int, stop: int) -> Needs:
        source, groups = self._source, self._source.groups(self._start + start, self._start + stop)
        spans = [span for group in groups for span in source.table.group(group).spans([self._name])]
        return spans, groups == source.groups(self._start, self._start + self._length_)

    def _parts(self, rows: Ints) -> Iterator[tuple[int, int, int]]:
        groups = self._source.groups(int(rows[0]), int(rows[-1]) + 1)
        cuts = rows.searchsorted(self._source.bounds[groups.start : groups.stop + 1]).tolist()
        return (part for part in zip(groups, cuts, cuts[1:], strict=False) if part[1] < part[2])

    def read(self, steps: Ints, out: Array) -> None:
        source, rows = self._source, steps + self._start
        for group, begin, end in self._parts(rows):
            if (layout := layout_of(values := source.values(self._name, group))) != layout_of(out):
                raise DataError(
                    f'{source.file}: "{self._name}" is {layout} in some rows and {layout_of(out)} in others.'
                )
            copy_steps(values, rows[begin:end] - source.bounds[group], out[begin:end])
