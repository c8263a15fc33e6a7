"""How aiohttp is set up, so that it follows links and uses proxies as curl does."""

import string
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass


def session_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `ClientSession`, of which those that the user has `given` prevail.

    By default aiohttp rewrites the escapes of a redirect, which breaks a signature. Its `trust_env` finds proxies, but
    also reads .netrc, and then refuses to send a token to any host that has an entry there.
    """
    proxies = {} if "trust_env" in given else getproxies()
    return {"requote_redirect_url": False, "request_class": partial(_build_request, proxies), **given}


def _build_request(proxies: Mapping[str, str], method: str, url: Any, **options: Any) -> Any:
    """aiohttp calls this for each request, and again for each redirect, whose host may need another proxy."""
    import aiohttp
    import yarl

    escaped = quote(url.raw_path_qs, string.punctuation, errors="surrogateescape")
    if escaped != url.raw_path_qs:  # a server has left a space or a letter beyond ASCII in its link
        url = yarl.URL(f"{url.origin()}{escaped}", encoded=True)
    proxy = proxies.get(url.scheme)
    if proxy and options.get("proxy") is None and not proxy_bypass(f"{url.host}:{url.port}"):
        options["proxy"] = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
    return aiohttp.ClientRequest(method, url, **options)
