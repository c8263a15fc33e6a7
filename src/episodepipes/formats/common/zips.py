"""The members of a zip archive, which npz and torch files both are."""

import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from episodepipes.extending import DataError, File
from episodepipes.libraries import deflate

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extra field
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # flags
_BEST_RATIO = 1032  # that deflate can reach


@dataclass(frozen=True, slots=True)
class Member:
    """Where a member's bytes lie in their file."""

    offset: int
    stored_size: int
    size: int
    compressed: bool
    crc: int | None

    def head(self, stream: IO[bytes], count: int) -> bytes:
        """Read at least the member's first `count` bytes, if it has so many."""
        stream.seek(self.offset)
        data = stream.read(min(self.stored_size, 2 * count + 512))  # deflate's tables come first
        if not self.compressed:
            return data
        with _deflate_errors():
            return zlib.decompressobj(-15).decompress(data, count)

    def whole(self, stream: IO[bytes]) -> bytearray:
        """Read all the member's bytes, and check them."""
        data = bytearray(self.stored_size)
        fill(stream, self.offset, memoryview(data))
        if self.compressed:
            with _deflate_errors():
                data = deflate.deflate_decompress(data, self.size)
        self.check(deflate.crc32(data))
        return data

    def check(self, crc: int) -> None:
        if self.crc is not None and crc != self.crc:
            raise DataError("its checksum is wrong, so the file is damaged")

    def check_size(self) -> None:
        if self.size > self.stored_size * (_BEST_RATIO if self.compressed else 1):
            raise DataError(f"{self.stored_size:,} stored bytes cannot hold the {self.size:,} that it claims")


def directory(file: File, stream: IO[bytes], diagnosis: Callable[[bytes, Exception], str]) -> list[zipfile.ZipInfo]:
    """The archive's entries. `diagnosis` says, from its first bytes, what a file that has none is."""
    try:
        entries = _list_entries(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        stream.seek(0)  # zipfile reports a failed read as a bad file; this raises it as what it is
        raise DataError(f"{file}: {diagnosis(stream.read(64), error)}.") from error
    if any(b"PK\1\2" in entry.comment + entry.extra for entry in entries):  # a wrong length swallowed later entries
        raise DataError(f"{file}: the archive's directory is damaged.")
    return entries


def _list_entries(stream: IO[bytes]) -> list[zipfile.ZipInfo]:
    """ASCII names are tried first, since the codec of a zip's own code page is written in Python."""
    with suppress(UnicodeDecodeError), zipfile.ZipFile(stream, metadata_encoding="ascii") as archive:
        return archive.infolist()
    with zipfile.ZipFile(stream) as archive:
        return archive.infolist()


def member(stream: IO[bytes], entry: zipfile.ZipInfo, writer: str) -> Member:
    compressed = entry.compress_type == zipfile.ZIP_DEFLATED
    if entry.flag_bits & _ENCRYPTED or not (compressed or entry.compress_type == zipfile.ZIP_STORED):
        raise DataError(f"it is encrypted, or compressed otherwise than by deflate; save it again with {writer}")
    return Member(data_offset(stream, entry), entry.compress_size, entry.file_size, compressed, entry.CRC)


def data_offset(stream: IO[bytes], entry: zipfile.ZipInfo) -> int:
    """Where a member's bytes start, going by its own header, which must agree with the directory."""
    if not 0 <= entry.header_offset <= stream.seek(0, os.SEEK_END) - entry.compress_size - _LOCAL_HEADER.size:
        raise DataError("it lies outside the file, which is damaged")
    stream.seek(entry.header_offset)
    signature, name_size, extra_size = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    is_utf8 = entry.flag_bits & _UTF8_NAME or entry.orig_filename.isascii()
    name = entry.orig_filename.encode("utf-8" if is_utf8 else "cp437")
    if signature != b"PK\3\4" or stream.read(name_size) != name:
        raise DataError("its zip header is damaged")
    return int(entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size)


def fill(stream: IO[bytes], offset: int, out: memoryview) -> None:
    stream.seek(offset)
    while len(out) and (count := stream.readinto(out)):  # type: ignore[attr-defined]
        out = out[count:]
    if len(out):
        raise DataError("the file ends in the middle of it")


@contextmanager
def _deflate_errors() -> Iterator[None]:
    try:
        yield
    except (zlib.error, deflate.DeflateError) as error:
        raise DataError("it does not decompress, so the file is damaged") from error
