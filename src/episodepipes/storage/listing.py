"""Folders, and the files below one that match a pattern."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, overload

import numpy as np
from fsspec.utils import glob_translate
from numpy.typing import NDArray

from episodepipes.base.errors import StorageError, quoted
from episodepipes.base.names import natural
from episodepipes.base.texts import Texts
from episodepipes.storage.file import (
    File,
    LocalVersion,
    Location,
    below,
    file_at,
    file_if_any,
    local_file,
    local_version,
    place_of,
    remote_file,
    resolve,
    storage_errors,
    with_slashes,
)
from episodepipes.storage.remote.store import Store

_STATUS = np.dtype([("st_size", "i8"), ("st_mtime_ns", "i8"), ("st_ino", "u8"), ("st_ctime_ns", "i8")])


class LocalFiles(Sequence[File]):
    """Files below a local folder, as arrays. Each `File` is made when it is wanted, and has its place for a number."""

    def __init__(self, folder: str, ids: Texts, status: NDArray[np.void]) -> None:
        """`folder` ends with a separator."""
        self.folder, self.ids, self.status = folder, ids, status

    @cached_property
    def _lowered(self) -> str:
        return f"{self.folder}\0{self.ids.joined()}".lower()

    def select(self, words: Iterable[str], test: Callable[[str], object]) -> Sequence[File]:
        if not any(word.rpartition("/")[2] in self._lowered for word in words):
            return []
        url = with_slashes(self.folder)
        places = np.flatnonzero([bool(test(url + id)) for id in self.ids])
        return self if len(places) == len(self) else LocalFiles(self.folder, self.ids.take(places), self.status[places])

    @overload
    def __getitem__(self, place: int) -> File: ...
    @overload
    def __getitem__(self, place: slice) -> list[File]: ...
    def __getitem__(self, place: int | slice) -> File | list[File]:
        if isinstance(place, slice):
            return [self[one] for one in range(len(self))[place]]
        place = range(len(self))[place]
        (size, *version), id = self.status.item(place), self.ids[place]
        path = self.folder + id.replace("/", os.sep)
        return File(with_slashes(path), size, str(LocalVersion(*version)), id, place, None, path)

    def __len__(self) -> int:
        return len(self.status)


def select_files(files: Sequence[File], words: Iterable[str], test: Callable[[str], object]) -> Sequence[File]:
    """The files whose URLs pass a test. It is far quicker than a loop where there are many.

    Every URL that passes must have one of the `words` in it, once it is in lower case.
    """
    return files.select(words, test) if isinstance(files, LocalFiles) else [file for file in files if test(file.url)]


def take_files(files: Sequence[File], places: NDArray[np.int64]) -> Sequence[File]:
    """The files at these places."""
    if isinstance(files, LocalFiles) and len(places) > 1:
        return LocalFiles(files.folder, files.ids.take(places), files.status[places])
    return [files[place] for place in places.tolist()]


def places_by_suffix(files: Sequence[File]) -> dict[str, NDArray[np.int64]]:
    """The places of the files for each suffix of up to seven letters, in lower case and with its dot."""
    ids = ids_of(files)
    padded = np.concatenate([np.zeros(8, np.uint8), ids.data])
    endings = np.lib.stride_tricks.sliding_window_view(padded, 8)[ids.bounds[1:] - 1][:, ::-1]
    endings = np.where((endings >= ord("A")) & (endings <= ord("Z")), endings | 32, endings)
    sizes = ((endings == ord(".")) | (endings == ord("/")) | (endings == 0)).argmax(1)[:, None]
    endings *= (np.arange(8) <= sizes) & (np.take_along_axis(endings, sizes, 1) == ord("."))
    codes, kinds = np.unique(np.ascontiguousarray(endings).view(np.uint64), return_inverse=True)
    groups = np.split(kinds.ravel().argsort(kind="stable"), np.bincount(kinds.ravel()).cumsum()[:-1])
    return {
        code.tobytes().rstrip(b"\0")[::-1].decode(errors="replace"): own
        for code, own in zip(codes, groups, strict=False)
    }


def largest_file(files: Sequence[File]) -> File:
    """The first of the largest files."""
    if isinstance(files, LocalFiles):
        return files[int(files.status["st_size"].argmax())]
    return max(files, key=lambda file: file.size)


def ids_of(files: Sequence[File]) -> Texts:
    """The files' paths below the listed folder."""
    return files.ids if isinstance(files, LocalFiles) else Texts.of(file.id or file.name for file in files)


def urls_of(files: Sequence[File]) -> Iterator[str]:
    if isinstance(files, LocalFiles):
        return map(with_slashes(files.folder).__add__, files.ids)
    return (file.url for file in files)


def stamp_files(files: Sequence[File], places: range) -> str:
    """A name for some of the files, which changes with the id or the version of any."""
    if isinstance(files, LocalFiles):
        start, stop = files.ids.bounds[[places.start, places.stop]]
        content = ascii((files.folder, files.ids.data[start:stop].tobytes())).encode()
        content += files.status[places.start : places.stop].tobytes()
    else:
        content = ascii([(files[place].id, files[place].identity) for place in places]).encode()
    return hashlib.blake2b(content, digest_size=16).hexdigest()


@dataclass(frozen=True)
class Folder:
    """A folder anywhere that fsspec reaches. It is not listed until `files` is called.

    `id` is its path below the listed folder, if it was found through one of its files.
    """

    _path: str
    _store: Store | None = field(default=None, repr=False)
    id: str = ""

    @classmethod
    def at(cls, item: File | Location, storage_options: Mapping[str, Any] | None = None, marker: str = "") -> "Folder":
        """The folder that `item` names, or within which `item` is the file at the path `marker`."""
        store, path = place_of(item, storage_options)
        listed = item.id if isinstance(item, File) and item.id.endswith(f"/{marker}") else ""
        if (path if store is not None else with_slashes(path)).endswith(f"/{marker}"):
            path = path[: -len(f"/{marker}")]
        return cls(path, store, listed.removesuffix(f"/{marker}"))

    @property
    def url(self) -> str:
        return with_slashes(self._path) if self._store is None else self._store.url(self._path)

    @property
    def remote(self) -> bool:
        return self._store is not None and self._store.remote

    @property
    def version(self) -> str:
        """A text that changes whenever a file in a local folder is renamed, replaced or removed. On a store, ""."""
        return local_version(os.stat(self._path)) if self._store is None else ""

    def folder(self, path: str) -> "Folder":
        return Folder(below(self._store, self._path, path), self._store)

    def file(self, path: str) -> File:
        """The file at a path within the folder, as it is now."""
        return file_at(self._store, below(self._store, self._path, path))

    def find(self, path: str) -> File | None:
        """`file`, or None if there is none."""
        return file_if_any(self._store, below(self._store, self._path, path))

    def files(self, *, hidden: bool = False) -> list[File]:
        """All files below the folder, in no order. Those whose names start with a dot come only if `hidden`."""
        with storage_errors(self.url):
            found = _walk(self._store, self._path, None)
        return list(_make_files(self._store, self._path, found, list(found) if hidden else _match("**/*", found)))

    def __str__(self) -> str:
        return self.url


def find_files(
    url: Location, pattern: str, sort_key: Callable[[str], Any], storage_options: Mapping[str, Any] | None
) -> Sequence[File]:
    """The files below `url` that match, in order. `url` is no pattern; if it is a file, that is the only match."""
    remote, root = resolve(url, storage_options)
    pattern = with_slashes(pattern)
    depth = None if "**" in pattern else pattern.count("/") + 1
    with storage_errors(os.fspath(url)):
        found = _walk(remote, root, depth)
    if "" in found:  # the root is itself a file
        name = os.path.basename(root) if remote is None else remote.name(root)
        return [replace(file, id=name) for file in _make_files(remote, root, found, [""])]
    ids = sorted(_match(pattern, found), key=sort_key)
    if not ids:
        holds = f"it holds {quoted(sorted(found, key=natural), 5)}" if found else "no file is there"
        deeper = "" if depth is None else f'; "**/{pattern}" would also search subfolders'
        raise StorageError(f'{os.fspath(url)}: no file matches "{pattern}"; {holds}{deeper}.')
    return _make_files(remote, root, found, ids)


def _walk(store: Store | None, root: str, depth: int | None) -> Collection[str]:
    """The ids of the files below a root, or "" if it is one. A store gives a mapping, with what it knows of each."""
    if store is not None:
        return store.walk(root, depth)
    return [""] if os.path.isfile(root) else list(_walk_disk(root, depth))


def _make_files(store: Store | None, root: str, found: Any, ids: list[str]) -> Sequence[File]:
    if store is not None:
        entries = store.entries([found[id] for id in ids])
        return [remote_file(store, entries[number], id, number) for number, id in enumerate(ids)]
    if ids == [""]:
        return [local_file(root, "", 0)]
    folder = os.path.join(root, "")
    paths = (folder + id.replace("/", os.sep) for id in ids)
    with suppress(OSError, OverflowError):  # some file systems have inodes of 128 bits
        status = np.fromiter(map(attrgetter(*_STATUS.names or ()), map(os.stat, paths)), _STATUS, len(ids))
        return LocalFiles(folder, Texts.of(ids), status)
    return [local_file(folder + id.replace("/", os.sep), id, number) for number, id in enumerate(ids)]


def _match(pattern: str, ids: Iterable[str]) -> list[str]:
    """The ids that match. As in a shell, a hidden name, such as a Mac's "._1.npz", must be asked for with its dot."""
    dotted = [re.compile(glob_translate(part)) for part in pattern.split("/") if part.startswith(".")]

    def is_asked_for(id: str) -> bool:
        hidden = (part for part in id.split("/") if part.startswith("."))
        return all(any(asked.match(part) for asked in dotted) for part in hidden)

    matching = ids if pattern == "**/*" else filter(re.compile(glob_translate(pattern)).match, ids)
    return [id for id in matching if (id[:1] != "." and "/." not in id) or is_asked_for(id)]


def _walk_disk(path: str, depth: int | None, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """Give each file's id. fsspec's own search passes over linked and unreadable folders without a word."""
    if (real := os.path.realpath(path)) in above:
        return
    folders = []
    with storage_errors(path):
        for entry in os.scandir(path):
            if entry.is_dir():
                folders.append(entry)
            else:
                yield prefix + entry.name
    for folder in folders:
        if (depth is None or len(above) + 1 < depth) and folder.name != "lost+found":
            yield from _walk_disk(folder.path, depth, f"{prefix}{folder.name}/", (*above, real))
