"""The contract for stored data that must be decoded or downloaded."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from episodepipes.base.errors import DataError, PipeError, at_least, one_of
from episodepipes.base.session import Session, current_session
from episodepipes.core.arrays import Array, Ints, Layout, as_array, layout_of
from episodepipes.core.blocks.batch import current_cache
from episodepipes.core.blocks.cuts import Blocks, Unit
from episodepipes.core.blocks.fetch import fetch
from episodepipes.core.column import Column, Needs, page_length, read_checked
from episodepipes.storage.downloads import Download
from episodepipes.storage.file import File
from episodepipes.storage.many_files import ManyFiles, key_on_disk
from episodepipes.storage.part import locate_range

ByteRanges = Iterable[tuple[File | Column, int, int] | Callable[[], Iterable[Any]]]


class EncodedColumn(Column):
    """A column in blocks, of which you say how to `decode` one. It is then cached, shared and downloaded ahead.

    - `identity` names the content in caches, on disk too. It is text, a number, a `File`, `ManyFiles`, a `Column`,
      or a tuple of those. A `File` stands for its present version. Name every file that the steps depend on.
    - `blocks` is the row at which each block starts, or the number of rows in each. By default there is one block.
    - `unit` is what must be decoded to give a row: its whole "block", the "prefix" of the block up to it (a group of
      frames), or that "step" alone (a JPEG). Steps are kept only if the whole key fits the cache; `blocks` then says
      which are decoded together, by default 64 KiB of small ones.
    - Set `spans_groups` if the `decode` of a "prefix" column takes rows of several groups at once.
    - Leave out `step_shape` and `dtype` if only decoding shows them.
    - Decoding a block again and again is warned of, unless it has no more than `cheap_below` bytes.
    - Set `returns_new` if `decode` returns an array that nothing else holds, which is then cached without a copy.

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
    returns_new: bool = False
    spans_groups: bool = False
    _stable_ = True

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
        self.__length, self._key_ = length, (type(self).__module__, type(self).__qualname__, plain(identity))
        self._identity_ = identity
        if (step_shape is None) != (dtype is None):
            raise TypeError("Give both step_shape and dtype, or neither.")
        self.__known = None if step_shape is None else Layout(tuple(step_shape), np.dtype(dtype))
        if unit is not None:
            one_of(("block", "prefix", "step"), unit=unit)
            self.unit = unit
        self.__cuts = None if blocks is None else _check_cuts(blocks, length)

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
        cuts = self._blocks_().cuts
        return np.arange(0, len(self), cuts) if isinstance(cuts, int) else cuts.copy()

    def read(self, steps: Ints, out: Array) -> None:
        with Session.current():
            fetch(self._blocks_(), steps, out, current_cache())

    def __len__(self) -> int:
        return self.__length

    def _blocks_(self) -> Blocks:
        if self.__cuts is None:
            self.__cuts = page_length(self._layout_()) if self.unit == "step" else max(self.__length, 1)
        spans = self.spans_groups
        return Blocks(self._key_, self.__length, self.__cuts, self.unit, self.__decode_checked, self.cheap_below, spans)

    def __decode_checked(self, block: int, rows: Ints, out: Array | None) -> Array:
        """The rows: `out`, or an array like it."""
        name, session = type(self).__name__, current_session()
        if out is not None and not self.returns_new:
            read_checked(partial(self.decode, block, rows, out, session), out, f"{name}.decode")
            return out
        if (returned := self.decode(block, rows, out, session)) is None:
            if out is None:
                raise PipeError(f"{name}.decode must return its rows, or be given a step_shape and dtype.")
            return out
        values = as_array(returned)
        if values.shape[:1] != rows.shape or (out is not None and layout_of(values) != layout_of(out)):
            asked = f"{len(rows)} rows" if out is None else f"{len(rows)} rows of {layout_of(out)}"
            raise DataError(f"{name} decoded {values.dtype} {list(values.shape)}, where {asked} were expected.")
        return values

    def _layout_(self, near: int = 0) -> Layout:
        if self.__known is None:
            with Session.current():
                self.__known = self.layout() or layout_of(self.__decode_sample(max(min(near, len(self) - 1), 0)))
        return self.__known

    def __decode_sample(self, row: int) -> Array:
        """The least that can be decoded at a row while the layout is not known."""
        if self.unit != "block":
            number = 0 if self.__cuts is None else self._blocks_().at(row).number
            return self.__decode_checked(number, np.arange(row, min(row + 1, len(self))), None)
        number, first, stop = self._blocks_().at(row)
        decode = partial(self.__decode_checked, number, np.arange(first, stop), None)
        return current_cache().get_whole((self._key_, number), stop - first, decode, self.cheap_below)

    def _block_of_(self, step: int) -> range:
        block = self._blocks_().at(step)
        return range(block.first, block.stop)

    def _needs_(self, start: int, stop: int) -> Needs:
        downloads: list[Download] = []
        blocks, complete, row = self._blocks_(), True, start
        while row < stop:
            block = blocks.at(row)
            row = blocks.at(stop - 1).stop if self.unit == "step" else block.stop
            rows = np.arange(block.first, min(row, stop) if self.unit == "prefix" else row)
            for wanted in self.byte_ranges(block.number, rows):
                more, settled = _find_downloads(wanted)
                downloads += more
                complete &= settled or (len(rows) == len(self) and not any(map(callable, more)))
        return downloads, complete

    def _walk_(self, start: int, stop: int) -> Iterator[Any]:
        if self.unit == "step":
            yield from super()._walk_(start, stop)
            return
        while start < stop:
            end = self._block_of_(start).stop if self.unit == "block" else start + 16 * page_length(self._layout_())
            yield from self[start : min(end, stop)]
            start = end


def _find_downloads(wanted: Any) -> Needs:
    """What to download for one of the ranges that `byte_ranges` gives."""
    if callable(wanted):
        return [wanted], False
    holder, start, stop = wanted
    if isinstance(holder, Column):
        return holder._needs_(int(start), int(stop)) if start < stop else ([], True)
    return ([locate_range(holder, int(start), int(stop))], False) if holder.remote else ([], True)


def _check_cuts(blocks: int | Sequence[int] | Ints, length: int) -> int | Ints:
    if isinstance(blocks, int | np.integer):
        at_least(1, blocks=blocks)
        return int(blocks)
    is_fixed = isinstance(blocks, np.ndarray) and not blocks.flags.writeable  # as what is mapped from an index is
    starts = np.asarray(blocks, np.int64) if is_fixed else np.array(blocks, np.int64)
    if not (length or starts.size):
        return 1
    if starts.ndim != 1 or starts[:1].tolist() != [0] or (np.diff(starts, append=length) < 0).any():
        raise ValueError(f"blocks must rise from row 0, and stay within the {length} rows.")
    return starts


def plain(identity: object) -> Hashable:
    """An identity in a form that is written alike in every process."""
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


def identity_on_disk(column: Column) -> Hashable:
    """What names a column's content in later runs too, so that a writer can tell whether it has written it before."""
    return key_on_disk(column._key_)
