"""A sidecar's key that is not resident, taken from its mapped packs, so that no Python runs for an episode."""

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.blocks.cache import MemoryCache
from episodepipes.core.column import Column
from episodepipes.core.rows import locate
from episodepipes.reading.disk_forms import Plain
from episodepipes.reading.kept import FoundPiece, Kept, find_kept
from episodepipes.reading.plan import Cells, Wanted
from episodepipes.storage.file import File
from episodepipes.storage.saved_table import map_file

_STRETCH = 2**18  # bytes that are checked together
_MOST_PACKS = 2**14  # a process may have only some 65,000 mappings


class Mapped:
    """The address of each row of a table: its pack's number times 2**32, and its row there.

    A row has 0 until it has passed its checksum. The rows of pack 1 are padding.
    """

    def __init__(self, rows: int, layout: Layout) -> None:
        self.layout, self._addresses, self._lock = layout, np.zeros(rows, np.int64), threading.Lock()
        self._packs: list[Array] = [np.zeros((1, *layout.shape), layout.dtype)] * 2
        self._numbers: dict[File, int] = {}
        self._addresses[0] = 1 << 32

    @classmethod
    def like(cls, column: Column, rows: int, memory: MemoryCache) -> "Mapped | None":
        """The addresses for a key of such columns, if they lie uncoded on a disk and there is room."""
        if (kept := find_kept(column)) is None or not _may_map() or column._layout_() != kept._layout_():
            return None
        if not any(_is_mappable(kept, found) for found in kept.find_pieces()) or not memory.reserve(8 * rows):
            return None
        weakref.finalize(mapped := cls(rows, kept._layout_()), memory.reserve, -8 * rows).atexit = False
        return mapped

    def find_addresses(self, cells: Cells, origins: Ints, column_at: Callable[[int], Column]) -> Ints | None:
        """Those of the cells, in a line. None if any must be read the ordinary way, which also names what is wrong."""
        if (addresses := self._addresses.take(rows := cells.rows.ravel())).all():
            return addresses
        wanted = Wanted([Cells(rows[addresses == 0], None)], origins)
        with suppress(DataError):
            for place, part in wanted.by_episode:
                self._check_steps(column_at(place), wanted.steps[part], int(origins[place]))
        return addresses if (addresses := self._addresses.take(rows)).all() else None

    def take_rows(self, addresses: Ints, out: Array) -> None:
        numbers, rows = addresses >> 32, addresses & (2**32 - 1)
        starts = np.flatnonzero(np.diff(numbers, prepend=0))
        for number, (start, stop) in zip(numbers[starts].tolist(), pairwise([*starts.tolist(), len(out)]), strict=True):
            self._packs[number].take(rows[start:stop], 0, out[start:stop], "clip")

    def _check_steps(self, column: Column, wanted: Ints, origin: int) -> None:
        """Give addresses to the sound steps among these and their neighbours."""
        length = max(_STRETCH // self.layout.nbytes, 1)
        steps = (np.unique(wanted // length)[:, None] * length + np.arange(length)).ravel()
        kept, rows = locate(column, steps := steps[steps < len(column)])
        if not isinstance(kept, Kept) or column._timed_:
            return
        for found in kept.find_pieces():
            own = (rows >= found.rows.start) & (rows < found.rows.stop) & (self._addresses[origin + steps] == 0)
            if own.any() and found.layout == self.layout and (number := self._map_pack(kept, found)):
                distinct = np.unique(rows[own])
                if kept.read_piece(found, distinct, np.empty((len(distinct), *self.layout.shape), self.layout.dtype)):
                    self._addresses[origin + steps[own]] = rows[own] + (number << 32) + found.shift

    def _map_pack(self, kept: Kept, found: FoundPiece) -> int | None:
        if not _is_mappable(kept, found) or (file := kept.find_pack(found)) is None:
            return None
        with self._lock:
            if file not in self._numbers and len(self._packs) < _MOST_PACKS:
                start, stop = Plain().locate(count := found.piece.pack_rows, self.layout, range(count))[0]
                with file.open() as stream:
                    if stop > file.size or (data := map_file(stream, file.size)) is None:
                        return None
                self._packs.append(np.frombuffer(data[start:stop], self.layout.dtype).reshape(-1, *self.layout.shape))
                self._numbers[file] = len(self._packs) - 1
        return self._numbers.get(file)


def _is_mappable(kept: Kept, found: FoundPiece) -> bool:
    file = kept.find_pack(found)
    return file is not None and not file.remote and found.piece.form[0] is None and found.layout.dtype.kind not in "SU"


def _may_map() -> bool:
    """Under a limit on address space, the packs would leave none for the program."""
    if sys.platform == "win32":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY
