"""Files as a source."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from episodepipes.base.errors import redacted
from episodepipes.base.names import digest, natural
from episodepipes.chain.fingerprint import Mark, mark_of
from episodepipes.chain.link import Link, Place
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.stage import Stage
from episodepipes.chain.view import NOTHING, View
from episodepipes.storage.file import File, Location
from episodepipes.storage.listing import find_files, ids_of


def list_files(
    url: Location,
    pattern: str = "**/*",
    *,
    sort_key: Callable[[str], Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Pipe[File]:
    """The files below a folder or fsspec URL whose relative paths match a glob pattern.

    They come in natural order ("2.npz" before "10.npz"), or by `sort_key` of the relative path. The folder is listed
    once, on first use, and no match is an error. Linked folders are entered; hidden names need a dot in the pattern.

    >>> import episodepipes as ep
    >>> for name in ("10.txt", "2.txt", "notes.md"):
    ...     (folder / name).touch()
    >>> [file.id for file in ep.list_files(folder, "*.txt")]
    ['2.txt', '10.txt']
    """
    return Pipe(Link(_Listing(url, pattern, sort_key or natural, storage_options), None))


@dataclass(eq=False)
class _Listing(Stage[Any, File]):
    url: Location = field(repr=False)
    pattern: str
    sort_key: Callable[[str], Any]
    storage_options: Mapping[str, Any] | None = field(repr=False)

    _name_ = "list_files"

    def __str__(self) -> str:
        return f"list_files({redacted(os.fspath(self.url))!r}, {self.pattern!r})"

    def _list(self) -> tuple[Sequence[File], Mark]:
        files = find_files(self.url, self.pattern, self.sort_key, self.storage_options)
        return files, mark_of("list_files", files=len(files), names=digest(ids_of(files)))

    def _open_(self, place: Place, start: int) -> View:
        files, mark = place.once(self._list)
        return NOTHING.listing(mark, files).resumed(start)
