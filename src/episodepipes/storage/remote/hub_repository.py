"""A dataset, model or space on the Hugging Face Hub."""

import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from episodepipes.base.errors import StorageError
from episodepipes.storage.remote.hub import HubStore, Listing

_MOST_LISTINGS = 64
_listings: dict[str, Listing] = {}  # by their URLs, which name a commit


class RepositoryStore(HubStore):
    """One commit of one repository."""

    pattern = re.compile(
        r"(?!buckets/)(?:(?P<kind>dataset|space|model)s/)?(?P<name>[^/@]+/[^/@]+)"
        r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/|$)"
    )

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._kind, self._name = self._address["kind"] or "model", self._address["name"]
        self._asked = unquote(self._address["revision"] or "") or options.get("revision")

    def _api(self, path: str) -> str:
        return f"{self._endpoint}/api/{self._kind}s/{self._name}/{path}"

    @cached_property
    def _commit(self) -> str:
        return self._ask_or_recall(f"commit of {self._kind} {self._name} at {self._asked!r}", self._find_commit)

    def _find_commit(self) -> str:
        """The commit to read. With no revision asked for, that of a LeRobot dataset is the tag of its version."""
        if (commit := self._commit_of(self._asked or "main")) is None:
            raise StorageError(
                f'{self.url(self._prefix)}: does not exist, or has no revision "{self._asked or "main"}".'
            )
        if self._asked or "meta/info.json" not in self._list_folder(commit, "meta", recursive=False):
            return commit
        with suppress(ValueError, LookupError, TypeError):
            (info,) = self._pages(self._url_at(commit, "meta/info.json"))
            return self._commit_of(info["codebase_version"]) or commit
        return commit

    def _commit_of(self, revision: str) -> str | None:
        with suppress(FileNotFoundError):
            return str(self._pages(self._api(f"revision/{quote(revision, '')}?expand=sha"))[0]["sha"])
        return None

    def _list_folder(self, commit: str, folder: str, *, recursive: bool) -> Listing:
        url = self._api(f"tree/{commit}/{quote(folder)}".rstrip("/") + f"?recursive={recursive}")
        if (found := _listings.get(url)) is None:
            if len(_listings) >= _MOST_LISTINGS:
                _listings.clear()
            found = _listings[url] = self._read_tree(url, lambda row: f"oid={row['oid']}")
        return found

    def _files_below(self, folder: str) -> Listing:
        return self._list_folder(self._commit, folder, recursive=True)

    def _files_around(self, name: str) -> Listing:
        return self._list_folder(self._commit, posixpath.dirname(name), recursive=False)

    def _file_url(self, name: str) -> str:
        return self._url_at(self._commit, name)

    def _url_at(self, commit: str, name: str) -> str:
        kind = "" if self._kind == "model" else f"{self._kind}s/"
        return f"{self._endpoint}/{kind}{self._name}/resolve/{commit}/{quote(name)}"

    def _state_for_copies(self) -> dict[str, Any]:
        pinned = {"_commit": self._commit} if "_commit" in vars(self) else {}
        return super()._state_for_copies() | pinned
