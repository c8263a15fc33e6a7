"""Writing npz archives, in which a member of another archive is copied as it is."""

import copy
import io
import zipfile
from collections.abc import Iterator
from typing import IO, Any, Self

import numpy as np

from episodepipes.extending import Array, DataError, Meaning
from episodepipes.formats.common import zips
from episodepipes.formats.common.notes import Note, encode_note
from episodepipes.formats.npz.arrays import NOT_ARRAYS, NpzArray
from episodepipes.libraries import deflate

_PIECE = 2**20
_SAMPLE = 32 * 1024
_LONGEST_COMMENT = 2**16 - 1
_SIZES_FOLLOW = 0x8  # a flag


class NpzWriter:
    """`zipfile` writes the headers and the directory. It could only write a member by compressing it, and slowly."""

    def __init__(self, stream: IO[bytes], comment: bytes = b"") -> None:
        self._stream, self._archive = stream, zipfile.ZipFile(stream, "w")
        self._archive.comment = comment

    def add(self, key: str, array: Array, meaning: Meaning | None = None, *, compress: bool) -> None:
        file, widened = io.BytesIO(), array.dtype.name == "bfloat16"
        np.lib.format.write_array(file, array.astype(np.float32) if widened else array, allow_pickle=False)
        data: Any = file.getbuffer()
        size, crc, compress = len(data), deflate.crc32(data), compress and _shrinks(data)
        data = deflate.deflate_compress(data, 6) if compress else data
        self._begin(_entry(key, zips.Member(0, len(data), size, compress, crc), Note(meaning or Meaning(), widened)))
        self._stream.write(data)

    def add_stored(self, key: str, array: NpzArray, meaning: Meaning) -> None:
        self._begin(_entry(key, array.member, Note(meaning, array.note.is_bfloat16)))
        for piece in _pieces_of(array):
            self._stream.write(piece)

    def copy(self, source: IO[bytes], entry: zipfile.ZipInfo) -> None:
        """Copy any member of another archive, with its name, date and method."""
        offset, new = zips.data_offset(source, entry), copy.copy(entry)
        new.extra, new.flag_bits = b"", entry.flag_bits & ~_SIZES_FOLLOW
        self._begin(new)
        for piece in _pieces(source, offset, entry.compress_size):
            self._stream.write(piece)

    def _begin(self, entry: zipfile.ZipInfo) -> None:
        entry.header_offset = self._stream.tell()
        self._stream.write(entry.FileHeader())
        self._archive.filelist.append(entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self._archive.start_dir = self._stream.tell()
            self._archive.close()
        self._archive.fp = None  # or it would write its directory when collected


def check_key(key: str) -> None:
    """Refuse a key that would not come back from an npz file as it is."""
    name = f"{key}.npy"
    encoded = name.encode(errors="replace")
    kept = zipfile.ZipInfo(name).filename == name == encoded.decode()  # zipfile cuts a name at a zero byte
    if not kept or len(encoded) >= 2**16 or name.startswith(NOT_ARRAYS):
        raise DataError(f'An npz file cannot hold a key named "{key[:200]}"; rename it.')


def _entry(key: str, member: zips.Member, note: Note) -> zipfile.ZipInfo:
    check_key(key)
    entry = zipfile.ZipInfo(f"{key}.npy")
    entry.file_size, entry.compress_size, entry.CRC = member.size, member.stored_size, member.crc or 0
    entry.compress_type = zipfile.ZIP_DEFLATED if member.compressed else zipfile.ZIP_STORED
    entry.comment = encode_note(note)
    if len(entry.comment) > _LONGEST_COMMENT:
        raise DataError(f'The names of "{key}" are too many for an npz file; add ep.declare("{key}", names=[]).')
    return entry


def _pieces(source: IO[bytes], offset: int, size: int) -> Iterator[memoryview]:
    room = memoryview(bytearray(min(size, _PIECE)))
    for done in range(0, size, _PIECE):
        zips.fill(source, offset + done, room[: size - done])
        yield room[: size - done]


def _pieces_of(array: NpzArray) -> Iterator[memoryview]:
    """Read an array's stored bytes. As a generator, it is not blamed for a failure to write one of its pieces."""
    with array.open_member() as (source, member):
        yield from _pieces(source, member.offset, member.stored_size)


def _shrinks(data: memoryview) -> bool:
    """Whether deflating pays. Dense floats lose under a tenth, for more time than all else in writing takes."""
    sample = b"".join(data[start : start + _SAMPLE // 4] for start in range(0, len(data), max(len(data) // 4, _SAMPLE)))
    return len(deflate.deflate_compress(sample, 1)) < 0.8 * len(sample)
