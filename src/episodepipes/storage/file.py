"""A file anywhere that fsspec reaches."""

import io
import os
import posixpath
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import IO, Any

import fsspec

from episodepipes.core.errors import PipeError, StorageError
from episodepipes.core.per_process import PerProcess

Location = str | os.PathLike[str]

_REMOTE_BLOCK = 64 * 1024  # fsspec's default read-ahead would fetch most of an episode for one header


@dataclass(frozen=True)
class File:
    """Where a file is, and the size and version that it had when listed. It holds no handle.

    `id` is its path below the listed folder, and `number` its place in the listing. A local one is a `PathLike`.
    """

    url: str
    size: int
    version: str
    id: str = ""
    number: int = -1
    _remote: "Remote | None" = field(default=None, repr=False, compare=False)
    _path: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        return os.path.basename(self._path)

    @property
    def _stamp(self) -> str:
        """Names this version of the file in a cache."""
        return f"{self.url}\0{self.size}\0{self.version}"

    def _sibling(self, path: str) -> "File":
        """The file at a path from this one's folder, on the same file system."""
        if self._remote is None:
            return local_file(os.path.join(os.path.dirname(self._path), path))
        path = posixpath.join(posixpath.dirname(self._path), path)
        path = posixpath.normpath(path) if "../" in path and "://" not in path else path
        with storage_errors(self._remote.get().unstrip_protocol(path)):
            return remote_file(self._remote, self._remote.get().info(path))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes. A file that is no longer the one that was listed is refused."""
        with self._open_latest() as (stream, latest):
            if latest is not self:
                raise changed(self)
            yield stream

    @contextmanager
    def _open_latest(self) -> Iterator[tuple[IO[bytes], "File"]]:
        """The bytes that are there now, and this file or its successor."""
        with storage_errors(self.url):
            if self._remote is not None:
                with self._remote.get().open(self._path, "rb", block_size=_REMOTE_BLOCK) as remote:
                    info = getattr(remote, "details", None) or self._remote.get().info(self._path)
                    size, version = _remote_stamp(info)
                    # Some drivers give a size or version in a listing but not for one file, or the reverse.
                    size = size if size and self.size else self.size
                    version = version if version and self.version else self.version
                    yield remote, self._stamped(size, version)
                return
            with open(self._path, "rb", buffering=0) as local:
                yield local, self._stamped(*local_stamp(os.fstat(local.fileno())))

    def _stamped(self, size: int, version: str) -> "File":
        return self if (size, version) == (self.size, self.version) else replace(self, size=size, version=version)

    def __fspath__(self) -> str:
        if self._remote is not None:
            raise TypeError(f"{self.url} is not a local file; use its open().")
        return self._path

    def __str__(self) -> str:
        return self.url


Remote = PerProcess[Any]
"""An fsspec file system. One inherited through a fork does not work."""


def changed(file: File) -> StorageError:
    return StorageError(f"{file.url}: the file changed after it was listed; build the pipe again.")


@contextmanager
def storage_errors(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, PipeError):
            raise
        cause = "no such file or folder" if isinstance(error, FileNotFoundError) else error.strerror or repr(error)
        raise StorageError(f"{url}: cannot be read: {cause}.") from error


def resolve(location: Location, storage_options: Mapping[str, Any] | None = None) -> tuple[Remote | None, str]:
    """The file system (None for the local one) and the path within it."""
    url = os.fspath(location)
    if "://" not in url:  # fsspec would cut a local name at "::"
        return None, os.path.abspath(os.path.expanduser(url))
    filesystem, path = fsspec.core.url_to_fs(url, **storage_options or {})
    if "local" in filesystem.protocol:
        return None, path
    return PerProcess(partial(_connect, url, dict(storage_options or {}))), path


def _connect(url: str, storage_options: dict[str, Any]) -> Any:
    return fsspec.core.url_to_fs(url, **storage_options)[0]


def local_file(path: str, id: str = "", number: int = -1) -> File:
    with storage_errors(path):
        status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise StorageError(f"{path}: is a folder; use list_files() to find the files in it.")
    return File(path, *local_stamp(status), id, number, None, path)


def remote_file(remote: Remote, info: Mapping[str, Any], id: str = "", number: int = -1) -> File:
    url = remote.get().unstrip_protocol(info["name"])
    return File(url, *_remote_stamp(info), id, number, remote, info["name"])


def as_file(item: File | Location, storage_options: Mapping[str, Any] | None = None) -> File:
    """What a reader takes: a listed file, a path or a URL."""
    if isinstance(item, File):
        return item
    if not isinstance(item, str | os.PathLike):
        raise TypeError(f"A reader takes files, paths or URLs, not {type(item).__name__}.")
    remote, path = resolve(item, storage_options)
    if remote is None:
        return local_file(path)
    with storage_errors(os.fspath(item)):
        return remote_file(remote, remote.get().info(path))


def read_into(stream: IO[bytes], offset: int, out: memoryview) -> bool:
    """Fill `out` from `offset`. False if the file ends first."""
    stream.seek(offset, io.SEEK_SET)
    while len(out) and (count := stream.readinto(out)):  # type: ignore[attr-defined]
        out = out[count:]
    return not len(out)


def local_stamp(status: os.stat_result) -> tuple[int, str]:
    return status.st_size, str(status.st_mtime_ns)


def _remote_stamp(info: Mapping[str, Any]) -> tuple[int, str]:
    version = next((info[key] for key in ("ETag", "etag", "mtime", "created") if key in info), "")
    return info.get("size") or 0, str(version.timestamp() if isinstance(version, datetime) else version)
