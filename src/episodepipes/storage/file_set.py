"""Several files that a reader takes as one."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from episodepipes.storage.file import File, place_of
from episodepipes.storage.listing import LocalFiles, stamp_files


@dataclass(frozen=True)
class FileSet(File):
    """The files of one episode, as named `parts`. Its version changes with any of them, and it has no bytes itself."""

    parts: Mapping[str, Sequence[File]] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def of(url: str, id: str, parts: Mapping[str, Sequence[File]]) -> "FileSet":
        """Its `name` and its `sibling`s are those of the first part's first file."""
        stamps = [(name, stamp_files(files, range(len(files)))) for name, files in parts.items()]
        version = hashlib.blake2b(ascii(stamps).encode(), digest_size=16).hexdigest()
        size = sum(
            int(files.status["st_size"].sum()) if isinstance(files, LocalFiles) else sum(file.size for file in files)
            for files in parts.values()
        )
        return FileSet(url, size, version, id, -1, *place_of(next(iter(parts.values()))[0]), parts)
