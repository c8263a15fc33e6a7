"""A file system that is not the local one."""

import asyncio
import os
import posixpath
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.asyn import reset_lock
from fsspec.implementations.memory import MemoryFileSystem

from episodepipes.base.errors import ChangedError, PipeError, StorageError, redacted
from episodepipes.base.meter import DOWNLOADED
from episodepipes.base.names import digest
from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import count
from episodepipes.storage.remote.waiting import Deadline, await_answer, start_in_background

T = TypeVar("T")
ByteSpan = tuple[int, int]

_VERSIONS = ("ETag", "etag", "generation", "blob_id", "sha", "Last-Modified", "mtime", "last_modified", "created")
_PLACES = ("endpoint_url", "endpoint", "account_name", "host", "port", "repo", "revision", "fo")
"""The options that say where a store is. Any other may be a credential."""
_UNKNOWN = "unknown"
_MOST_REQUESTS = 32  # at once
_SHORTEST_SECRET = 6  # characters; hiding a shorter option would garble ordinary words

_remote_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


def any_remote() -> bool:
    """Whether this process knows of a store that is worth reading ahead of time."""
    return bool(_remote_stores)


class StoreEntry(NamedTuple):
    """What a store says of a file. A version is "name=value", as drivers name it differently in different calls."""

    path: str
    size: int
    version: str


def version_in(info: Mapping[str, Any], names: Iterable[str] = _VERSIONS) -> str:
    """The version in what a driver says of a file. If there is none, a new one, so that nothing stale is served."""
    for name in names:
        if value := info.get(name):
            return f"{name}={value.timestamp() if isinstance(value, datetime) else value}"
    return f"{_UNKNOWN}={uuid.uuid4().hex}"


def differs(version: str, info: Mapping[str, Any]) -> bool:
    """Whether `info` shows that a file is no longer at this version."""
    name = version.partition("=")[0]
    return bool(info.get(name)) and _strip_etag(version_in(info, [name])) != _strip_etag(version)


def _strip_etag(version: str) -> str:
    """A version without what varies for one ETag: its quotes, and whether the server calls it weak."""
    return version.replace('=W/"', "=").replace('"', "")


def changed(url: str) -> ChangedError:
    return ChangedError(f"{url}: the file changed after it was listed; build the pipe again.")


class Store:
    """A file system behind any fsspec driver. Each process connects for itself, as no connection survives a fork."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._filesystem = PerProcess(partial(_connect, *self._driver_arguments()))
        with self.errors(url):
            filesystem = self.filesystem
        self.remote = not isinstance(filesystem, MemoryFileSystem | AbstractArchiveFileSystem)
        """Whether files are read through the disk cache. An archive's members cannot be asked for in ranges."""
        self.successors: dict[tuple[str, str], StoreEntry] = {}
        """What a file and version were last seen to have been replaced by."""
        self.checked_copies: set[tuple[str, int]] = set()
        """The path and inode of each whole file in the disk cache that was found sound. Workers are told of them."""
        if self.remote:
            _remote_stores.add(self)

    def _driver_arguments(self) -> tuple[str, dict[str, Any]]:
        """The URL and the options that fsspec is given."""
        return self._url, self._options

    def _call_driver(self, path: str, call: Callable[[], T], deadline: Deadline | None = None) -> T:
        return (
            await_answer(start_in_background(call), self.url(path), deadline or Deadline()) if self.remote else call()
        )

    @property
    def filesystem(self) -> Any:
        return self._filesystem.get()

    @cached_property
    def _place(self) -> str:
        named = sorted((name, str(value)) for name, value in _flatten_options(self._options) if name in _PLACES)
        return repr((named, urlsplit(self._url).netloc.rpartition("@")[2], self._url.partition("::")[2]))

    def identity(self, path: str) -> str:
        """A digest that tells apart files whose URLs look alike: on two endpoints, or with different queries."""
        return digest([self._place, path])

    def url(self, path: str) -> str:
        return redacted(self.filesystem.unstrip_protocol(path))

    def name(self, path: str) -> str:
        return posixpath.basename(path)

    def below(self, folder: str, relative: str) -> str:
        path = posixpath.join(folder, relative)
        return posixpath.normpath(path) if "../" in path else path

    @contextmanager
    def errors(self, url: str, verb: str = "read") -> Iterator[None]:
        """Raise the driver's errors as a `StorageError`. Its cause is kept, unless that shows a credential."""
        try:
            yield
        except (PipeError, MemoryError):
            raise
        except Exception as error:
            absent, cause = isinstance(error, FileNotFoundError), error
            text = "no such file or folder" if absent else self._hide_secrets(f"{type(error).__name__}: {error}")
            if any(
                self._hide_secrets(shown) != shown for link in _causes_of(error) for shown in (str(link), repr(link))
            ):
                cause = (FileNotFoundError if absent else OSError)(text)
            raise StorageError(f"{url}: cannot be {verb}: {text.rstrip('.')}.") from cause

    def _hide_secrets(self, text: str) -> str:
        parts = urlsplit(self._url)
        secrets = [value for name, value in _flatten_options(self._options) if name not in _PLACES]
        for secret in (*secrets, parts.password, unquote(parts.password or ""), parts.query):
            if isinstance(secret, str) and len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return redacted(text)

    def stat(self, path: str) -> StoreEntry:
        with self.errors(self.url(path)):
            info = self._info(path)
        if info["type"] == "directory":
            raise StorageError(f"{self.url(path)}: is a folder; use list_files() to find the files in it.")
        return _parse_entry(info)

    def latest(self, file: StoreEntry) -> StoreEntry:
        """The entry of the file that has replaced this one, or the same entry if none has."""
        now = self.stat(file.path)
        name, _, value = now.version.partition("=")
        return now if now.size != file.size or differs(file.version, {name: name != _UNKNOWN and value}) else file

    def _info(self, path: str) -> Mapping[str, Any]:
        self.filesystem.invalidate_cache()  # instances are shared, and remember old listings
        info: Mapping[str, Any] = self._call_driver(path, partial(self.filesystem.info, path))
        return info

    def walk(self, root: str, depth: int | None) -> dict[str, Any]:
        """The files by their paths from `root`, which is "" for `root` itself, each with what `entries` takes."""
        self.filesystem.invalidate_cache()
        deadline = Deadline()
        with self.errors(self.url(root)):
            found = self._call_driver(root, partial(self._list_files, root, depth, deadline), deadline)
        files = (info for info in found if not info["name"].endswith("/"))
        return {info["name"].removeprefix(root.rstrip("/")).lstrip("/"): info for info in files}

    def _list_files(self, root: str, depth: int | None, deadline: Deadline) -> list[Mapping[str, Any]]:
        flat = depth is None and {"s3", "gs"} & set(self.filesystem.protocol)
        return list(
            self.filesystem.find(root, detail=True).values() if flat else self._walk_folder(root, depth, deadline)
        )

    def _walk_folder(self, folder: str, depth: int | None, deadline: Deadline) -> Iterator[Mapping[str, Any]]:
        """List the files below a folder. fsspec's own walk passes over a folder that fails to list."""
        found = self.filesystem.ls(folder, detail=True)
        deadline.renew()
        for info in found:
            if info["type"] != "directory":
                yield info
            elif depth != 1 and info["name"].rstrip("/") != folder.rstrip("/"):
                yield from self._walk_folder(info["name"], depth and depth - 1, deadline)

    def entries(self, found: Sequence[Any]) -> list[StoreEntry]:
        return list(map(_parse_entry, found))

    def fetch(self, file: StoreEntry, ranges: Sequence[ByteSpan]) -> list[bytes]:
        """Download ranges of a file, all at once. Bytes of another version of the file are never given."""
        with self.errors(self.url(file.path)):
            parts = self._fetch(file, ranges)
        if [len(part) for part in parts] != [stop - start for start, stop in ranges]:
            raise StorageError(f"{self.url(file.path)}: the store did not give the bytes that were asked for.")
        count(DOWNLOADED, sum(map(len, parts)))
        return parts

    def _fetch(self, file: StoreEntry, ranges: Sequence[ByteSpan]) -> list[bytes]:
        starts, stops = map(list, zip(*ranges, strict=True))
        read = partial(self.filesystem.cat_ranges, [file.path] * len(ranges), starts, stops, on_error="raise")
        parts: list[bytes] = self._call_driver(file.path, read)
        self.check(file, self._info(file.path))
        return parts

    def check(self, file: StoreEntry, info: Mapping[str, Any]) -> None:
        if differs(file.version, info) or (info.get("size") or file.size) != file.size:
            raise changed(self.url(file.path))

    def _run_requests(self, path: str, request: Callable[[Any], Awaitable[T]], items: Sequence[Any]) -> list[T]:
        """Make a request for each item, on an asynchronous driver's loop. `path` says what they are about."""
        deadline = Deadline()

        async def gather() -> list[T]:
            turns = asyncio.Semaphore(_MOST_REQUESTS)

            async def one(item: Any) -> T:
                async with turns:
                    answer = await request(item)
                deadline.renew()
                return answer

            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(one(item)) for item in items]
            except ExceptionGroup as errors:
                first = errors.exceptions[0]
            else:
                return [task.result() for task in tasks]
            raise first

        return await_answer(asyncio.run_coroutine_threadsafe(gather(), self.filesystem.loop), self.url(path), deadline)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._options), self._state_for_copies()

    def _state_for_copies(self) -> dict[str, Any]:
        """The attributes that a copy in another process starts with."""
        return {"checked_copies": set(self.checked_copies)}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {redacted(self._url)}>"


def _connect(url: str, options: dict[str, Any]) -> Any:
    return fsspec.core.url_to_fs(url, **options)[0]


def _hold_drivers() -> None:
    """Keep fsspec's drivers alive in a forked child, where fsspec forgets them.

    Freed there, they would close their connections, which takes those off the event queue that both processes share,
    and the parent's next request would wait until it times out.
    """
    caches = [driver._cache for driver in list(fsspec.registry.values())]  # noqa: SLF001  # no public way lists them
    _held_at_fork.append([list(cache.values()) for cache in caches])


_held_at_fork: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_drivers, after_in_parent=_held_at_fork.pop)
    os.register_at_fork(after_in_child=reset_lock)  # or fsspec 2025.3 would wait on the parent's loop


def _parse_entry(info: Mapping[str, Any]) -> StoreEntry:
    return StoreEntry(info["name"], info.get("size") or 0, version_in(info))


def _flatten_options(options: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for name, value in options.items():
        yield from _flatten_options(value) if isinstance(value, Mapping) else [(name, value)]


def _causes_of(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__
