"""Files as a source."""

from collections.abc import Callable, Mapping
from typing import Any

from episodepipes.base.names import natural
from episodepipes.chain.link import Link
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.sources import FileSource
from episodepipes.storage.file import File, Location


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

    The folder is taken literally. The pattern is a shell's: case counts, and `**` crosses folders.

    >>> import episodepipes as ep
    >>> for name in ("10.txt", "2.txt", "notes.md"):
    ...     (folder / name).touch()
    >>> [file.id for file in ep.list_files(folder, "*.txt")]
    ['2.txt', '10.txt']
    """
    return Pipe(Link(FileSource(url, pattern, sort_key or natural, storage_options), None))
