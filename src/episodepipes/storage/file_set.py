"""Several files that a reader takes as one."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from episodepipes.storage.file import File, place_of
from episodepipes.storage.listing import Folder, LocalFiles, stamp_files, take_files, urls_of


@dataclass(frozen=True)
class FileSet(File):
    """The files of one episode, as named `parts`. Its version changes with any of them, and it has no bytes itself."""

    parts: Mapping[str, Sequence[File]] = field(default_factory=dict, repr=False, compare=False)
    _stamps_: tuple[int, ...] = field(default=(), repr=False, compare=False)
    """A number for the version of each part."""

    @staticmethod
    def of(url: str, id: str, parts: Mapping[str, Sequence[File]]) -> "FileSet":
        """Its `name` and its `sibling`s are those of the first part's first file."""
        stamps = {name: stamp_files(files, range(len(files))) for name, files in parts.items()}
        version = hashlib.blake2b(ascii(stamps).encode(), digest_size=16).hexdigest()
        size = sum(
            int(files.status["st_size"].sum()) if isinstance(files, LocalFiles) else sum(file.size for file in files)
            for files in parts.values()
        )
        numbers = tuple(int(stamp[:15], 16) for stamp in stamps.values())
        return FileSet(url, size, version, id, -1, *place_of(next(iter(parts.values()))[0]), parts, numbers)


@dataclass(frozen=True, kw_only=True)
class StandIn(File):
    """A file that is read with others in its `folder`, whose version is that of all files below it."""

    folder: FileSet = field(repr=False, compare=False)


def stand_for_folders(files: Collection[File], listing: Sequence[File]) -> dict[File, StandIn]:
    """Make a `StandIn` of each file. The listing has all that is in their folders, or else is empty."""
    below = {posixpath.dirname(file.url): defaultdict[str, list[int]](list) for file in files}
    if not listing:
        folders = {posixpath.dirname(file.url): Folder.at(file, None, file.name) for file in files}
        listing = sorted({*files, *(one for folder in folders.values() for one in folder.files())}, key=str)
    for place, url in enumerate(urls_of(listing)):
        folder = url
        while folder := folder.rpartition("/")[0]:
            if folder in below:
                below[folder][url.rpartition(".")[2]].append(place)

    def stand_in(file: File) -> StandIn:
        url = posixpath.dirname(file.url)
        parts = {suffix: take_files(listing, np.array(places)) for suffix, places in below[url].items()}
        folder = replace(FileSet.of(url, file.id, parts or {"": [file]}), parts={})
        return StandIn(**{one.name: getattr(file, one.name) for one in fields(File)}, folder=folder)

    return {file: stand_in(file) for file in files}
