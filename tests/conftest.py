import gc
import os
import signal
import uuid
from typing import NamedTuple
from urllib.parse import quote

import fsspec
import pytest
import torch

import episodepipes as ep
import servers

os.environ.update(servers.OFFLINE, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    """Many tests collect garbage, and would each time go through all the objects of torch's modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """No test touches the user's own cache."""
    folder = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("EPISODEPIPES_CACHE", str(folder))
    monkeypatch.setattr("episodepipes.storage.remote.http._RESTART", 3)  # or each lasting fault would take 20 s
    monkeypatch.delenv("EPISODEPIPES_CACHE_BYTES", raising=False)
    return folder


@pytest.fixture
def no_gc():
    """Clean-up must not wait for the cycle collector."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(
    params=[{"workers": 0}, {"workers": 3}, {"workers": 2, "executor": "processes"}],
    ids=["inline", "threads", "processes"],
)
def workers(request):
    return request.param


@pytest.fixture(scope="session")
def s3_server():
    with servers.Server("s3") as server, servers.Proxy(server) as proxy:
        yield server, proxy


@pytest.fixture(scope="session")
def http_server(tmp_path_factory):
    with servers.Server("http", tmp_path_factory.getbasetemp()) as server, servers.Proxy(server) as proxy:
        yield server, proxy


class Cloud(NamedTuple):
    """A server behind a proxy. What is published is reached through the proxy."""

    kind: str
    server: servers.Server
    proxy: servers.Proxy
    root: object

    @property
    def options(self):
        return servers.s3_options(self.proxy) if self.kind == "s3" else {}

    def publish(self, folder):
        if self.kind == "s3":
            return servers.upload(self.server, folder)
        return f"{self.proxy.url}/{quote(folder.relative_to(self.root).as_posix())}"

    def replace(self, url, path):
        """Publish a changed file of a folder again."""
        if self.kind == "s3":
            fsspec.filesystem("s3", **servers.s3_options(self.server)).pipe_file(
                f"{url}/{path.name}", path.read_bytes()
            )

    def files(self, url, pattern="**/*"):
        return ep.list_files(url, pattern, storage_options=self.options)


def _cloud(request, kind):
    server, proxy = request.getfixturevalue(f"{kind}_server")
    proxy.set()
    return Cloud(kind, server, proxy, request.getfixturevalue("tmp_path_factory").getbasetemp())


@pytest.fixture(params=["s3", "http"])
def cloud(request):
    return _cloud(request, request.param)


@pytest.fixture
def s3(request):
    return _cloud(request, "s3")


@pytest.fixture
def http(request):
    return _cloud(request, "http")
