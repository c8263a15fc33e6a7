"""The arrays of an npz archive, as lazy columns."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import deflate

from episodepipes.core.arrays import Array
from episodepipes.core.column import Column
from episodepipes.core.errors import DataError
from episodepipes.formats import npy, zips
from episodepipes.formats.stored import READ_WHOLE, RangeColumn, bytes_of, check_claim, placeholder
from episodepipes.storage.blocks import BlockColumn
from episodepipes.storage.file import File


@dataclass(frozen=True, slots=True)
class NpzArray:
    file: File
    key: str
    member: zips.Member
    header: npy.Header
    verify: bool

    @property
    def rows(self) -> int | None:
        return self.header.shape[0] if self.header.shape else None

    def column(self, *, per_step: bool) -> Column:
        header, member = self.header, self.member
        plain = not (member.compressed or header.fortran or header.dtype.hasobject) and header.dtype.isnative
        if per_step and plain and member.size > READ_WHOLE and not self.verify:
            return _InRanges(self)
        return _Whole(self, per_step)


class _Whole(BlockColumn):
    def __init__(self, array: NpzArray, per_step: bool) -> None:
        shape = array.header.shape if per_step else (1, *array.header.shape)
        super().__init__(shape[0], shape[1:], array.header.native)
        self._array = array
        self._key = f"{array.file._stamp}\0{array.member.offset}\0{array.member.crc}\0{per_step}"

    def _decode(self) -> Array:
        array = self._array
        with zips.naming(array.file, array.key), array.file.open() as stream:
            return npy.loads(array.member.whole(stream)).reshape(self.shape)


class _InRanges(RangeColumn):
    def __init__(self, array: NpzArray) -> None:
        header = array.header
        super().__init__(array.file, array.key, array.member.offset + header.size, header.shape, header.dtype)
        self._member = array.member

    def _check(self, stream: IO[bytes], whole: Array) -> None:
        stream.seek(self._member.offset)
        header = stream.read(self._offset - self._member.offset)
        self._member.check(deflate.crc32(bytes_of(whole), deflate.crc32(header)))


def read_arrays(
    file: File, choose: Callable[[list[str]], list[str]], max_bytes: int, verify: bool
) -> dict[str, NpzArray]:
    """The arrays that `choose` picks from the keys of all, from their headers alone."""
    with file.open() as stream:
        entries = _entries(file, stream)
        arrays = {}
        for key in choose(list(entries)):
            with zips.naming(file, key):
                member = zips.member(stream, entries[key], "np.savez")
                arrays[key] = NpzArray(file, key, member, _header(stream, member, max_bytes), verify)
    return arrays


def _entries(file: File, stream: IO[bytes]) -> dict[str, zipfile.ZipInfo]:
    arrays = {}
    for entry in zips.directory(file, stream, _diagnosis):
        if entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX/"):
            arrays[entry.filename.removesuffix(".npy")] = entry
        else:
            with zips.naming(file, entry.filename):
                zips.data_offset(stream, entry)  # it could be an array whose name is damaged
    if not arrays:
        raise DataError(f"{file}: the archive holds no arrays.")
    return arrays


def _diagnosis(start: bytes, error: Exception) -> str:
    if start.startswith(b"PK"):
        return f"the npz is cut short or damaged ({error})"
    if start.startswith(b"\x93NUMPY"):
        return "this is a single array from np.save, not an npz archive"
    return placeholder(start) or "not an npz archive"


def _header(stream: IO[bytes], member: zips.Member, max_bytes: int) -> npy.Header:
    first = member.head(stream, 256)
    header = npy.read_header(first if (size := npy.header_size(first)) <= len(first) else member.head(stream, size))
    check_claim(max(header.data_size, member.size - size), max_bytes)
    member.check_size()
    if not header.dtype.hasobject and header.data_size != member.size - size:
        raise DataError(f"its header claims {header.data_size:,} bytes, but it holds {member.size - size:,}")
    return header
