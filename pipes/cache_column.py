"""A column whose steps are kept in the disk cache, in pieces."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from episodepipes.base.errors import DataError
from episodepipes.chain.filling import Fillable
from episodepipes.core.arrays import Array, Ints, Layout, copy_steps
from episodepipes.core.column import Column, Needs
from episodepipes.core.encoded import EncodedColumn
from episodepipes.pipes.cache_forms import Codec, Form, Plain, form_for
from episodepipes.reading.reader import StepReader
from episodepipes.storage.disk_cache import disk_cache
from episodepipes.storage.file import storage_errors
from episodepipes.storage.many_files import key_on_disk

_PIECE = 32 * 2**20  # bytes of a column that can be decoded in parts


def keep_on_disk(column: Column, codec: Codec | None, quality: int) -> "OnDisk":
    """A column that is on disk already is stored again only for another codec, or two would claim one entry."""
    form = Plain() if codec is None else form_for(codec, quality, column._layout_())
    if isinstance(column, OnDisk) and form in (Plain(), column.form):
        return column
    return OnDisk(column, form)


class OnDisk(Fillable):
    def __init__(self, column: Column, form: Form) -> None:
        self._column, self._length_, self._stable_, self.form = column, len(column), column._stable_, form
        self._key_ = (column._key_, repr(self.form)) if self.form.lossy else column._key_
        self._found: Layout | None = None
        self._piece = max(len(column), 1)
        if not (isinstance(column, EncodedColumn) and column.unit == "block" and len(column.blocks) < 2):
            self._found = column._layout_()
            self._piece = max(_PIECE // max(self._found.nbytes, 1), 1)

    @cached_property
    def _paths(self) -> dict[tuple[object, int], str]:
        return {}

    def _path(self, piece: range) -> str:
        disk = disk_cache()
        if (path := self._paths.get((disk, piece.start))) is None:
            path = disk.path("columns", (key_on_disk(self._column._key_), piece.start, self._piece, repr(self.form)))
            self._paths[disk, piece.start] = path
        return path

    def _layout_(self, near: int = 0) -> Layout:
        """From a stored piece if there is one, as some columns must be decoded to show it."""
        if self._found is None and (entry := disk_cache().open(self._path(range(0)))) is not None:
            with entry:
                header = Plain.header(entry)
            self._found = header and Layout(header.shape[1:], header.dtype)
        self._found = self._found or self._column._layout_()
        return self._found

    def _pieces(self, start: int, stop: int) -> Iterator[range]:
        firsts = range(start - start % self._piece, stop, self._piece)
        return (range(first, min(first + self._piece, len(self))) for first in firsts)

    def _needs_(self, start: int, stop: int) -> Needs:
        downloads = []
        for piece in self._pieces(start, stop):
            if not self._has_(piece):
                downloads += self._column._needs_(piece.start, piece.stop)[0]
        return downloads, self._piece >= len(self)

    def read(self, steps: Ints, out: Array) -> None:
        if out.dtype.hasobject or not out.nbytes:
            return self._column._fill_(steps, out)
        for piece in self._pieces(int(steps[0]), int(steps[-1]) + 1):
            begin, end = steps.searchsorted([piece.start, piece.stop]).tolist()
            some, rows = steps[begin:end], out[begin:end]
            if begin < end and not self._copied(piece, some, rows) and not self._made(piece, some, rows):
                self._column._fill_(some, rows)
                self.form.degrade(rows)

    def _copied(self, piece: range, steps: Ints, out: Array) -> bool:
        if (entry := disk_cache().open(self._path(piece))) is None:
            return False
        with entry, suppress(OSError):  # a failing disk is damage too
            return self.form.copied(entry, len(piece), steps - piece.start, out)
        return False

    def _made(self, piece: range, steps: Ints, out: Array) -> bool:
        """False if the piece cannot be stored, or holds damage, which may lie outside the steps that are wanted."""
        disk = disk_cache()
        if self.form == Plain() and len(piece) * out[:1].nbytes > disk.capacity // 2:
            disk.too_small("some columns are decoded again for each use")
            return False
        try:
            with disk.writing(self._path(piece)):
                if not self._copied(piece, steps, out):
                    copy_steps(self._stored(piece), steps - piece.start, out)
                    self.form.degrade(out)
        except DataError:
            return False
        except OSError as error:
            disk.unusable(error, "columns are decoded again for each use")
            return False
        return True

    def _stored(self, piece: range) -> Array:
        with (
            StepReader().episode(),
            storage_errors(repr(self._column)),
        ):  # so that its failure is not taken for the cache's
            values: Array = self._column[piece.start : piece.stop]
        parts = self.form.content(values)
        disk_cache().store(self._path(piece), sum(map(len, parts)), lambda entry: entry.writelines(parts))
        return values

    # For `run`.

    def _all_pieces_(self) -> list[range]:
        layout = self._layout_()
        return [] if layout.dtype.hasobject or not layout.nbytes else list(self._pieces(0, len(self)))

    def _has_(self, piece: range) -> bool:
        if (entry := disk_cache().open(self._path(piece))) is not None:
            entry.close()
        return entry is not None

    def _stored_share_(self) -> float:
        if self.form == Plain():
            return 1.0
        with StepReader().episode():
            step = self._column[:1]
        return sum(map(len, self.form.content(step))) / int(step.nbytes)

    def _fill_piece_(self, piece: range, *, wait: bool) -> bool:
        disk = disk_cache()
        with disk.required(), suppress(TimeoutError), disk.writing(self._path(piece), wait=wait) as mine:
            if mine and not self._has_(piece):
                self._stored(piece)
        return self._has_(piece)
