"""The disk as a backing of the cache, and the column whose steps are kept there, in pieces."""

import errno
import math
import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.blocks.cache import Cache
from episodepipes.core.column import SMALL_STEP, Column, Needs, fill_steps
from episodepipes.core.computed import Computed
from episodepipes.core.encoded import EncodedColumn
from episodepipes.reading.disk_forms import Form, Plain
from episodepipes.reading.reader import StepReader
from episodepipes.storage.disk_cache import DiskCache, disk_cache
from episodepipes.storage.file import storage_errors
from episodepipes.storage.many_files import key_on_disk

_PIECE = 32 * 2**20  # bytes of a column that can be decoded in parts


class DiskEntry(NamedTuple):
    """The file that holds a block of `length` steps."""

    path: str
    length: int


@dataclass
class DiskUser:
    """What the columns of one `cache` stage have in common.

    They evict nothing that was used `since` the stage was made. In a shuffle of more than fits, each step would
    otherwise decode and write a whole piece, only to evict one that is wanted as soon.
    """

    reader: StepReader = field(default_factory=StepReader)
    since: float = field(default_factory=time.time)
    found_full: bool = False
    """Set once a piece has found no room. The missing pieces are then read as if there were no cache."""


class DiskBacking(Cache[DiskEntry]):
    """Blocks as files of one `form`. A claim holds among all processes of the machine.

    No entry that was used after the time `spare` makes way for them.
    """

    def __init__(self, disk: DiskCache, form: Form, spare: float = math.inf) -> None:
        self._disk, self._form, self._spare, self.capacity = disk, form, spare, disk.capacity

    def get(self, key: DiskEntry, rows: Ints, out: Array) -> bool:
        if (entry := self._disk.open(key.path)) is None:
            return False
        with entry, suppress(OSError):  # a failing disk is damage too
            return self._form.copy_steps(entry, key.length, rows, out)
        return False

    def put(self, key: DiskEntry, block: Array) -> None:
        parts = self._form.content(block)
        self._disk.store(key.path, sum(map(len, parts)), lambda entry: entry.writelines(parts), spare=self._spare)

    def claim(self, key: DiskEntry, *, wait: bool, rank: int = 0) -> AbstractContextManager[bool]:
        return self._disk.writing(key.path, wait=wait)

    def _copy_made(self, block: Array, rows: Ints, out: Array) -> None:
        super()._copy_made(block, rows, out)
        self._form.degrade(out)


def keep_on_disk(column: Column, form: Form, user: DiskUser) -> "OnDisk":
    """A column that is on disk already is stored again only in another form, or two would claim one entry."""
    if isinstance(column, OnDisk) and form in (Plain(), column.form):
        return column
    return OnDisk(column, form, user)


class OnDisk(Column):
    """Another column's steps, which are decoded once for each piece. A stored piece opens none of its files."""

    def __init__(self, column: Column, form: Form, user: DiskUser) -> None:
        self._column, self.form, self._user, self._stable_ = column, form, user, column._stable_
        self._key_ = (column._key_, repr(form)) if form.lossy else column._key_
        blocks = column.blocks if isinstance(column, EncodedColumn) and column.unit == "block" else ()
        self._in_one_piece = len(blocks) == 1 or (isinstance(column, Computed) and column.whole)
        self._timed_, self._identity_ = column._timed_, column
        self._layout: Layout | None = None
        self._paths: dict[Hashable, str] = {}

    def read(self, steps: Ints, out: Array) -> None:
        if out.dtype.hasobject or not out.nbytes:
            fill_steps(self._column, steps, out)
            return
        for piece in self._pieces_over(int(steps[0]), int(steps[-1]) + 1):
            begin, end = steps.searchsorted([piece.start, piece.stop]).tolist()
            some, rows = steps[begin:end], out[begin:end]
            if begin < end and not self._read_piece(piece, some - piece.start, rows):
                fill_steps(self._column, some, rows)
                self.form.degrade(rows)

    def _read_piece(self, piece: range, rows: Ints, out: Array) -> bool:
        """False if the piece cannot be stored, or holds damage, which may lie outside the rows that are wanted."""
        backing, entry = DiskBacking(disk := disk_cache(), self.form, self._user.since), self._entry(piece)
        if self._user.found_full:
            return backing.get(entry, rows, out)
        if isinstance(self.form, Plain) and len(piece) * out[:1].nbytes > backing.capacity // 2:
            if not (found := backing.get(entry, rows, out)):
                disk.too_small("some columns are decoded again for each use")
            return found
        try:
            return backing.get_or_make(entry, rows, out, partial(self._decode_piece, piece))
        except DataError:
            return False
        except OSError as error:
            self._user.found_full |= error.errno in (errno.ENOSPC, errno.EDQUOT)
            disk.unusable(error, "the steps that it lacks are decoded again for each use")
            return False

    def _decode_piece(self, piece: range) -> Array:
        with self._user.reader.episode(), storage_errors(repr(self._column)):  # lest a failure pass for the cache's
            values: Array = self._column[piece.start : piece.stop]
        return values

    def _pieces_over(self, start: int, stop: int) -> Iterator[range]:
        length = max(len(self) if self._in_one_piece else _PIECE // max(self._layout_().nbytes, 1), 1)
        return (range(first, min(first + length, len(self))) for first in range(start - start % length, stop, length))

    def _entry(self, piece: range) -> DiskEntry:
        disk = disk_cache()
        if (path := self._paths.get((disk, piece.start))) is None:
            name = key_on_disk(self._column._key_), piece.start, self._in_one_piece or _PIECE, repr(self.form)
            path = self._paths[disk, piece.start] = disk.path("columns", name)
        return DiskEntry(path, len(piece))

    def _fresh_(self, steps: Ints) -> Array:
        return self._column._fresh_(steps)

    def _between_(self, steps: Ints, later: Ints) -> Column | None:
        """Only the steps are stored, so pictures are read at the nearest of those."""
        return self._column._between_(steps, later) if self._layout_().nbytes <= SMALL_STEP else None

    def __len__(self) -> int:
        return len(self._column)

    def _layout_(self, near: int = 0) -> Layout:
        """From the first piece if that is stored, as some columns must be opened or decoded to show it."""
        if self._layout is None and (entry := disk_cache().open(self._entry(range(0)).path)) is not None:
            with entry:
                self._layout = self.form.read_layout(entry)
        self._layout = self._layout or self._column._layout_(near)
        return self._layout

    def _needs_(self, start: int, stop: int) -> Needs:
        downloads, pieces, full = [], list(self._pieces_over(start, stop)), self._user.found_full
        for piece in pieces:
            if not self.has(piece):
                steps = range(max(piece.start, start), min(piece.stop, stop)) if full else piece
                downloads += self._column._needs_(steps.start, steps.stop)[0]
        return downloads, not full and len(pieces[0]) == len(self)

    # For filling the cache ahead of training.

    def pieces(self) -> list[range]:
        """All that can be stored."""
        layout = self._layout_()
        return [] if layout.dtype.hasobject or not layout.nbytes else list(self._pieces_over(0, len(self)))

    def has(self, piece: range) -> bool:
        if (entry := disk_cache().open(self._entry(piece).path)) is not None:
            entry.close()
        return entry is not None

    def guess_share(self) -> float:
        """A guess at its bytes on disk over those in memory."""
        if isinstance(self.form, Plain):
            return 1.0
        with self._user.reader.episode():
            step = self._column[:1]
        return sum(map(len, self.form.content(step))) / int(step.nbytes)

    def store(self, piece: range, *, wait: bool) -> bool:
        """False if the piece is still missing, since another process is at it. With `wait`, that one is stuck."""
        backing, entry = DiskBacking(disk := disk_cache(), self.form), self._entry(piece)
        with disk.required(), suppress(TimeoutError), backing.claim(entry, wait=wait) as claimed:
            if claimed and not self.has(piece):
                backing.put(entry, self._decode_piece(piece))
        return self.has(piece)
