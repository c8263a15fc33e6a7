"""The contract for stored data that must be decoded or downloaded."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.base.errors import DataError, PipeError, at_least, one_of
from episodepipes.base.session import Session
from episodepipes.core.arrays import Array, Ints, Layout, as_array, layout_of
from episodepipes.core.column import Column, Needs, page_length, read_checked
from episodepipes.reading.fetch import fetch, whole_block
from episodepipes.reading.pages import Block, Unit, active_reading
from episodepipes.storage.downloads import Download
from episodepipes.storage.file import File
from episodepipes.storage.many_files import ManyFiles

ByteRanges = Iterable[tuple[File | Column, int, int] | Callable[[], Iterable[Any]]]


class EncodedColumn(Column):
    """A column in blocks, of which you say how to `decode` one. It is then cached, shared and downloaded ahead.

    - `identity` names the content in caches, on disk too. It is text, a number, a `File`, `ManyFiles`, a `Column`,
      or a tuple of those. A `File` stands for its present version. Name every file that the steps depend on.
    - `blocks` is the row at which each block starts, or the number of rows in each. By default there is one block.
    - `unit` is what must be decoded to give a row: its whole "block", the "prefix" of the block up to it (a group of
      frames), or that "step" alone (a JPEG). Steps are kept only if the whole key fits the cache; `blocks` then says
      which are decoded together, by default 64 KiB of small ones.
    - Leave out `step_shape` and `dtype` if only decoding shows them.
    - Decoding a block again and again is warned of, unless it has no more than `cheap_below` bytes.

    >>> class Squares(EncodedColumn):
    ...     def decode(self, block, rows, out, session):
    ...         print("decoding block", block)
    ...         out[:] = rows**2
    >>> squares = Squares(10, (), "int64", identity="ten squares", blocks=5)
    >>> squares[6:8].tolist(), squares[9].tolist()
    decoding block 1
    ([36, 49], 81)
    """

    unit: Unit = "block"
    cheap_below: float = 0
    _stable_ = True
    _blocks_: int | Ints | None = None

    def __init__(
        self,
        length: int,
        step_shape: tuple[int, ...] | None = None,
        dtype: DTypeLike | None = None,
        *,
        identity: object,
        blocks: int | Sequence[int] | Ints | None = None,
        unit: Unit | None = None,
    ) -> None:
        self._length_, self._key_ = length, (type(self).__module__, type(self).__qualname__, plain(identity))
        if (step_shape is None) != (dtype is None):
            raise TypeError("Give both step_shape and dtype, or neither.")
        if step_shape is not None:
            self._known_layout_ = Layout(tuple(step_shape), np.dtype(dtype))
        if unit is not None:
            one_of(("block", "prefix", "step"), unit=unit)
            self.unit = unit
        if blocks is not None:
            self._blocks_ = _checked(blocks, length)

    @abstractmethod
    def decode(self, block: int, rows: Ints, out: Any, session: Session) -> Array | None:
        """Write these ascending rows into `out`, or return them. `out` is None while the layout is not known.

        Rows count from the column's start. For the unit "block" they are all of it, and for "prefix" some of it. For
        "step" they may be any, and `block` is that of the first.
        """

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        """What `decode` will read, so that it can be downloaded ahead. It is only a hint.

        Each is `(file, start, stop)` in bytes, `(column, start, stop)` in rows, or a function that gives ranges of
        files and may itself wait on a store.
        """
        return ()

    def layout(self) -> Layout | None:
        """Override it if the layout is not given, and can be found for less than decoding costs."""
        return None

    @property
    def identity(self) -> Hashable:
        return self._key_

    @property
    def blocks(self) -> Ints:
        """The row at which each block starts."""
        return np.arange(0, self._length_, self._cuts_) if isinstance(self._cuts_, int) else self._cuts_.copy()

    def read(self, steps: Ints, out: Array) -> None:
        with Session.current() as session:
            fetch(self, steps, out, active_reading(), session)

    @cached_property
    def _cuts_(self) -> int | Ints:
        if self._blocks_ is not None:
            return self._blocks_
        return page_length(self._layout_()) if self.unit == "step" else max(self._length_, 1)

    def _block_at_(self, row: int) -> Block:
        if isinstance(cuts := self._cuts_, int):
            return Block(row // cuts, first := row - row % cuts, min(first + cuts, self._length_))
        after = int(cuts.searchsorted(row, "right"))
        return Block(after - 1, int(cuts[after - 1]), int(cuts[after]) if after < len(cuts) else self._length_)

    def _full_size_(self) -> int:
        """The bytes of a step as its decoder gives it."""
        return self._layout_().nbytes

    def _block_of_(self, step: int) -> range:
        return range(*self._block_at_(step)[1:])

    def _in_one_block_(self, start: int, stop: int) -> bool:
        return self.unit != "prefix" and stop <= self._block_at_(start).stop

    def _decoded_(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        """The rows: `out`, or an array like it."""
        decode, name = partial(self.decode, block, rows, out, session), type(self).__name__
        if out is not None and not self._built_in_:
            read_checked(decode, out, f"{name}.decode")
            return out
        if (returned := decode()) is None:
            if out is None:
                raise PipeError(f"{name}.decode must return its rows, or be given a step_shape and dtype.")
            return out
        values = as_array(returned)
        if values.shape[:1] != rows.shape or (out is not None and layout_of(values) != layout_of(out)):
            asked = f"{len(rows)} rows" if out is None else f"{len(rows)} rows of {layout_of(out)}"
            raise DataError(f"{name} decoded {values.dtype} {list(values.shape)}, where {asked} were expected.")
        return values

    def _layout_(self) -> Layout:
        return self._layout_near_(0)

    def _layout_near_(self, step: int) -> Layout:
        if "_known_layout_" not in vars(self):
            self._known_layout_ = self.layout() or layout_of(self._sample_(max(min(step, self._length_ - 1), 0)))
        return self._known_layout_

    def _sample_(self, row: int) -> Array:
        with Session.current() as session:
            if self.unit == "block":
                return whole_block(self, self._block_at_(row), active_reading(), session)
            number = 0 if self._blocks_ is None else self._block_at_(row).number
            return self._decoded_(number, np.arange(row, min(row + 1, self._length_)), None, session)

    def _needs_(self, start: int, stop: int) -> Needs:
        downloads: list[Download] = []
        complete, row = True, start
        while row < stop:
            block = self._block_at_(row)
            row = self._block_at_(stop - 1).stop if self.unit == "step" else block.stop
            rows = np.arange(block.first, min(row, stop) if self.unit == "prefix" else row)
            for wanted in self.byte_ranges(block.number, rows):
                more, settled = _downloads(wanted)
                downloads += more
                complete &= settled or (len(rows) == self._length_ and not any(map(callable, more)))
        return downloads, complete

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        if self.unit == "step":
            yield from super()._walk_(start, stop)
            return
        while start < stop:
            end = self._block_at_(start).stop if self.unit == "block" else start + 16 * page_length(self._layout_())
            yield from self[start : min(end, stop)]
            start = end


class FromColumns(EncodedColumn):
    """One block that is computed from the whole of other columns, its `_sources`."""

    _sources: Sequence[Column] = ()

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(column, 0, len(column)) for column in self._sources]


def _downloads(wanted: Any) -> Needs:
    if callable(wanted):
        return [wanted], False
    holder, start, stop = wanted
    if isinstance(holder, Column):
        return holder._needs_(int(start), int(stop)) if start < stop else ([], True)
    return ([holder._located_(int(start), int(stop))], False) if holder.remote else ([], True)


def _checked(blocks: int | Sequence[int] | Ints, length: int) -> int | Ints:
    if isinstance(blocks, int | np.integer):
        at_least(1, blocks=blocks)
        return int(blocks)
    starts = np.array(blocks, np.int64)
    if not (length or starts.size):
        return 1
    if starts.ndim != 1 or starts[:1].tolist() != [0] or (np.diff(starts, append=length) < 0).any():
        raise ValueError(f"blocks must rise from row 0, and stay within the {length} rows.")
    return starts


def plain(identity: object) -> Hashable:
    """In a form that is written alike in every process."""
    if isinstance(identity, str | bytes | int | float | ManyFiles | None):
        return identity
    if isinstance(identity, tuple | list):
        return tuple(map(plain, identity))
    if isinstance(identity, File):
        return identity.identity
    if isinstance(identity, Column):
        return identity._key_
    if isinstance(identity, np.generic):
        return plain(identity.item())
    raise TypeError(f"An identity is text, a number, a File, ManyFiles, a Column or a tuple of such, not {identity!r}.")
