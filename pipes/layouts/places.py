"""The files of a place, of a glob, or of several."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from episodepipes.base.errors import StorageError
from episodepipes.base.names import natural
from episodepipes.storage.file import File, Location, with_slashes
from episodepipes.storage.listing import find_files

Options = Mapping[str, Any] | None


def files_of(places: Sequence[Location], options: Options) -> list[File]:
    """Each once. With several places, ids count from the folder that holds them all."""
    listings = [_at(place, options) for place in places]
    if len(listings) == 1:
        return listings[0]
    roots = [files[0].url.removesuffix(files[0].id) for files in listings]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*(root.split("/")[:-1] for root in roots), strict=False))
    above = sum(len(parts[0]) + 1 for parts in shared)
    return list({file.url: replace(file, id=file.url[above:]) for files in listings for file in files}.values())


def _at(place: Location, options: Options) -> list[File]:
    """A name is a glob only if nothing has that very name."""
    try:
        return find_files(place, "**/*", natural, options)
    except StorageError:
        parts = with_slashes(os.fspath(place)).split("/")
        magic = "[*[]" if "://" in os.fspath(place) else "[*[?]"  # in a URL, a question mark starts the query
        if (first := next((at for at, part in enumerate(parts) if re.search(magic, part)), None)) is None:
            raise
    return _matching("/".join(parts[:first]) or ("/" if first else "."), "/".join(parts[first:]).rstrip("/"), options)


def _matching(root: str, pattern: str, options: Options) -> list[File]:
    """The files that match, and those below the folders that do."""
    below: list[File] = []
    with suppress(StorageError):
        below = find_files(root, f"{pattern}/**/*", natural, options)
    try:
        return sorted(
            {file.id: file for file in below + find_files(root, pattern, natural, options)}.values(),
            key=lambda file: natural(file.id),
        )
    except StorageError:
        if not below:
            raise
    return below
