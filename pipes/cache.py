"""Decoded steps on disk."""

import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from episodepipes.base.errors import DataError, lists_of_names
from episodepipes.chain.bases import Context, Map
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import ArrayColumn, Column, Needs, copy_steps
from episodepipes.core.episode import Episode, expect_episode, keys_under, missing_key
from episodepipes.formats import npy
from episodepipes.formats.stored import RangeColumn, bytes_of
from episodepipes.reading.encoded import EncodedColumn
from episodepipes.reading.fetch import scratch_reading
from episodepipes.storage.disk_cache import disk_cache

_PIECE = 32 * 2**20  # bytes of a column that can be decoded in parts


@dataclass(eq=False)
class cache(Map[Episode, Episode]):
    """Keep `keys`, or all columns that need decoding, in the disk cache once they are decoded, and map them from there.

    After a first pass, a full shuffle of video or compressed npz costs only copying, whatever the memory. All ranks
    on a machine share the work. What comes straight from a file serves later runs too, until the file changes; what
    a function of yours made serves only this pipe, as nothing shows when a function has changed.

    >>> import numpy as np, episodepipes as ep
    >>> np.savez_compressed(folder / "0.npz", image=np.arange(9))
    >>> (ep.list_files(folder, "*.npz") | ep.read_npz() | ep.cache(["image"])).peek()["image"][2:4]
    array([2, 3])
    """

    keys: Sequence[str] | None = None

    constant = True
    _any_thread_ = True

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)

    def apply(self, item: Episode, context: Context) -> Episode:
        episode = expect_episode(item, self)
        chosen = [key for key in episode if not isinstance(episode[key], ArrayColumn | RangeColumn)]
        if self.keys is not None:
            chosen = [key for name in self.keys for key in keys_under(name, episode.columns)]
            for name in self.keys:
                if not keys_under(name, chosen):
                    raise missing_key(episode, name)
        return replace(episode, columns={**episode.columns, **{key: OnDisk(episode[key]) for key in chosen}})


class OnDisk(Column):
    """Each piece is an npy file. It is mapped only during a read, so no count of episodes runs out of descriptors."""

    def __init__(self, column: Column) -> None:
        self._column, self._length_, self._key_ = column, len(column), column._key_
        self._found: Layout | None = None
        self._piece = len(column)
        self._stable_ = column._stable_
        if not (isinstance(column, EncodedColumn) and column.unit == "block" and column._blocks_ is None):
            self._found = column._layout_()
            self._piece = max(_PIECE // max(self._found.nbytes, 1), 1)

    def _path(self, first: int) -> str:
        return disk_cache().path("columns", (self._key_, first, self._piece))

    def _layout_(self) -> Layout:
        """From a stored piece if there is one, as some columns must be decoded to show it."""
        if self._found is None and (entry := disk_cache().open(self._path(0))) is not None:
            with entry:
                header = _header(entry.read(npy.LONGEST_HEADER))
            self._found = header and Layout(header.shape[1:], header.dtype)
        self._found = self._found or self._column._layout_()
        return self._found

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        return (
            (first, min(first + self._piece, len(self)))
            for first in range(start - start % self._piece, stop, self._piece)
        )

    def _needs_(self, start: int, stop: int) -> Needs:
        downloads = []
        for first, end in self._pieces(start, stop):
            if (entry := disk_cache().open(self._path(first))) is None:
                downloads += self._column._needs_(first, end)[0]
            else:
                entry.close()
        return downloads, self._piece >= len(self)

    def read(self, steps: Ints, out: Array) -> None:
        if out.dtype.hasobject or not out.nbytes:
            return self._column._fill_(steps, out)
        for first, stop in self._pieces(int(steps[0]), int(steps[-1]) + 1):
            begin, end = steps.searchsorted([first, stop]).tolist()
            some, rows = steps[begin:end], out[begin:end]
            if begin < end and not self._copied(first, stop, some, rows) and not self._made(first, stop, some, rows):
                self._column._fill_(some, rows)

    def _copied(self, first: int, stop: int, steps: Ints, out: Array) -> bool:
        if (entry := disk_cache().open(self._path(first))) is None:
            return False
        with entry:
            header = _header(entry.read(npy.LONGEST_HEADER))
            if header is None or header[:3] != ((stop - first, *out.shape[1:]), False, out.dtype):
                return False
            if entry.seek(0, 2) != header.size + header.data_size:
                return False
            mapped = mmap.mmap(entry.fileno(), 0, access=mmap.ACCESS_READ)
        copy_steps(np.ndarray(header.shape, header.dtype, mapped, header.size), steps - first, out)
        return True

    def _made(self, first: int, stop: int, steps: Ints, out: Array) -> bool:
        """False if the piece cannot be stored, or holds damage, which may lie outside the steps that are wanted."""
        disk, path = disk_cache(), self._path(first)
        if (stop - first) * out[:1].nbytes > disk.capacity // 2:
            disk.too_small("some columns are decoded again for each use")
            return False
        try:
            with disk.writing(path):
                if not self._copied(first, stop, steps, out):
                    with scratch_reading():
                        values = self._column[first:stop]
                    header = npy.header_of(values)

                    def fill(entry: IO[bytes]) -> None:
                        entry.writelines([header, bytes_of(values)])

                    copy_steps(values, steps - first, out)
                    disk.store(path, len(header) + values.nbytes, fill)
        except DataError:
            return False
        except OSError as error:
            disk.unusable(error, "columns are decoded again for each use")
            return False
        return True


def _header(start: bytes) -> npy.Header | None:
    try:
        return npy.read_header(start)
    except DataError:
        return None
