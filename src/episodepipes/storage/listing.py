"""Folders, and the files below one that match a pattern."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fsspec.utils import glob_translate

from episodepipes.base.errors import StorageError, quoted
from episodepipes.base.names import natural
from episodepipes.storage.file import (
    File,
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
            found = dict(_walk_disk(self._path, None)) if self._store is None else self._store.walk(self._path, None)
        return _make_files(self._store, found, list(found if hidden else filter(_compile_pattern("**/*"), found)))

    def __str__(self) -> str:
        return self.url


def find_files(
    url: Location, pattern: str, sort_key: Callable[[str], Any], storage_options: Mapping[str, Any] | None
) -> list[File]:
    """The files below `url` that match, in order. `url` is no pattern; if it is a file, that is the only match."""
    remote, root = resolve(url, storage_options)
    pattern = with_slashes(pattern)
    depth = None if "**" in pattern else pattern.count("/") + 1
    with storage_errors(os.fspath(url)):
        found = dict(_walk_disk(root, depth)) if remote is None else remote.walk(root, depth)
    if "" in found:  # the root is itself a file
        ids = [os.path.basename(root) if remote is None else remote.name(root)]
        found = {ids[0]: found[""]}
    else:
        ids = sorted(filter(_compile_pattern(pattern), found), key=sort_key)
    if not ids:
        holds = f"it holds {quoted(sorted(found, key=natural), 5)}" if found else "no file is there"
        deeper = "" if depth is None else f'; "**/{pattern}" would also search subfolders'
        raise StorageError(f'{os.fspath(url)}: no file matches "{pattern}"; {holds}{deeper}.')
    return _make_files(remote, found, ids)


def _make_files(remote: Store | None, found: Mapping[str, Any], ids: list[str]) -> list[File]:
    if remote is None:
        return [local_file(found[id], id, number) for number, id in enumerate(ids)]
    entries = remote.entries([found[id] for id in ids])
    return [remote_file(remote, entries[number], id, number) for number, id in enumerate(ids)]


def _compile_pattern(pattern: str) -> Callable[[str], bool]:
    """A test for ids. As in a shell, a hidden name, such as a Mac's "._1.npz", must be asked for with its dot."""
    whole = re.compile(glob_translate(pattern))
    dotted = [re.compile(glob_translate(part)) for part in pattern.split("/") if part.startswith(".")]

    def matches(id: str) -> bool:
        hidden = (part for part in id.split("/") if part.startswith("."))
        return bool(whole.match(id)) and all(any(asked.match(part) for asked in dotted) for part in hidden)

    return matches


def _walk_disk(
    path: str, depth: int | None, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Give each file's id and path. fsspec's own search passes over linked and unreadable folders without a word."""
    if not above and os.path.isfile(path):
        yield "", path
    elif (real := os.path.realpath(path)) not in above:
        with storage_errors(path):
            entries = list(os.scandir(path))
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name, entry.path
            elif (depth is None or len(above) + 1 < depth) and entry.name != "lost+found":
                yield from _walk_disk(entry.path, depth, f"{prefix}{entry.name}/", (*above, real))
