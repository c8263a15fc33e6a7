"""What the Hugging Face Hub's repositories and buckets have in common.

The Hub's own driver asks the API about each file and reads far more than is wanted, and both count against quotas.
`HfApi` is not used either: its calls block with no deadline, cannot be stopped with the pipe, and know buckets only in
recent releases.
"""

import asyncio
import json
import posixpath
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, TypeVar
from urllib.parse import urljoin
from weakref import WeakValueDictionary

from episodepipes.base.errors import StorageError
from episodepipes.base.per_process import PerProcess
from episodepipes.storage import index
from episodepipes.storage.remote.http import PASSING, HttpStore, range_header
from episodepipes.storage.remote.http_session import session_options
from episodepipes.storage.remote.store import ByteSpan, Store, StoreEntry

T = TypeVar("T")

Listing = Mapping[str, tuple[int, str]]
"""Each file's size and version, by its path in the repository or bucket."""

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


class HubStore(HttpStore, ABC):
    """One repository or bucket. A path is the URL without "hf://"."""

    pattern: ClassVar[re.Pattern[str]]
    """Matches the start of a path, which names the repository or bucket."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants

        self._root = url.removeprefix("hf://").rstrip("/")
        address = self.pattern.match(self._root)
        assert address is not None
        self._address, self._prefix = address.groupdict(), address[0].rstrip("/")
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._offline: bool = constants.HF_HUB_OFFLINE
        self._tokens_sent: frozenset[str] = frozenset()
        self._known_links: dict[StoreEntry, str] = {}
        self._link_turns = PerProcess(WeakValueDictionary[StoreEntry, asyncio.Lock])
        super().__init__(url, options)

    @abstractmethod
    def _files_below(self, folder: str) -> Listing:
        """All files in a folder and its subfolders, and perhaps others."""

    @abstractmethod
    def _files_around(self, name: str) -> Listing:
        """A listing that costs little, and has this file if it exists."""

    @abstractmethod
    def _file_url(self, name: str) -> str: ...

    def _driver_arguments(self) -> tuple[str, dict[str, Any]]:
        return self._endpoint, {"client_kwargs": session_options({})}

    def _hide_secrets(self, text: str) -> str:
        for token in self._tokens_sent:
            text = text.replace(token, "***")
        return super()._hide_secrets(text)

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

    # Requests.

    async def _request(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, follow: bool = True
    ) -> Any:
        """Make a request. The token goes only to the Hub. aiohttp drops it on a redirect to another host."""
        login = await self._authorization() if self._on_hub(url) else {}
        return await super()._request(method, url, {**login, **(headers or {})}, follow)

    def _on_hub(self, url: str) -> bool:
        return url.startswith(f"{self._endpoint}/")

    async def _authorization(self) -> dict[str, str]:
        """The header with the token. It is looked up for each request, as huggingface_hub then renews an old one."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

        headers = await asyncio.to_thread(build_hf_headers, token=self._options.get("token"))
        if "authorization" not in headers:
            return {}
        self._tokens_sent |= {headers["authorization"].removeprefix("Bearer ")}
        return {"Authorization": headers["authorization"]}

    def _check_status(self, answer: Any, url: str) -> Any:
        code, where = answer.headers.get("X-Error-Code"), self.url(self._prefix)
        login = "log in with `hf auth login`, or set HF_TOKEN"
        if code == "GatedRepo":
            raise StorageError(f"{where}: is gated. Accept its terms on its page, and {login}.")
        if code == "RepoNotFound" or answer.status == 401:
            raise StorageError(f"{where}: does not exist, or is private. If it is yours, {login}.")
        return super()._check_status(answer, url)

    def _pages(self, url: str | None) -> list[Any]:
        """The JSON of each page of an answer."""

        async def read_page(url: str) -> tuple[Any, str | None]:
            async with await self._request("GET", url) as answer:
                following = self._check_status(answer, url).links.get("next")
                return json.loads(await answer.read()), following and str(following["url"])

        pages = []
        while url is not None:
            ((content, url),) = self._run_requests(self._root, partial(self._retry, read_page), [url])
            pages.append(content)
        return pages

    # Offline.

    def _ask_or_recall(self, question: str, ask: Callable[[], T]) -> T:
        """`ask()`, whose answer is kept on disk as JSON. Offline, it is the answer that was kept last."""
        if not self._offline:
            index.keep_bytes((self._endpoint, question), zlib.compress(json.dumps(answer := ask()).encode(), 1))
            return answer
        if (kept := index.recall_bytes((self._endpoint, question))) is None:
            raise self._not_cached(self._root)
        recalled: T = json.loads(zlib.decompress(kept))
        return recalled

    def _not_cached(self, path: str) -> StorageError:
        return StorageError(
            f"{self.url(path)}: is not all in the disk cache, and HF_HUB_OFFLINE keeps this job offline. Read it once "
            "without that variable and with the same EPISODEPIPES_CACHE, or download it and open the folder."
        )

    # Listing.

    def _read_tree(self, url: str, version_of: Callable[[Mapping[str, Any]], str]) -> Listing:
        """The files that the API lists at `url`, which are none if it has no such folder."""

        def ask() -> Listing:
            with suppress(FileNotFoundError):
                rows = [row for page in self._pages(url) for row in page if row["type"] == "file"]
                return {row["path"]: (row["size"], version_of(row)) for row in rows}
            return {}

        return self._ask_or_recall(url, ask)

    def stat(self, path: str) -> StoreEntry:
        name, below_root = self._within(path), path.startswith(f"{self._root}/")
        with self.errors(self.url(path)):
            files = self._files_below(self._within(self._root)) if below_root else self._files_around(name)
            if name not in files:
                raise FileNotFoundError(path)
        return StoreEntry(path, *files[name])

    def walk(self, root: str, depth: int | None) -> dict[str, Any]:
        folder = self._within(root)
        with self.errors(self.url(root)):
            files = self._files_below(self._within(self._root) if root.startswith(self._root) else folder)
        inside = {name: found for name, found in files.items() if not folder or name.startswith(f"{folder}/")}
        entries = {
            name[len(folder) :].lstrip("/"): StoreEntry(f"{self._prefix}/{name}", *inside[name]) for name in inside
        }
        return entries or {"": self.stat(root)}

    def entries(self, found: Sequence[Any]) -> list[StoreEntry]:
        return list(found)

    # Downloading.

    def _fetch(self, file: StoreEntry, ranges: Sequence[ByteSpan]) -> list[bytes]:
        if self._offline:
            raise self._not_cached(file.path)
        return super()._fetch(file, ranges)

    async def _request_range(self, file: StoreEntry, start: int, stop: int) -> Any:
        """Request a range. Requests to the Hub count against a quota, so parts of a file are read from its link."""
        span, url = range_header(start, stop), self._file_url(self._within(file.path))
        link = url if stop - start == file.size else await self._link_to(file, url)
        answer = await self._request("GET", link, span)
        if link != url and not answer.ok and answer.status not in PASSING:  # the link has expired
            answer.close()
            self._known_links.pop(file, None)
            answer = await self._request("GET", url, span)
        try:
            for redirect in answer.history:
                self.check(file, redirect.headers)
        except StorageError:
            answer.close()
            raise
        return answer

    async def _link_to(self, file: StoreEntry, url: str) -> str:
        """A file's link. Of the reads that need it at once, one asks for it."""
        async with self._link_turns.get().setdefault(file, asyncio.Lock()):
            if file not in self._known_links:
                self._known_links[file] = await self._ask_for_link(file, url)
            return self._known_links[file]

    async def _ask_for_link(self, file: StoreEntry, url: str) -> str:
        """Where the Hub sends a request for the file. It is asked with no range, or it signs for that range alone."""
        for _ in range(_MOST_REDIRECTS):
            async with await self._request("HEAD", url, follow=False) as answer:
                if answer.status in PASSING:
                    answer.raise_for_status()
                if answer.status not in _REDIRECTS:  # it serves the file itself, or refuses the read as well
                    break
                self.check(file, answer.headers)
                url = urljoin(url, answer.headers["Location"])
            if not self._on_hub(url):
                break
        return url
