"""A file anywhere that fsspec reaches."""

import io
import os
import posixpath
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, NamedTuple, TypeVar, cast

from episodepipes.base.errors import ChangedError, PipeError, StorageError
from episodepipes.base.meter import READ
from episodepipes.base.session import count
from episodepipes.storage import headers, index
from episodepipes.storage.remote.chunks import CachedBlocks
from episodepipes.storage.remote.drivers import store_at
from episodepipes.storage.remote.store import Store, StoreEntry, changed
from episodepipes.storage.remote.stream import RemoteStream
from episodepipes.storage.saved_table import SavedTable

T = TypeVar("T")
Location = str | os.PathLike[str]


@dataclass(frozen=True)
class File:
    """Where a file is, and the size and version that it had when listed. It holds no handle.

    `id` is its path below the listed folder, and `number` its place in the listing. A local one is a `PathLike`.
    Both `id` and `url` have "/" between their parts, on Windows too. `url` leaves out any password or signature.
    """

    url: str
    size: int
    version: str
    id: str = ""
    number: int = -1
    _remote: Store | None = field(default=None, repr=False, compare=False)
    _path: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        return os.path.basename(self._path) if self._remote is None else self._remote.name(self._path)

    @cached_property
    def identity(self) -> str:
        """The name of this version of the file in a cache."""
        where = self.url if self._remote is None else f"{self.url}\0{self._remote.identity(self._path)}"
        return f"{where}\0{self.size}\0{self.version}"

    @property
    def remote(self) -> bool:
        """Whether the file is downloaded, through the disk cache."""
        return self._remote is not None and self._remote.remote

    def sibling(self, path: str) -> "File":
        """The file at a path from this one's folder, on the same file system."""
        if self._remote is None:
            return local_file(os.path.join(os.path.dirname(self._path), path))
        return file_at(self._remote, self._remote.below(posixpath.dirname(self._path), path))

    def headers_kept(self) -> AbstractContextManager[None]:
        """What this thread reads of a remote file meanwhile is kept on disk, and needs no download the next time."""
        return headers.headers_kept(self.identity) if self.remote else nullcontext()

    def index(self, name: str, make: Callable[[], SavedTable]) -> SavedTable:
        """`make()`, which gives named arrays and `Texts`, kept on disk for this version of the file and mapped.

        Of the ranks on a machine only one makes it. `name` must change whenever `make` would give something else.
        """
        return index.recall_or_make((self.identity, "index", name), make)

    def remember(self, name: str, data: bytes) -> None:
        """Keep on disk what was costly to find out about this version of the file."""
        index.keep_bytes((self.identity, name), data)

    def recall(self, name: str) -> bytes | None:
        """What `remember` was given, if it is still there."""
        return index.recall_bytes((self.identity, name))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes. A file that is no longer the one that was listed is refused."""
        with self.open_latest() as (stream, latest):
            if latest is not self:
                raise changed(self.url)
            yield stream

    @contextmanager
    def open_latest(self) -> Iterator[tuple[IO[bytes], "File"]]:
        """The bytes that are there now, and this file or its successor. A remote one's is found by `following`."""
        store = self._remote
        with storage_errors(self.url):
            if store is None:
                with _Metered(self._path) as local:
                    yield local, find_successor(self, os.fstat(local.fileno())) or self
            elif store.remote:
                latest = self._with_version(store.successors.get((self._path, self.version)) or entry_of(self))
                stream = RemoteStream(blocks_on_disk(latest), latest.size, headers.find_headers(latest.identity))
                try:
                    yield cast(IO[bytes], stream), latest
                finally:
                    failure, stream.failure = stream.failure, None
                    if failure is not None:
                        raise failure from failure.__cause__
            else:
                with store.filesystem.open(self._path, "rb") as member:
                    yield member, self._with_version(store.latest(entry_of(self)))

    def following(self, read: Callable[[], T]) -> T:
        """`read()`, which uses `open_latest`, and once more if a download shows that the file was replaced."""
        try:
            return read()
        except ChangedError:
            if self._remote is None or not self.remote:
                raise
            self._remote.successors[self._path, self.version] = self._remote.latest(entry_of(self))
        return read()

    def _with_version(self, entry: StoreEntry) -> "File":
        if (entry.size, entry.version) == (self.size, self.version):
            return self
        return replace(self, size=entry.size, version=entry.version)

    def __fspath__(self) -> str:
        if self._remote is not None:
            raise TypeError(f"{self.url!r} is not a local file; use its open().")
        return self._path

    def __str__(self) -> str:
        return self.url


class LocalVersion(NamedTuple):
    """A local file's version. Size and time of modification would not do: files from one archive often share both."""

    modified: int
    inode: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> "LocalVersion":
        return cls(status.st_mtime_ns, status.st_ino, status.st_ctime_ns)

    @classmethod
    def parse(cls, text: str) -> "LocalVersion":
        return cls(*map(int, text.split()))

    def __str__(self) -> str:
        return f"{self.modified} {self.inode} {self.changed}"


class _Metered(io.FileIO):
    """A local file whose reads count in the pipe's profile."""

    def read(self, size: int | None = -1, /) -> bytes:
        count(READ, len(data := super().read(size)))
        return data

    def readinto(self, buffer: Any, /) -> int:
        count(READ, size := super().readinto(buffer))
        return size


@contextmanager
def storage_errors(url: str) -> Iterator[None]:
    """Raise a failure to read `url` as a `StorageError`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, PipeError):
            raise
        cause = "no such file or folder" if isinstance(error, FileNotFoundError) else error.strerror or repr(error)
        raise StorageError(f"{url}: cannot be read: {cause}.") from error


def resolve(location: Location, storage_options: Mapping[str, Any] | None = None) -> tuple[Store | None, str]:
    """The store (None for the local disk) and the path within it."""
    url = os.fspath(location)
    if "://" not in url:  # fsspec would cut a local name at "::"
        return None, os.path.abspath(os.path.expanduser(url))
    return store_at(url, storage_options or {})


def place_of(item: File | Location, storage_options: Mapping[str, Any] | None = None) -> tuple[Store | None, str]:
    """The store (None for the local disk) and the path of a listed file, a path or a URL."""
    if isinstance(item, File):
        return item._remote, item._path  # noqa: SLF001  # kept off the public class
    return resolve(item, storage_options)


def store_of(file: File) -> Store | None:
    """A file's store, or None for the local disk."""
    store, _ = place_of(file)
    return store


def entry_of(file: File) -> StoreEntry:
    """A file as its store listed it."""
    _, path = place_of(file)
    return StoreEntry(path, file.size, file.version)


def blocks_on_disk(file: File) -> CachedBlocks:
    """A remote file's blocks in the disk cache."""
    store = store_of(file)
    assert store is not None
    return CachedBlocks(store, entry_of(file), file.identity)


def find_successor(file: File, status: os.stat_result) -> File | None:
    """The file that has taken a local one's place, or None if `status` is still that file's own.

    A rename changes both the inode and the change time. Either alone does not end a run: chmod and a new hard link
    change only the time, and FUSE mounts renumber their inodes.
    """
    then, now = LocalVersion.parse(file.version), LocalVersion.of(status)
    rewritten = status.st_size != file.size or now.modified != then.modified
    replaced = now.inode != then.inode and now.changed != then.changed
    return replace(file, size=status.st_size, version=str(now)) if rewritten or replaced else None


def local_file(path: str, id: str = "", number: int = -1) -> File:
    with storage_errors(path):
        status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise StorageError(f"{path}: is a folder; use list_files() to find the files in it.")
    return File(with_slashes(path), status.st_size, local_version(status), id, number, None, path)


def remote_file(store: Store, entry: StoreEntry, id: str = "", number: int = -1) -> File:
    return File(store.url(entry.path), entry.size, entry.version, id, number, store, entry.path)


def file_at(store: Store | None, path: str, id: str = "", number: int = -1) -> File:
    """The file at a path, with the size and version that it has now."""
    return local_file(path, id, number) if store is None else remote_file(store, store.stat(path), id, number)


def file_if_any(store: Store | None, path: str) -> File | None:
    try:
        return file_at(store, path)
    except StorageError as error:
        if not is_absent(error):
            raise
    return None


def below(store: Store | None, folder: str, relative: str) -> str:
    """Join a folder's path and a relative one, as their store does."""
    return os.path.join(folder, relative) if store is None else store.below(folder, relative)


def as_file(item: File | Location, storage_options: Mapping[str, Any] | None = None) -> File:
    """The file that a reader was given, as a listed file, a path or a URL."""
    if isinstance(item, File):
        return item
    if not isinstance(item, str | os.PathLike):
        raise TypeError(f"A reader takes files, paths or URLs, not {type(item).__name__}.")
    return file_at(*resolve(item, storage_options))


def is_absent(error: BaseException) -> bool:
    """Whether a `StorageError` says that there is no such file."""
    return isinstance(error.__cause__, FileNotFoundError | NotADirectoryError)


def local_version(status: os.stat_result) -> str:
    return str(LocalVersion.of(status))


def with_slashes(path: str) -> str:
    """A local path with "/" between its parts, which Windows takes too. Elsewhere a backslash is part of a name."""
    return path.replace(os.sep, "/")
