"""Large cells of bytes in a Parquet file, such as pictures, each read without the rest of its row group.

pyarrow reads and checks a group once. Where each of its cells lies in the file is then kept, on disk too.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from episodepipes.extending import Array, ByteRanges, Column, DataError, EncodedColumn, File, Ints, Session
from episodepipes.formats.common.errors import naming
from episodepipes.formats.tables.pages import CODECS, decompress, pages
from episodepipes.formats.tables.parquet_table import ParquetTable
from episodepipes.libraries import pa

_MOST_WASTE = 2 * 2**20  # bytes decompressed beside a cell. With more, its group is read whole, and cached.


class CellPlace(NamedTuple):
    """Bytes `start` to `stop` of the file decompress to `size` bytes, which hold the cell from `offset` on."""

    start: int
    stop: int
    size: int
    codec: int
    offset: int
    length: int


_NOWHERE = CellPlace(-1, -1, 0, 0, 0, 0)


class ParquetCells(EncodedColumn):
    unit = "step"

    def __init__(self, file: File, table: ParquetTable, name: str, by_group: Column) -> None:
        super().__init__(table.length, (), object, identity=(file, name), blocks=1)
        self._file, self._places, self._by_group = file, _CellPlaces(file, table, name), by_group

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        places = self._places.recall_rows(rows) if self._file.remote else None
        if places is None or places[:, 0].min() < 0:
            return [(self._by_group, rows[0], rows[-1] + 1)]
        return [(self._file, places[:, 0].min(), places[:, 1].max())]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        places = list(map(CellPlace._make, self._places[rows].tolist()))
        span, plain = None, b""
        with self._file.open() as stream:
            for number, place in enumerate(places):
                if place == _NOWHERE:
                    out[number] = self._by_group[int(rows[number])]
                    continue
                if span != (place.start, place.stop):
                    span = place.start, place.stop
                    stream.seek(place.start)
                    plain = self._plain(stream.read(place.stop - place.start), place)
                out[number] = plain[place.offset : place.offset + place.length]

    def _plain(self, data: bytes, place: CellPlace) -> bytes:
        try:
            return decompress(data, place.size, place.codec)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self._file}: it is damaged after byte {place.start:,} ({error}).") from error


class _CellPlaces(EncodedColumn):
    cheap_below = np.inf

    def __init__(self, file: File, table: ParquetTable, name: str) -> None:
        self._firsts = table.first_rows
        super().__init__(table.length, (len(_NOWHERE),), np.int64, identity=(file, name), blocks=self._firsts)
        self._file, self._table, self._name = file, table, name

    def recall_rows(self, rows: Ints) -> Array | None:
        """The places of some rows of one group, if they are known without reading the file."""
        first, last = (self._firsts.searchsorted(rows[[0, -1]], "right") - 1).tolist()
        places = self._recall_group(first) if first == last else None
        return None if places is None else places[rows - self._firsts[first]]

    def _title(self, group: int) -> str:
        return f"cells of {self._name} in group {group}"

    def _recall_group(self, group: int) -> Array | None:
        data = self._file.recall(self._title(group))
        return None if data is None else np.frombuffer(data, np.int64).reshape(-1, len(_NOWHERE))

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> Array:
        if (places := self._recall_group(block)) is None:
            with naming(self._file):
                places = np.array(self._find_places(self._table.group(block)), np.int64)
            self._file.remember(self._title(block), places.tobytes())
        return places

    def _find_places(self, group: ParquetTable) -> list[CellPlace]:
        cells = group.cells(self._name)
        start, stop, codec = group.chunk(self._name)
        if codec not in CODECS:
            return [_NOWHERE] * len(cells)
        with self._file.open() as stream:
            stream.seek(start)
            chunk = stream.read(stop - start)
        distinct = [cell for cell in dict.fromkeys(cells) if isinstance(cell, bytes)]
        found = dict(zip(distinct, _locate_cells(distinct, chunk, codec, start), strict=False))
        return [found.get(cell, _NOWHERE) for cell in cells]


def _locate_cells(cells: list[bytes], chunk: bytes, codec: str, base: int) -> Iterator[CellPlace]:
    """Where the cells are, up to the first that is not stored as it is. Searching spares us Parquet's encodings."""
    done = 0
    try:
        for spans in pages(chunk, codec):
            edges = [0, *accumulate(span.size for span in spans)]
            plain, at = decompress(chunk[spans[0].start : spans[-1].stop], edges[-1], spans[0].codec), 0
            while done < len(cells) and (at := _find_cell(cells[done], plain, at)) >= 0:
                length, used = len(cells[done]), spans[0].codec
                if CODECS[used] == "UNCOMPRESSED":
                    yield CellPlace(start := base + spans[0].start + at, start + length, length, used, 0, length)
                else:
                    first, stop = bisect_right(edges, at) - 1, bisect_left(edges, at + length)
                    size, start = edges[stop] - edges[first], base + spans[first].start
                    place = CellPlace(start, base + spans[stop - 1].stop, size, used, at - edges[first], length)
                    yield place if length and size - length <= _MOST_WASTE else _NOWHERE
                at, done = at + length, done + 1
    except (LookupError, ValueError, OSError):  # pages that only pyarrow understands
        return


def _find_cell(cell: bytes, page: bytes, start: int) -> int:
    """Find a cell in a page. It mostly comes next, and `bytes.find` would first study all of it."""
    likely = page.find(cell[:16], start)
    return likely if likely < 0 or page.startswith(cell, likely) else page.find(cell, likely)
