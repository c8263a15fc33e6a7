"""The folders that the user named, which a listing of their files does not show."""

import re
from collections.abc import Iterable

from fsspec.utils import glob_translate


class NamedFolders:
    """`urls` are those of the places given to `open_dataset`, and may be globs. "a/*" names "a" itself."""

    def __init__(self, urls: Iterable[str]) -> None:
        self._urls = {re.sub(r"(/\**)+$", "", url) for url in urls}
        self._globs = [re.compile(glob_translate(url)) for url in self._urls if _is_glob(url)]
        self._known = {"": ""}

    def above(self, url: str) -> str:
        """Give the outermost named folder that holds this file or folder, or "" if none does."""
        folder = url.rpartition("/")[0]
        if folder not in self._known:
            named = folder in self._urls or any(glob.match(folder) for glob in self._globs)
            self._known[folder] = self.above(folder) or (folder if named else "")
        return self._known[folder]


def _is_glob(url: str) -> bool:
    return bool(re.search("[*[?]", url)) and all(part == "**" or "**" not in part for part in url.split("/"))
