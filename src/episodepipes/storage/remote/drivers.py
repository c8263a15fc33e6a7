"""From a URL to its store."""

from collections.abc import Mapping
from typing import Any

import fsspec

from episodepipes.base.errors import StorageError
from episodepipes.storage.remote.http import HttpStore
from episodepipes.storage.remote.hub_bucket import BucketStore
from episodepipes.storage.remote.hub_repository import RepositoryStore
from episodepipes.storage.remote.s3 import S3Store
from episodepipes.storage.remote.store import Store

_STORES = {"s3": S3Store, "s3a": S3Store, "http": HttpStore, "https": HttpStore}
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http", "hf": "hub"}
_PACKAGES = {"s3": "s3fs", "gcs": "gcsfs", "http": "aiohttp", "hub": "huggingface_hub aiohttp"}


def store_at(url: str, options: Mapping[str, Any]) -> tuple[Store | None, str]:
    """The store, or None for the local disk, and the path within it."""
    protocol = url.partition("://")[0]
    driver = _driver(url, protocol.partition("::")[0])
    if protocol == "hf":
        path = url.removeprefix("hf://").rstrip("/")
        for kind in (BucketStore, RepositoryStore):
            if kind.pattern.match(path):
                _driver(url, "https")
                return kind(url, options), path
    path_of = driver._strip_protocol  # noqa: SLF001  # a part of fsspec's interface, despite its name
    if "local" in driver.protocol:
        return None, path_of(url)
    store = _STORES.get(protocol, Store)(url, options)
    return store, fsspec.core.url_to_fs(url, **options)[1] if "::" in url else path_of(url)


def _driver(url: str, protocol: str) -> Any:
    try:
        return fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(protocol)
        cure = f'pip install {_PACKAGES[extra]}, which is the extra "{extra}" of episodepipes' if extra else error
        raise StorageError(f'{url}: no driver for "{protocol}" is installed: {str(cure).rstrip(".")}.') from error
