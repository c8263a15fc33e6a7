"""A stretch of a file, as a file."""

import io
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, cast

from episodepipes.storage.file import File, place_of


@dataclass(frozen=True, kw_only=True)
class Part(File):
    """A member of an archive that is stored as it is. Any format can read it in place."""

    whole: File = field(repr=False)
    start: int

    @classmethod
    def of(cls, whole: File, name: str, start: int, size: int) -> "Part":
        store, path = place_of(whole)
        return cls(f"{whole.url}/{name}", size, whole.version, name, -1, store, path, whole=whole, start=start)

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @cached_property
    def identity(self) -> str:
        """The name of this version of the member in a cache. An archive that was appended to may hold a name twice."""
        return f"{self.whole.identity}\0{self.start}\0{self.size}"

    def headers_kept(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def open_latest(self) -> Iterator[tuple[IO[bytes], File]]:
        with self.whole.open() as stream:
            yield cast(IO[bytes], _PartStream(stream, self.start, self.size)), self

    def __fspath__(self) -> str:
        raise TypeError(f"{self.url!r} lies within another file; use its open().")


def locate_range(file: File, start: int, stop: int) -> tuple[File, int, int]:
    """The file that really holds some bytes of `file`, and their start and stop in it."""
    while isinstance(file, Part):
        start, stop = file.start + start, file.start + min(stop, file.size)
        file = file.whole
    return file, start, stop


class _PartStream(io.RawIOBase):
    def __init__(self, stream: IO[bytes], start: int, size: int) -> None:
        self._stream, self._start, self._size, self._at = stream, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._at, 0)
        self._stream.seek(self._start + min(self._at, self._size))
        data = self._stream.read(left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
