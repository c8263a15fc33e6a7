"""Where a dataset is: one or several folders, files, globs or URLs."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from fsspec.utils import glob_translate

from episodepipes.base.errors import StorageError, redacted
from episodepipes.base.names import natural
from episodepipes.storage.file import File, Location, with_slashes
from episodepipes.storage.listing import Folder, find_files

Options = Mapping[str, Any] | None


class Places:
    """The folders, files, globs or URLs that were `given` for one dataset."""

    def __init__(self, url: Location | Sequence[Location], storage_options: Options = None) -> None:
        self.given = [url] if isinstance(url, str | os.PathLike) else list(url)
        self.storage_options = storage_options
        if not self.given:
            raise ValueError("open_dataset needs at least one place.")
        self._folders = [Folder.at(place, storage_options) for place in self.given]
        self._named = {re.sub(r"(/\**)+$", "", folder.url) for folder in self._folders}  # "a/*" names "a" itself
        self._globs = [re.compile(glob_translate(url)) for url in self._named if _is_glob(url)]
        self._outermost = {"": ""}

    def list_files(self) -> Sequence[File]:
        """List each file once. With several places, ids count from the folder that holds them all."""
        listings = [_list_place(place, self.storage_options) for place in self.given]
        if len(listings) == 1:
            return listings[0]
        roots = [files[0].url.removesuffix(files[0].id).split("/")[:-1] for files in listings]
        shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*roots, strict=False))
        above = sum(len(parts[0]) + 1 for parts in shared)
        return list({file.url: replace(file, id=file.url[above:]) for files in listings for file in files}.values())

    def find_in_each(self, paths: Sequence[str]) -> list[File]:
        """Find one of these paths in each place, with no listing. Give none unless every place has one."""
        found = []
        for folder in self._folders:
            try:
                file = next(filter(None, map(folder.find, paths)), None)
            except StorageError:  # some servers forbid what is missing, and a real fault shows in the listing
                return []
            if file is None:
                return []
            found.append(file)
        return found

    def named_above(self, url: str) -> str:
        """Give the outermost of the given folders that holds this file or folder, or "" if none does."""
        folder = url.rpartition("/")[0]
        if folder not in self._outermost:
            named = folder in self._named or any(glob.match(folder) for glob in self._globs)
            self._outermost[folder] = self.named_above(folder) or (folder if named else "")
        return self._outermost[folder]

    def __str__(self) -> str:
        return ", ".join(redacted(str(place)) for place in self.given)


def _is_glob(url: str) -> bool:
    return bool(re.search("[*[?]", url)) and all(part == "**" or "**" not in part for part in url.split("/"))


def _list_place(place: Location, options: Options) -> Sequence[File]:
    """A name is a glob only if nothing has that very name."""
    try:
        return find_files(place, "**/*", natural, options)
    except StorageError:
        parts = with_slashes(os.fspath(place)).split("/")
        magic = "[*[]" if "://" in os.fspath(place) else "[*[?]"  # in a URL, a question mark starts the query
        if (first := next((at for at, part in enumerate(parts) if re.search(magic, part)), None)) is None:
            raise
    return _list_matches(
        "/".join(parts[:first]) or ("/" if first else "."), "/".join(parts[first:]).rstrip("/"), options
    )


def _list_matches(root: str, pattern: str, options: Options) -> list[File]:
    """The files that match, and those below the folders that do."""
    below: list[File] = []
    with suppress(StorageError):
        below = list(find_files(root, f"{pattern}/**/*", natural, options))
    try:
        return sorted(
            {file.id: file for file in [*below, *find_files(root, pattern, natural, options)]}.values(),
            key=lambda file: natural(file.id),
        )
    except StorageError:
        if not below:
            raise
    return below
