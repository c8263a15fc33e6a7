"""Web servers. fsspec's driver gives the session; it neither retries nor checks that an answer is the range asked."""

import asyncio
import posixpath
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from episodepipes.base.errors import StorageError
from episodepipes.storage.remote.http_session import session_options
from episodepipes.storage.remote.store import ByteSpan, Store, StoreEntry, changed, version_in
from episodepipes.storage.remote.waiting import timeout

T = TypeVar("T")

_DEEPEST = 64
PASSING = (408, 429, 500, 502, 503, 504)
_SILENCE = 30  # seconds without a byte, after which a request is made again
_RESTART = 20  # seconds for which a server that fails is tried again, unless it says how long to wait


class HttpStore(Store):
    """A web server, on which a path is a whole URL, percent-encoded, and a folder is a page of links."""

    def _driver_arguments(self) -> tuple[str, dict[str, Any]]:
        return self._url, self._options | {"client_kwargs": session_options(self._options.get("client_kwargs") or {})}

    def name(self, path: str) -> str:
        return unquote(posixpath.basename(urlsplit(path).path))

    def below(self, folder: str, relative: str) -> str:
        return urljoin(f"{folder.rstrip('/')}/", quote(relative))

    def stat(self, path: str) -> StoreEntry:
        with self.errors(self.url(path)):
            return self._parse_entry(
                path, self._run_requests(path, partial(self._retry, self._read_headers), [path])[0]
            )

    def entries(self, found: Sequence[tuple[str, Any]]) -> list[StoreEntry]:
        return [self.stat(url) if headers is None else self._parse_entry(url, headers) for url, headers in found]

    def _parse_entry(self, url: str, headers: Any) -> StoreEntry:
        size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length", "")
        if not size.isdecimal():
            raise StorageError(f"{self.url(url)}: the server does not say how large the file is.")
        return StoreEntry(url, int(size), version_in(headers))

    async def _read_headers(self, url: str) -> Any:
        async with await self._request("HEAD", url) as answer:
            # Signed links and some servers refuse HEAD, with any status.
            if answer.status in PASSING or (answer.ok and "Content-Length" in answer.headers):
                return self._check_status(answer, url).headers
        async with await self._request("GET", url, range_header(0, 1)) as answer:
            return self._check_status(answer, url).headers

    def walk(self, root: str, depth: int | None) -> dict[str, Any]:
        """Find the files below a page. It gives no sizes, and may not mark its folders, so each link is asked."""
        found: dict[str, Any] = {}
        links, top, level = [root], f"{root.rstrip('/')}/", 0
        with self.errors(self.url(root)):
            while links:
                folders = []
                for link, headers in zip(links, self._run_requests(root, self._headers_if_any, links), strict=True):
                    page = headers is not None and headers.get("Content-Type", "").startswith("text/html")
                    if link.endswith("/") or (page and not link.endswith((".html", ".htm"))):
                        folders.append(f"{link.rstrip('/')}/")
                    else:
                        found[unquote(link.removeprefix(top)) if level else ""] = link, headers
                if (level := level + 1) > _DEEPEST:
                    raise StorageError(
                        f"{self.url(root)}: its folders are more than {_DEEPEST} deep, or hold themselves."
                    )
                if depth is not None and level > depth:
                    break
                links = [link for page in self._run_requests(root, self._read_links, folders) for link in page]
        return found

    async def _headers_if_any(self, url: str) -> Any:
        """A link's headers, or None for a folder or a dead link, which is an error only if the pattern picks it."""
        with suppress(FileNotFoundError):
            return None if url.endswith("/") else await self._retry(self._read_headers, url)

    async def _read_links(self, folder: str) -> set[str]:
        """The links to a folder's own files and folders. Its page also links to its parent, and to ways of sorting."""
        ls = self.filesystem._ls  # noqa: SLF001  # fsspec names its public coroutines so
        links = await self._retry(partial(ls, folder, detail=False))
        names = (urljoin(folder, link).removeprefix(folder) for link in links if not {"?", "#"} & set(link))
        return {folder + name for name in names if name and "/" not in name.removesuffix("/")}

    def _fetch(self, file: StoreEntry, ranges: Sequence[ByteSpan]) -> list[bytes]:
        return self._run_requests(file.path, lambda span: self._retry(self._read_range, file, *span), ranges)

    async def _read_range(self, file: StoreEntry, start: int, stop: int) -> bytes:
        async with await self._request_range(file, start, stop) as answer:
            if answer.status == 416:
                raise changed(self.url(file.path))
            self.check(file, self._check_status(answer, file.path).headers)
            span, _, size = answer.headers.get("Content-Range", "").partition("/")
            if size.isdecimal() and int(size) != file.size:
                raise changed(self.url(file.path))
            if span != f"bytes {start}-{stop - 1}" and stop - start != file.size:
                raise StorageError(
                    f"{self.url(file.path)}: the server does not serve ranges, as Python's http.server does not; "
                    "use one that does, or download the files."
                )
            data: bytes = await answer.read()
            return data

    async def _request_range(self, file: StoreEntry, start: int, stop: int) -> Any:
        return await self._request("GET", file.path, range_header(start, stop))

    async def _request(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, follow: bool = True
    ) -> Any:
        import aiohttp
        import yarl

        filesystem = self.filesystem
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
        options = {"allow_redirects": follow, "timeout": filesystem.client_kwargs.get("timeout", timeout)}
        options |= filesystem.kwargs
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **(headers or {})}
        signed = "?" in url and url.isascii() and " " not in url  # whose every character counts
        target = yarl.URL(url, encoded=True) if signed else filesystem.encode_url(url)
        session = await filesystem.set_session()
        return await session.request(method, target, **options)

    def _check_status(self, answer: Any, url: str) -> Any:
        self.filesystem._raise_not_found_for_status(answer, url)  # noqa: SLF001  # a subclass's own errors
        return answer

    async def _retry(self, attempt: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Repeat a failing request. A server that is slow, or that asks us to wait, has the whole of the timeout."""
        failing_since = time.monotonic()
        deadline, pause = failing_since + timeout(), 0.1
        while True:
            try:
                return await attempt(*arguments)
            except Exception as error:
                asked, now = _parse_wait(getattr(error, "headers", None) or {}), time.monotonic()
                if asked or isinstance(error, TimeoutError):
                    failing_since = now + asked
                if not _may_pass(error) or now + max(asked, pause) > min(deadline, failing_since + _RESTART):
                    raise
            await asyncio.sleep(max(asked, pause))
            pause = min(2 * pause, 2.0)


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


def _may_pass(error: Exception) -> bool:
    """Whether the same request could succeed later."""
    import aiohttp

    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in PASSING
    broken = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | TimeoutError)
    return broken and not isinstance(error, aiohttp.ClientSSLError)


def _parse_wait(headers: Mapping[str, str]) -> float:
    """The seconds that Retry-After gives, as a number or a date, or RateLimit once nothing is left."""
    if (after := headers.get("Retry-After", "")).isdecimal():
        return int(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    return max(map(int, re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))), default=0)
