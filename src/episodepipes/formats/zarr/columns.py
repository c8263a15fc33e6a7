"""An array of a store, as a lazy column."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    Ints,
    PerProcess,
    Session,
    WholeArray,
)
from episodepipes.formats.common.errors import check_claim, naming
from episodepipes.formats.common.pictures import Pictures, is_encoded_picture
from episodepipes.formats.common.stored import READ_WHOLE, bytes_of
from episodepipes.formats.zarr import blosc
from episodepipes.formats.zarr.metadata import ChunkIndex, Described
from episodepipes.formats.zarr.stores import ZarrStore

_MOST_LACKING = 2**20
_LARGE_STEP = 8192  # bytes
_ABSENT = 2**64 - 1  # in a shard's index

# A small step of LZ4 decodes in less time than two threads take to pass the GIL to and fro for its system calls, so
# they take turns. One that has waited longer than local files take goes ahead, as a slow disk or store gains from both.
_QUICK_STEP, _SECONDS_A_STEP = 64 * 1024, 1e-4
_turn = PerProcess(threading.Lock)


@dataclass(frozen=True, eq=False)
class ZarrArray:
    store: ZarrStore
    path: str
    described: Described
    refusal: str | None
    """The error for a chunk that is not there. With None, such a chunk reads as the fill value."""

    max_bytes: int

    def __post_init__(self) -> None:
        if (claimed := math.prod(self.described.grid)) > len(self.store.names) + _MOST_LACKING:
            raise DataError(f"it claims {claimed:,} chunks, and the whole store has {len(self.store.names):,} files")

    @property
    def rows(self) -> int | None:
        return self.described.shape[0] if self.described.shape else None

    @property
    def identity(self) -> tuple[str, str, bool]:
        """Names the array's values in a cache, where filled chunks must not serve a reader that refuses them."""
        return self.store.identity, self.path, self.refusal is None

    def column(self, *, per_step: bool) -> Column:
        if per_step:
            shape, chunk, dtype = self.described.shape, self.described.chunk, self.described.dtype
            large = math.prod(chunk[1:]) * dtype.itemsize >= _LARGE_STEP and chunk[0] > 1
            by_frames = self.described.decoder.only_blosc and large and chunk[1:] == shape[1:]
            rows = _ChunkFrames(self) if by_frames else _ChunkRows(self)
            return Pictures(rows, f'{self.store}: "{self.path}"') if self._holds_pictures(rows) else rows
        with naming(self.store, self.path):
            check_claim(math.prod(self.described.shape) * self.described.dtype.itemsize, self.max_bytes)
        return _WholeZarr(self)

    def _holds_pictures(self, rows: Column) -> bool:
        with suppress(DataError):  # which shows when the steps are read
            may = self.described.decoder.holds_bytes and not rows.step_shape and len(rows) > 0
            return may and is_encoded_picture(rows[0])
        return False

    def count_lacking(self) -> int:
        """How many of its files are not there."""
        return sum(self._name(place) not in self.store.names for place in product(*map(range, self.described.grid)))

    def _name(self, place: ChunkIndex) -> str:
        return f"{self.path}/{self.described.name_of(place)}"

    def beside(self, first: ChunkIndex) -> Iterator[ChunkIndex]:
        """All chunks whose place starts so."""
        pairs = list(zip(self.described.shape, self.described.chunk, strict=True))[len(first) :]
        return ((*first, *rest) for rest in product(*(range(-(-size // part)) for size, part in pairs)))

    def _locate_or_refuse(self, place: ChunkIndex, session: Session) -> tuple[str, int, int | None] | None:
        """Locate a chunk that is being read. None stands for the fill value."""
        if (located := self._locate(place, session)) is None and self.refusal is not None:
            raise DataError(self.refusal)
        return located

    def _locate(self, place: ChunkIndex, session: Session) -> tuple[str, int, int | None] | None:
        """A chunk's file and its bytes in that, if it is stored."""
        shards = self.described.shards
        outer = tuple(at // count for at, count in zip(place, shards.chunks, strict=True)) if shards else place
        if (name := self._name(outer)) not in self.store.names:
            return None
        if shards is None:
            return name, 0, None
        if (size := self.store.size(name)) < shards.index_size:
            raise DataError("its shard is cut short")
        at = size - shards.index_size if shards.at_end else 0
        index = session.once((self, name), lambda: shards.index(self.store.read(name, at, at + shards.index_size)))
        start, length = index[tuple(at % count for at, count in zip(place, shards.chunks, strict=True))].tolist()
        if start != _ABSENT and start + length > size:
            raise DataError("its shard is cut short")
        return None if start == _ABSENT else (name, start, start + length)

    def byte_ranges(self, first: ChunkIndex) -> ByteRanges:
        def ranges() -> ByteRanges:
            with Session.current() as session:
                located = [found for place in self.beside(first) if (found := self._locate(place, session))]
            store = self.store
            return [
                one for name, start, stop in located for one in store.byte_ranges(name, start, stop or store.size(name))
            ]

        return [ranges] if self.described.shards else ranges()

    def _name_in_errors(self, place: ChunkIndex) -> AbstractContextManager[None]:
        return naming(f'{self.store}: "{self.path}", chunk {list(place)}')

    def chunk(self, place: ChunkIndex, session: Session) -> Array:
        """Without what hangs over the array's edges."""
        shape, chunk = self.described.shape, self.described.chunk
        sizes = [min(part, size - at * part) for at, part, size in zip(place, chunk, shape, strict=True)]
        with self._name_in_errors(place):
            if (located := self._locate_or_refuse(place, session)) is None:
                return np.full(sizes, self.described.fill, self.described.dtype)
            return _box(self.described.decoder(self.store.read(*located)), [0] * len(sizes), sizes)

    def fill_rows(self, rows: Ints, out: Array, session: Session) -> None:
        """Decode only these rows, from Blosc chunks of whole steps."""
        store, step, target = self.store, out[0].nbytes, bytes_of(out)
        length, rest = self.described.chunk[0], (0,) * (out.ndim - 1)
        cuts = np.flatnonzero((np.diff(rows) != 1) | (rows[1:] % length == 0)) + 1
        for begin, end in pairwise([0, *cuts.tolist(), len(rows)]):
            number, first = divmod(rows.item(begin), length)
            try:
                if (located := self._locate_or_refuse((number, *rest), session)) is None:
                    out[begin:end] = self.described.fill
                    continue
                name, start, stop = located
                if self.described.shards is None:  # a whole shard is too much to read for one step
                    store.check(name)
                stored, wanted = (
                    range(start, stop or store.size(name)),
                    range(first * step, (first + end - begin) * step),
                )
                target[begin * step : end * step] = blosc.part(partial(store.read, name), stored, length * step, wanted)
            except DataError:
                with self._name_in_errors((number, *rest)):
                    raise

    def fill(self, first: ChunkIndex, out: Array, session: Session) -> None:
        """`out` is the part of the array that the chunks `beside` cover."""
        for place in self.beside(first):
            values = self.chunk(place, session)
            corner = [at * part for at, part in zip(place, self.described.chunk, strict=True)]
            _box(out, [0] * len(first) + corner[len(first) :], values.shape)[...] = values


def _box(array: Array, corner: Sequence[int], sizes: Sequence[int]) -> Array:
    index: Any = *(slice(start, start + size) for start, size in zip(corner, sizes, strict=True)), ...
    box: Array = array[index]
    return box


class _ChunkRows(EncodedColumn):
    cheap_below, returns_new = READ_WHOLE, True

    def __init__(self, array: ZarrArray) -> None:
        shape, chunk, dtype = array.described.shape, array.described.chunk, array.described.dtype
        super().__init__(shape[0], shape[1:], dtype.newbyteorder("="), identity=array.identity, blocks=chunk[0])
        self._array, self._single = array, chunk[1:] == shape[1:]
        self.unit = "step" if chunk[0] == 1 else "block"

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        numbers = np.unique(rows // self._array.described.chunk[0]).tolist()
        return [one for number in numbers for one in self._array.byte_ranges((number,))]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> Array | None:
        if self.unit == "step":
            for row, target in zip(rows.tolist(), out[:, None], strict=True):
                self._array.fill((row,), target, session)
        elif self._single:  # which then need not be copied
            return np.ascontiguousarray(self._array.chunk((block, *[0] * (out.ndim - 1)), session), out.dtype)
        else:
            self._array.fill((block,), out, session)
        return None


class _ChunkFrames(_ChunkRows):
    """Large steps, of which only those that are wanted are decoded."""

    def __init__(self, array: ZarrArray) -> None:
        super().__init__(array)
        self.unit = "step"

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        turn, is_quick = _turn.get(), self._array.described.decoder.is_quick and out[0].nbytes < _QUICK_STEP
        has_turn = is_quick and turn.acquire(timeout=_SECONDS_A_STEP * len(rows))
        try:
            self._array.fill_rows(rows, out, session)
        finally:
            if has_turn:
                turn.release()


class _WholeZarr(EncodedColumn, WholeArray):
    def __init__(self, array: ZarrArray) -> None:
        super().__init__(1, array.described.shape, array.described.dtype.newbyteorder("="), identity=array.identity)
        self._array = array

    def by_rows(self) -> Column:
        return self._array.column(per_step=True)

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return self._array.byte_ranges(())

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        self._array.fill((), out[0, ...], session)
