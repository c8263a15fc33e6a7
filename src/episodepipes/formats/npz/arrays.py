"""The arrays of an npz archive, as lazy columns."""

import math
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, cast

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    ChangedError,
    CodecError,
    Column,
    DataError,
    EncodedColumn,
    File,
    Ints,
    Session,
    WholeArray,
)
from episodepipes.formats.common import npy, zips
from episodepipes.formats.common.errors import check_claim, naming, placeholder
from episodepipes.formats.common.notes import Note, decode_note
from episodepipes.formats.common.stored import READ_WHOLE, RangeColumn, bytes_of
from episodepipes.libraries import deflate, ml_dtypes

NOT_ARRAYS = "__MACOSX/"  # where a Mac's archiver puts files of its own


@dataclass(frozen=True, slots=True)
class NpzArray:
    file: File
    key: str
    member: zips.Member
    header: npy.Header
    verify: bool
    note: Note

    @property
    def rows(self) -> int | None:
        return self.header.shape[0] if self.header.shape else None

    @contextmanager
    def open_member(self) -> Iterator[tuple[IO[bytes], zips.Member]]:
        """The file, and the array's place in it. A file that was replaced serves if this array is the same in it,
        so adding a column disturbs no reader, and none gets a mixture of two episodes.
        """
        with self.file.open_latest() as (stream, latest):
            member = self.member if latest is self.file else self._find_moved_member(stream)
            with naming(self.file, self.key):
                yield stream, member

    def _find_moved_member(self, stream: IO[bytes]) -> zips.Member:
        with suppress(DataError, KeyError):
            member = zips.member(stream, _entries(self.file, stream)[self.key], "np.savez")
            if replace(member, offset=0) == replace(self.member, offset=0):
                return member
        raise ChangedError(f"{self.file}: the file changed after it was listed; build the pipe again.")

    @property
    def byte_range(self) -> tuple[File, int, int]:
        return self.file, self.member.offset, self.member.offset + self.member.stored_size

    def values(self) -> Array:
        return self.file.following(self._load).astype(self.dtype, copy=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.note.is_bfloat16 and self.header.dtype == np.float32:
            with suppress(CodecError):  # where ml_dtypes has no wheel
                return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
        return self.header.native

    def _load(self) -> Array:
        with self.open_member() as (stream, member):
            return npy.loads(member.whole(stream))

    def column(self, *, per_step: bool) -> Column:
        header, member = self.header, self.member
        plain = not (member.compressed or header.fortran or header.dtype.hasobject) and header.dtype == self.dtype
        if per_step and plain and member.size > READ_WHOLE and not self.verify:
            return _MemberRows(self)
        return _WholeMember(self, per_step)


class _WholeMember(EncodedColumn, WholeArray):
    returns_new = True

    def __init__(self, array: NpzArray, per_step: bool) -> None:
        shape, member = array.header.shape if per_step else (1, *array.header.shape), array.member
        identity = array.file, member.offset, member.crc, per_step
        super().__init__(shape[0], shape[1:], array.dtype, identity=identity)
        self.array = array

    def by_rows(self) -> Column:
        return self.array.column(per_step=True)

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [self.array.byte_range]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> Array:
        return self.array.values().reshape(self.shape)


class _MemberRows(RangeColumn):
    def __init__(self, array: NpzArray) -> None:
        header = array.header
        super().__init__(array.file, array.key, array.member.offset + header.size, header.shape, header.dtype)
        self.array = array

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        self._file.following(partial(super().decode, block, rows, out, session))

    @contextmanager
    def _open_array(self) -> Iterator[tuple[IO[bytes], int]]:
        with self.array.open_member() as (stream, member):
            yield stream, member.offset + self.array.header.size

    def _check(self, stream: IO[bytes], offset: int, whole: Array) -> None:
        stream.seek(offset - self.array.header.size)
        header = stream.read(self.array.header.size)
        self.array.member.check(deflate.crc32(bytes_of(whole), deflate.crc32(header)))


def stored_array(column: Column) -> NpzArray | None:
    """The array of an npz file that the column is, if any."""
    return column.array if isinstance(column, _WholeMember | _MemberRows) else None


def read_arrays(
    file: File, choose: Callable[[list[str]], list[str]], max_bytes: int, verify: bool
) -> dict[str, NpzArray]:
    """The arrays that `choose` picks from the keys of all, from their headers alone."""
    return file.following(partial(_arrays, file, choose, max_bytes, verify))


def _arrays(file: File, choose: Callable[[list[str]], list[str]], max_bytes: int, verify: bool) -> dict[str, NpzArray]:
    with file.open_latest() as (stream, file):
        entries = _entries(file, stream)
        arrays = {}
        for key in choose(list(entries)):
            with naming(file, key):
                member = zips.member(stream, entries[key], "np.savez")
                header = _header(stream, member, max_bytes)
                arrays[key] = NpzArray(file, key, member, header, verify, decode_note(entries[key].comment))
    return arrays


def all_arrays(file: File) -> dict[str, NpzArray]:
    """Every array of the file, of whatever size, from the headers alone."""
    return read_arrays(file, list, sys.maxsize, verify=False)


def is_npz(file: File) -> bool:
    """A torch file is a zip archive too, but holds no npy array."""
    with suppress(DataError), file.open_latest() as (stream, _):
        return bool(_entries(file, stream))
    return False


def all_entries(file: File, stream: IO[bytes]) -> list[zipfile.ZipInfo]:
    return zips.directory(file, stream, _diagnose)


def _entries(file: File, stream: IO[bytes]) -> dict[str, zipfile.ZipInfo]:
    arrays = {}
    for entry in all_entries(file, stream):
        if entry.filename.endswith(".npy") and not entry.filename.startswith(NOT_ARRAYS):
            arrays[entry.filename.removesuffix(".npy")] = entry
        else:
            with naming(file, entry.filename):
                zips.data_offset(stream, entry)  # it could be an array whose name is damaged
    if not arrays:
        raise DataError(f"{file}: the archive holds no arrays.")
    return arrays


def _diagnose(start: bytes, error: Exception) -> str:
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
    too_many = math.prod(header.shape) > member.size  # a pickled object takes a byte at least
    if too_many if header.dtype.hasobject else header.data_size != member.size - size:
        raise DataError(f"its header claims {header.data_size:,} bytes, but it holds {member.size - size:,}")
    return header
