"""A store's entries by name, as files or as the members of a zip."""

import hashlib
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np

from episodepipes.extending import ByteRanges, File, Folder, SavedTable, Session, Texts
from episodepipes.formats.common import zips
from episodepipes.formats.common.errors import placeholder
from episodepipes.formats.common.open_files import keep_open

_OF_MEMBER = ("header_offset", "compress_size", "file_size", "compress_type", "flag_bits", "CRC")
_LOCAL_HEADER = 1024  # bytes that one is taken to stay within, when downloading ahead
_LARGEST = 2**62  # a damaged directory may claim more than int64 holds
MARKERS = (".zgroup", "zarr.json")


class ZarrStore(ABC):
    url: str
    id: str
    identity: str
    names: Collection[str]

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes | bytearray: ...

    @abstractmethod
    def byte_ranges(self, name: str, start: int, stop: int) -> ByteRanges: ...

    def check(self, name: str) -> None:  # noqa: B027  # a folder has no checksums
        """Check an entry's checksum, before only a part of the entry is read."""

    def __str__(self) -> str:
        return self.url


class InFolder(ZarrStore):
    def __init__(self, folder: Folder) -> None:
        self.names = self._files = {file.id: file for file in folder.files(hidden=True)}
        self.url, self.id = folder.url, folder.id or folder.url.rstrip("/").rpartition("/")[2]
        stamps = "".join(self._files[name].identity for name in sorted(self._files))
        self.identity = hashlib.blake2b(stamps.encode(errors="surrogatepass")).hexdigest()

    def size(self, name: str) -> int:
        return self._files[name].size

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with (file := self._files[name]).open() as stream:
            if start:
                stream.seek(start)
            return stream.read((file.size if stop is None else stop) - start)

    def byte_ranges(self, name: str, start: int, stop: int) -> ByteRanges:
        return [(self._files[name], start, stop)]


class InZip(ZarrStore):
    """With a member for each frame the directory is slow to parse, so it is kept on disk."""

    def __init__(self, file: File) -> None:
        self._file, self.url, self.id, self.identity = file, file.url, file.id or file.name, file.identity
        index = file.index("zip", self._read_directory)
        members, self._rows = list(index["names"]), index["members"]
        self._checked: set[str] = set()
        marked = [name for name in members if name.rpartition("/")[2] in MARKERS]
        self._root = min(marked, key=len, default="").removesuffix(MARKERS[0]).removesuffix(MARKERS[1])
        self.names = self._places = {
            name.removeprefix(self._root): place for place, name in enumerate(members) if name.startswith(self._root)
        }

    def _read_directory(self) -> SavedTable:
        with self._file.open() as stream:
            entries = zips.directory(self._file, stream, _diagnose)
        rows = np.array([[getattr(entry, name) for name in _OF_MEMBER] for entry in entries], object)
        members = rows.clip(-1, _LARGEST).astype(np.int64)
        return {"names": Texts.of(entry.orig_filename for entry in entries), "members": members}

    def _member(self, name: str) -> list[int]:
        row: list[int] = self._rows[self._places[name]].tolist()
        return row

    def size(self, name: str) -> int:
        return self._member(name)[2]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes | bytearray:
        entry = zipfile.ZipInfo(self._root + name)
        for attribute, value in zip(_OF_MEMBER, self._member(name), strict=True):
            setattr(entry, attribute, value)
        with Session.current() as session, keep_open(self._file, session) as stream:
            member = zips.member(stream, entry, "zarr's ZipStore")
            member.check_size()
            if member.compressed or (start, stop) in ((0, None), (0, member.size)):
                data = member.whole(stream)
                return data if stop is None else data[start:stop]
            assert stop is not None
            zips.fill(stream, member.offset + start, memoryview(data := bytearray(stop - start)))
            return data

    def check(self, name: str) -> None:
        if name not in self._checked:
            self.read(name)
            self._checked.add(name)

    def byte_ranges(self, name: str, start: int, stop: int) -> ByteRanges:
        offset, stored, size = self._member(name)[:3]
        start, stop = (start, stop) if stored == size else (0, stored)
        spans = (offset, offset + _LOCAL_HEADER), (offset + start, offset + stop + _LOCAL_HEADER)
        return [(self._file, begin, min(end, self._file.size)) for begin, end in spans]


def _diagnose(start: bytes, error: Exception) -> str:
    return placeholder(start) or f"the zip is cut short or damaged ({error})"
