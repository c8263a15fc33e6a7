"""The Hugging Face Hub. Its own driver asks the API about each file and reads far more than is wanted."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote, unquote

from episodepipes.base.errors import StorageError
from episodepipes.storage.remote.http import HttpStore, proxy_options
from episodepipes.storage.remote.store import Entry, Store

REPOSITORY = re.compile(
    r"(?!buckets/)(?:(?P<kind>dataset|space|model)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/|$)"
)
_MOST_LISTINGS = 64
_listings: dict[str, dict[str, tuple[int, str]]] = {}  # by their URLs, which name a commit


class HubStore(HttpStore):
    """One commit of one repository. A path is the URL without "hf://"."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

        self._root = url.removeprefix("hf://").rstrip("/")
        found = REPOSITORY.match(self._root)
        assert found is not None
        self._kind, self._name, self._prefix = found["kind"] or "model", found["name"], found[0].rstrip("/")
        self._asked = unquote(found["revision"] or "") or options.get("revision")
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        key = build_hf_headers(token=options.get("token"))
        self._key = {"Authorization": key["authorization"]} if "authorization" in key else {}
        self._redirects: dict[str, str] = {}
        super().__init__(url, options)

    def _connection(self) -> tuple[str, dict[str, Any]]:
        return self._endpoint, {"client_kwargs": proxy_options()}

    def _scrubbed(self, text: str) -> str:
        for value in self._key.values():
            text = text.replace(value.removeprefix("Bearer "), "***")
        return super()._scrubbed(text)

    def identity(self, path: str) -> str:
        return self._endpoint

    def url(self, path: str) -> str:
        return f"hf://{path}"

    def name(self, path: str) -> str:
        return posixpath.basename(path)

    def below(self, folder: str, relative: str) -> str:
        return Store.below(self, folder, relative)

    def _within(self, path: str) -> str:
        return path.removeprefix(self._prefix).strip("/")

    # The API.

    def _api(self, path: str) -> str:
        return f"{self._endpoint}/api/{self._kind}s/{self._name}/{path}"

    def _pages(self, url: str | None) -> list[Any]:
        async def page(url: str) -> tuple[Any, str | None]:
            async with await self._signed(url) as answer:
                following = self._accepted(answer, url).links.get("next")
                return json.loads(await answer.read()), following and str(following["url"])

        pages = []
        while url is not None:
            ((content, url),) = self._gathered(self._root, partial(self._retried, page), [url])
            pages.append(content)
        return pages

    async def _signed(self, url: str, **headers: str) -> Any:
        """The token goes only to the Hub. aiohttp drops it on a redirect to another host."""
        return await self._request("GET", url, **(self._key if url.startswith(f"{self._endpoint}/") else {}), **headers)

    def _accepted(self, answer: Any, url: str) -> Any:
        code, where = answer.headers.get("X-Error-Code"), self.url(self._prefix)
        login = "log in with `hf auth login`, or set HF_TOKEN"
        if code == "GatedRepo":
            raise StorageError(f"{where}: is gated. Accept its terms on its page, and {login}.")
        if code == "RepoNotFound" or answer.status == 401:
            raise StorageError(f"{where}: does not exist, or is private. If it is yours, {login}.")
        return super()._accepted(answer, url)

    def _commit_of(self, revision: str) -> str | None:
        with suppress(FileNotFoundError):
            return str(self._pages(self._api(f"revision/{quote(revision, '')}?expand=sha"))[0]["sha"])
        return None

    @cached_property
    def _commit(self) -> str:
        """Unless a revision is asked for, a LeRobot dataset's is the tag of its version, if it has that."""
        if (commit := self._commit_of(self._asked or "main")) is None:
            raise StorageError(
                f'{self.url(self._prefix)}: does not exist, or has no revision "{self._asked or "main"}".'
            )
        if self._asked or "meta/info.json" not in self._listing(commit, "meta", False):
            return commit
        with suppress(ValueError, LookupError, TypeError):
            return (
                self._commit_of(self._pages(self._file_url(commit, "meta/info.json"))[0]["codebase_version"]) or commit
            )
        return commit

    def _listing(self, commit: str, folder: str, recursive: bool) -> dict[str, tuple[int, str]]:
        """Each file's size and version, by its path in the repository."""
        url = self._api(f"tree/{commit}/{quote(folder)}".rstrip("/") + f"?recursive={recursive}")
        if (found := _listings.get(url)) is None:
            rows = []
            with suppress(FileNotFoundError):
                rows = [row for page in self._pages(url) for row in page if row["type"] == "file"]
            if len(_listings) >= _MOST_LISTINGS:
                _listings.clear()
            found = _listings[url] = {row["path"]: (row["size"], f"oid={row['oid']}") for row in rows}
        return found

    # Files.

    def stat(self, path: str) -> Entry:
        name, below_root = self._within(path), path.startswith(f"{self._root}/")
        folder = self._within(self._root) if below_root else posixpath.dirname(name)
        with self.errors(self.url(path)):
            if (found := self._listing(self._commit, folder, below_root).get(name)) is None:
                raise FileNotFoundError(path)
        return Entry(path, *found)

    def walk(self, root: str, depth: int | None) -> dict[str, Any]:
        folder = self._within(root)
        listed = self._within(self._root) if root.startswith(self._root) else folder
        with self.errors(self.url(root)):
            files = self._listing(self._commit, listed, True)
        inside = {name: found for name, found in files.items() if not folder or name.startswith(f"{folder}/")}
        entries = {name[len(folder) :].lstrip("/"): Entry(f"{self._prefix}/{name}", *inside[name]) for name in inside}
        return entries or {"": self.stat(root)}

    def entries(self, found: Sequence[Any]) -> list[Entry]:
        return list(found)

    def _file_url(self, commit: str, name: str) -> str:
        kind = "" if self._kind == "model" else f"{self._kind}s/"
        return f"{self._endpoint}/{kind}{self._name}/resolve/{commit}/{quote(name)}"

    async def _content(self, path: str, span: str) -> Any:
        """Each request to the Hub counts against a quota, so where it sent the last one is asked first."""
        if (known := self._redirects.get(path)) is not None:
            if (answer := await self._signed(known, Range=span)).ok:
                return answer
            answer.close()
        answer = await self._signed(self._file_url(self._commit, self._within(path)), Range=span)
        if answer.ok and answer.history:
            self._redirects[path] = str(answer.url)
        return answer

    def __reduce__(self) -> tuple[Any, ...]:
        pinned = {"_commit": self._commit} if "_commit" in vars(self) else None
        return HubStore, (self._url, self._options), pinned
