"""The files below a folder that match a pattern."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fsspec.utils import glob_translate

from episodepipes.core.errors import StorageError, quoted
from episodepipes.storage.file import File, Location, local_file, remote_file, resolve, storage_errors
from episodepipes.storage.remote.store import Store


def natural(text: str) -> tuple[list[str | int], str]:
    """A sort key by which "2.npz" comes before "10.npz"."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", text))], text


def find_files(
    url: Location, pattern: str, sort_key: Callable[[str], Any], storage_options: Mapping[str, Any] | None
) -> list[File]:
    """The matches in order. `url` is taken literally; if it is a file, that file is the only match."""
    remote, root = resolve(url, storage_options)
    depth = None if "**" in pattern else pattern.count("/") + 1
    with storage_errors(os.fspath(url)):
        found = dict(_local(root, depth)) if remote is None else remote.walk(root, depth)
    if "" in found:
        ids = [os.path.basename(root) if remote is None else remote.name(root)]
        found = {ids[0]: found[""]}
    else:
        ids = sorted(filter(_matcher(pattern), found), key=sort_key)
    if not ids:
        holds = f"it holds {quoted(sorted(found, key=natural), 5)}" if found else "no file is there"
        deeper = "" if depth is None else f'; "**/{pattern}" would also search subfolders'
        raise StorageError(f'{os.fspath(url)}: no file matches "{pattern}"; {holds}{deeper}.')
    return _files(remote, found, ids)


def files_below(store: Store | None, root: str) -> list[File]:
    """All that are not hidden, in no order."""
    with storage_errors(root if store is None else store.url(root)):
        found = dict(_local(root, None)) if store is None else store.walk(root, None)
    return _files(store, found, list(filter(_matcher("**/*"), found)))


def _files(remote: Store | None, found: Mapping[str, Any], ids: list[str]) -> list[File]:
    if remote is None:
        return [local_file(found[id], id, number) for number, id in enumerate(ids)]
    entries = remote.entries([found[id] for id in ids])
    return [remote_file(remote, entries[number], id, number) for number, id in enumerate(ids)]


def _matcher(pattern: str) -> Callable[[str], bool]:
    """As in a shell, a hidden name (a Mac's "._1.npz", a notebook's checkpoints) must be asked for with its dot."""
    whole = re.compile(glob_translate(pattern))
    dotted = [re.compile(glob_translate(part)) for part in pattern.split("/") if part.startswith(".")]

    def matches(id: str) -> bool:
        hidden = (part for part in id.split("/") if part.startswith("."))
        return bool(whole.match(id)) and all(any(asked.match(part) for asked in dotted) for part in hidden)

    return matches


def _local(path: str, depth: int | None, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """(id, path) pairs. fsspec's own search passes over linked folders and unreadable ones without a word."""
    if not above and os.path.isfile(path):
        yield "", path
    elif (real := os.path.realpath(path)) not in above:
        with storage_errors(path):
            entries = list(os.scandir(path))
        for entry in entries:
            if not entry.is_dir():
                yield prefix + entry.name, entry.path
            elif (depth is None or len(above) + 1 < depth) and entry.name != "lost+found":
                yield from _local(entry.path, depth, f"{prefix}{entry.name}/", (*above, real))
