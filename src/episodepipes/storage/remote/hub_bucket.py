"""A bucket on the Hugging Face Hub."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from episodepipes.storage.remote.hub import HubStore, Listing

_HASH = "X-Xet-Hash"  # a version is named as the header that a download is checked by


class BucketStore(HubStore):
    """One bucket. It has no commits, so each store lists it anew, and a file's version is the hash of its content."""

    pattern = re.compile(r"buckets/[^/]+/[^/]+(?:/|$)")

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._listings: dict[str, Listing] = {}

    def _files_below(self, folder: str) -> Listing:
        if folder not in self._listings:
            url = f"{self._endpoint}/api/{self._prefix}/tree/{quote(folder, '')}".rstrip("/") + "?recursive=True"
            self._listings[folder] = self._read_tree(url, lambda row: f"{_HASH}={row['xetHash']}")
        return self._listings[folder]

    def _files_around(self, name: str) -> Listing:
        return self._files_below(name)  # the API lists all paths that start so

    def _file_url(self, name: str) -> str:
        return f"{self._endpoint}/{self._prefix}/resolve/{quote(name)}"
