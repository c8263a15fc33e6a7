"""The arrays of an npz archive, as lazy columns."""

import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import deflate
import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.column import Column
from episodepipes.core.errors import DataError
from episodepipes.formats import npy
from episodepipes.storage.blocks import BlockColumn
from episodepipes.storage.file import File, read_into

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extra field
_READ_WHOLE = 256 * 1024  # an uncompressed member up to this size is read whole, which lets its checksum be checked
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # flags
_BEST_RATIO = 1032  # that deflate can reach


@dataclass(frozen=True, slots=True)
class Member:
    """Where one array lies in its archive."""

    file: File
    key: str
    offset: int
    stored_size: int
    size: int
    compressed: bool
    crc: int
    header: npy.Header

    def column(self, *, per_step: bool, verify: bool) -> Column:
        """The array as a column: of its rows, or of one step that is the whole array."""
        header = self.header
        plain = not (self.compressed or header.fortran or header.dtype.hasobject) and header.dtype.isnative
        if per_step and plain and self.size > _READ_WHOLE and not verify:
            return RangeColumn(self)
        return MemberColumn(self, per_step)

    def check(self, crc: int) -> None:
        if crc != self.crc:
            raise DataError("its checksum is wrong, so the file is damaged")


class MemberColumn(BlockColumn):
    """A member that is read whole, checked, and cached."""

    def __init__(self, member: Member, per_step: bool) -> None:
        shape = member.header.shape if per_step else (1, *member.header.shape)
        super().__init__(shape[0], shape[1:], member.header.native)
        self._member = member
        self._key = f"{member.file.url}\0{member.file.version}\0{member.offset}\0{member.crc}\0{per_step}"

    def _decode(self) -> Array:
        member = self._member
        data = bytearray(member.stored_size)
        with _naming(member.file, member.key):
            with member.file.open() as stream:
                _fill(stream, member.offset, memoryview(data))
            if member.compressed:
                data = deflate.deflate_decompress(data, member.size)
            member.check(deflate.crc32(data))
            return npy.loads(data).reshape(self.shape)


class RangeColumn(Column):
    """A large uncompressed member, of which only the wanted rows are read."""

    def __init__(self, member: Member) -> None:
        super().__init__(member.header.shape[0], member.header.shape[1:], member.header.dtype)
        self._member = member

    def read(self, steps: Ints, out: Array) -> None:
        member, target = self._member, out.reshape(-1).view(np.uint8).data
        row, first = len(target) // len(steps), member.offset + member.header.size
        contiguous = steps[-1] - steps[0] == len(steps) - 1
        cuts = [] if contiguous else (np.flatnonzero(np.diff(steps) != 1) + 1).tolist()
        with _naming(member.file, member.key), member.file.open() as stream:
            for begin, end in zip([0, *cuts], [*cuts, len(steps)], strict=True):
                _fill(stream, first + int(steps[begin]) * row, target[begin * row : end * row])
            if len(steps) == len(self):
                stream.seek(member.offset)
                member.check(deflate.crc32(target, deflate.crc32(stream.read(member.header.size))))


def read_members(file: File, wanted: Callable[[str], bool], max_bytes: int) -> tuple[dict[str, Member], list[str]]:
    """The wanted members, from their headers alone, and the keys of all."""
    with file.open() as stream:
        entries = _directory(file, stream)
        members = {}
        for key, entry in entries.items():
            if wanted(key):
                with _naming(file, key):
                    members[key] = _member(file, stream, key, entry, max_bytes)
    return members, list(entries)


def _directory(file: File, stream: IO[bytes]) -> dict[str, zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        stream.seek(0)  # zipfile reports a failed read as a bad file; this raises it as what it is
        raise DataError(f"{file}: {_diagnosis(stream.read(64), error)}.") from error
    arrays = {}
    for entry in entries:
        if b"PK\1\2" in entry.comment + entry.extra:  # a wrong length has swallowed the entries that follow
            raise DataError(f"{file}: the archive's directory is damaged.")
        if entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX/"):
            arrays[entry.filename.removesuffix(".npy")] = entry
        else:
            with _naming(file, entry.filename):
                _data_offset(stream, entry)  # it could be an array whose name is damaged
    if not arrays:
        raise DataError(f"{file}: the archive holds no arrays.")
    return arrays


def _diagnosis(start: bytes, error: Exception) -> str:
    if not start:
        return "the file is empty"
    if start.startswith(b"PK"):
        return f"the npz is cut short or damaged ({error})"
    if start.startswith(b"\x93NUMPY"):
        return "this is a single array from np.save, not an npz archive"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data; run git lfs pull"
    return "not an npz archive"


def _member(file: File, stream: IO[bytes], key: str, entry: zipfile.ZipInfo, max_bytes: int) -> Member:
    compressed = entry.compress_type == zipfile.ZIP_DEFLATED
    if entry.flag_bits & _ENCRYPTED or not (compressed or entry.compress_type == zipfile.ZIP_STORED):
        raise DataError("it is encrypted, or compressed otherwise than NumPy does; save it again with np.savez")
    offset = _data_offset(stream, entry)

    def start(count: int) -> bytes:
        stream.seek(offset)
        data = stream.read(min(entry.compress_size, 2 * count + 512))  # deflate's tables come first
        return zlib.decompressobj(-15).decompress(data, count) if compressed else data

    first = start(256)
    header = npy.read_header(first if (size := npy.header_size(first)) <= len(first) else start(size))
    if (claimed := max(header.data_size, entry.file_size - size)) > max_bytes:
        raise DataError(
            f"its header claims {claimed:,} bytes, past the limit of {max_bytes:,}; if that is right, raise max_bytes="
        )
    if entry.file_size > entry.compress_size * (_BEST_RATIO if compressed else 1):
        raise DataError(f"{entry.compress_size:,} stored bytes cannot hold the {entry.file_size:,} that it claims")
    if not header.dtype.hasobject and header.data_size != entry.file_size - size:
        raise DataError(f"its header claims {header.data_size:,} bytes, but it holds {entry.file_size - size:,}")
    return Member(file, key, offset, entry.compress_size, entry.file_size, compressed, entry.CRC, header)


def _data_offset(stream: IO[bytes], entry: zipfile.ZipInfo) -> int:
    """Where a member's bytes start, going by its own header, which must agree with the directory."""
    if not 0 <= entry.header_offset <= stream.seek(0, os.SEEK_END) - entry.compress_size - _LOCAL_HEADER.size:
        raise DataError("it lies outside the file, which is damaged")
    stream.seek(entry.header_offset)
    signature, name_size, extra_size = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
    if signature != b"PK\3\4" or stream.read(name_size) != name:
        raise DataError("its zip header is damaged")
    return int(entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size)


def _fill(stream: IO[bytes], offset: int, out: memoryview) -> None:
    if not read_into(stream, offset, out):
        raise DataError("the file ends in the middle of it")


@contextmanager
def _naming(file: File, key: str) -> Iterator[None]:
    try:
        yield
    except (zlib.error, deflate.DeflateError) as error:
        raise DataError(f'{file}: "{key}": it does not decompress, so the file is damaged.') from error
    except DataError as error:
        raise DataError(f'{file}: "{key}": {error}.') from error.__cause__
