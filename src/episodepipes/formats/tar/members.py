"""Listing a tar, and what each kind of member holds."""

import gzip
import json
import math
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    File,
    Ints,
    Session,
    SlowProgress,
    as_step,
    flattened,
)
from episodepipes.formats.common import npy, pickles
from episodepipes.formats.common.errors import check_claim, naming, placeholder, understanding
from episodepipes.formats.common.picture_files import PICTURE
from episodepipes.formats.common.pictures import decode_picture
from episodepipes.formats.common.stored import RangeColumn, Stored, in_memory
from episodepipes.formats.common.whole import content
from episodepipes.formats.npz.arrays import read_arrays
from episodepipes.formats.torch import torch_pickle
from episodepipes.formats.torch.entries import with_values
from episodepipes.formats.video.format import Videos

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_MOST_INFLATED = 2**30  # bytes of a member that is gzipped
_LONGEST_HEADER = 2**24  # bytes of a long name, or of a member's extended attributes


class _CheckedStream:
    """A stream for tarfile, which would allocate, or seek over, whatever size a header claims."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size, self.tell = stream, size, stream.tell

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header claims to be {count:,} bytes long")
        return self._stream.read(count)

    def seek(self, offset: int) -> int:
        if not 0 <= offset <= self._size:
            raise tarfile.ReadError(f"a member reaches to byte {offset:,} of {self._size:,}")
        return self._stream.seek(offset)


def list_members(file: File) -> Iterator[tuple[str, int, int]]:
    """Each file's name, start and size."""
    with naming(file), file.open() as stream, SlowProgress(f"Listing {file.name}", None, "file") as progress:
        start = stream.read(64)
        stream.seek(0)
        checked: Any = _CheckedStream(stream, file.size)
        try:
            with tarfile.open(fileobj=checked, mode="r:") as archive:
                for member in progress.over(archive):
                    if member.size < 0:  # tarfile would go back, and round for ever
                        raise tarfile.ReadError(f"{member.name} claims {member.size:,} bytes")
                    if member.issparse() or member.islnk():
                        raise DataError(f"{member.name} is a link or has holes; pack it with tar --hard-dereference")
                    if member.isfile():
                        yield member.name, member.offset_data, member.size
                end = checked.seek(archive.offset)
        except DataError:
            raise
        except (tarfile.TarError, ValueError, OverflowError) as error:
            if start.startswith(_COMPRESSED):
                raise DataError("it is compressed as a whole, so no part can be read alone; decompress it") from error
            raise DataError(placeholder(start) or f"the tar is cut short or damaged ({error})") from error
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
            raise DataError(f"the tar is cut short or damaged at byte {end:,}")


class Frames:
    """A column that can only be per step."""

    def __init__(self, column: Column, label: str) -> None:
        self._column, self._label, self.rows = column, label, len(column)

    def column(self, *, per_step: bool) -> Column:
        if not per_step:
            raise DataError(f"{self._label}: its {self.rows} frames do not fit the steps; leave it out of keys=.")
        return self._column


def key_of(field: str) -> str:
    """The field "front.mp4" is "front". A bare "mp4" or "jpg" is "image", and any other bare suffix is its own key."""
    stem, _, suffix = field.removesuffix(".gz").rpartition(".")
    return stem or ("image" if f".{suffix.lower()}" in Videos.suffixes or PICTURE.search(f".{suffix}") else suffix)


def contents(file: File, field: str, max_bytes: int) -> Mapping[str, Stored]:
    """List what a member holds, by key. The entries of a bare npz or pickle keep their own names."""
    key, (stem, _, suffix) = key_of(field), field.lower().removesuffix(".gz").rpartition(".")
    prefix, zipped = f"{key}/" if stem else "", field.endswith(".gz")
    if f".{suffix}" in Videos.suffixes and not zipped:
        return {key: Frames(Videos().open(file)["image"], file.url)}
    if suffix == "npz" and not zipped:
        return {prefix + name: array for name, array in read_arrays(file, list, max_bytes, False).items()}
    if suffix == "npy" and not zipped:
        return {key: NpyFile(file, max_bytes)}
    if suffix not in _ARRAYS:
        return {key: _Value(file, _VALUES.get(suffix, decode_picture if PICTURE.search(f".{suffix}") else bytes))}
    with naming(file):
        check_claim(file.size, max_bytes)
        value = from_torch(file, max_bytes) if suffix in ("pt", "pth") else _ARRAYS[suffix](_read_inflated(file))
    entries = flattened(value, prefix) if isinstance(value, Mapping) else [(key, value)]
    return {name: in_memory(entry) for name, entry in entries}


def from_torch(file: File, max_bytes: int) -> Any:
    value, members = torch_pickle.load(file, max_bytes)
    with file.open() as stream:
        return with_values(value, stream, members, max_bytes)


def _read_inflated(file: File) -> bytes:
    if not file.name.endswith(".gz"):
        with file.open() as stream:
            return stream.read()
    try:
        with file.open() as stream, gzip.open(stream) as inner:
            data = inner.read(_MOST_INFLATED + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"it does not decompress ({error})") from error
    if len(data) > _MOST_INFLATED:
        raise DataError(f"it decompresses to more than the limit of {_MOST_INFLATED:,} bytes")
    return data


_ARRAYS: dict[str, Any] = dict.fromkeys(["pkl", "pickle", "pyd", "pt", "pth"], pickles.loads) | {"npy": npy.loads}
_VALUES: dict[str, Callable[[bytes], Any]] = {"json": json.loads, "txt": bytes.decode, "text": bytes.decode, "cls": int}


class _Value(EncodedColumn):
    """A member that is one value, for meta."""

    rows = None
    cheap_below = math.inf

    def __init__(self, file: File, parse: Callable[[bytes], Any]) -> None:
        super().__init__(1, identity=file)
        self._file, self._parse = file, parse

    def column(self, *, per_step: bool) -> Column:
        return self

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [(self._file, 0, self._file.size)]

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        with naming(self._file), understanding("WebDataset"):
            return as_step(self._parse(_read_inflated(self._file)))[None]


class NpyFile:
    """The array of an npy file. One that `is_nested` holds objects or named fields."""

    def __init__(self, file: File, max_bytes: int) -> None:
        with naming(file), file.open() as stream:
            header = npy.read_header(stream.read(npy.LONGEST_HEADER))
            check_claim(header.data_size, max_bytes)
            if not header.dtype.hasobject and header.size + header.data_size != file.size:
                raise DataError(
                    f"its header claims {header.data_size:,} bytes, but it holds {file.size - header.size:,}"
                )
        self._file, self._header, self.rows = file, header, header.shape[0] if header.shape else None
        self.is_nested = header.dtype.kind in "OV"

    def column(self, *, per_step: bool) -> Column:
        header = self._header
        if not per_step:
            return _Value(self._file, npy.loads)
        if header.fortran or header.dtype.kind in "OSU" or not header.dtype.isnative or not header.data_size:
            with naming(self._file):
                return in_memory(npy.loads(content(self._file))).column(per_step=True)
        return RangeColumn(self._file, self._file.name, header.size, header.shape, header.dtype)
