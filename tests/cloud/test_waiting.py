"""A store that stalls is given up, and one that is only slow is not."""

import signal
import threading
import time
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

import episodepipes as ep
from episodepipes.storage.file import resolve
from episodepipes.storage.remote import waiting
from servers import OFFLINE, s3_options, serving
from support import start_script, write_npz

pytestmark = pytest.mark.integration

PAGES = 12


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(waiting, "_QUIET", 0.2)
    monkeypatch.setenv("EPISODEPIPES_TIMEOUT", "1")


@pytest.fixture
def stand_in(monkeypatch):
    """A bucket with one file on each page, and a site with folders within folders. `pause` comes before each answer."""
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    store, ended = SimpleNamespace(pause=0), threading.Event()

    def answer(request):
        ended.wait(store.pause)
        return bucket_page(request.path) if request.path.startswith("/bucket") else site_page(request.path)

    with serving(answer) as (store.url, _):
        store.places = {"s3": ("s3://bucket/data", s3_options(store)), "http": (f"{store.url}/data/", {})}
        yield store
        ended.set()


def bucket_page(path):
    page = int(parse_qs(urlsplit(path).query).get("continuation-token", ["1"])[0])
    file = f"<Contents><Key>data/{page}.npz</Key><Size>1</Size><ETag>a</ETag></Contents>"
    more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page + 1}</NextContinuationToken>"
    return 200, f"<ListBucketResult>{file}{more * (page < PAGES)}</ListBucketResult>".encode(), {}


def site_page(path):
    if path.endswith(".npz"):
        return 200, b"x", {"ETag": "a"}
    links = '<a href="0.npz">0</a>' + '<a href="more/">more</a>' * (path.count("more") < PAGES - 1)
    return 200, links.encode(), {"Content-Type": "text/html"}


def listed(store, kind, pattern="**/*.npz"):
    url, options = store.places[kind]
    return list(ep.list_files(url, pattern, storage_options=options))


def test_a_stalled_read_is_warned_of_and_given_up(cloud, tmp_path, request):
    write_npz(tmp_path, 5)
    files = ep.source(list(cloud.files(cloud.publish(tmp_path))))
    request.getfixturevalue("impatient")
    cloud.proxy.set(stall=True)
    warned = pytest.warns(ep.DataWarning, match=r"Still waiting for .*0.npz")
    with warned, pytest.raises(ep.StorageError, match=r"0.npz.*in 1 s.*EPISODEPIPES_TIMEOUT"):
        list(files | ep.read_npz())


@pytest.mark.parametrize("kind", ["s3", "http"])
@pytest.mark.parametrize("pattern", ["*.npz", "**/*.npz"])
def test_a_stalled_listing_is_warned_of_and_given_up(stand_in, impatient, kind, pattern):
    stand_in.pause = 600
    warned = pytest.warns(ep.DataWarning, match=r"Still waiting for .*/data")
    with warned, pytest.raises(ep.StorageError, match=r"/data.*in 1 s.*EPISODEPIPES_TIMEOUT"):
        listed(stand_in, kind, pattern)


@pytest.mark.parametrize("kind", ["s3", "http"])
def test_a_listing_goes_on_past_the_timeout_while_its_pages_arrive(stand_in, monkeypatch, kind):
    expected = listed(stand_in, kind)
    stand_in.pause = 0.25
    monkeypatch.setenv("EPISODEPIPES_TIMEOUT", "2")
    assert listed(stand_in, kind) == expected and len(expected) == PAGES


@pytest.mark.parametrize("verb", ["put", "remove"])
def test_a_stalled_write_is_warned_of_and_given_up(stand_in, impatient, verb):
    store, folder = resolve(*stand_in.places["s3"])
    stand_in.pause = 600
    warned = pytest.warns(ep.DataWarning, match=r"Still waiting for s3://bucket/data/new")
    with warned, pytest.raises(ep.StorageError, match=r"data/new.*in 1 s.*EPISODEPIPES_TIMEOUT"):
        store.put(f"{folder}/new", b"") if verb == "put" else store.remove(f"{folder}/new")


def test_a_job_that_was_suspended_past_the_timeout_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_TIMEOUT", "2")
    asked, resumed = threading.Event(), threading.Event()

    def answer(request):
        asked.set()
        resumed.wait(60)
        return site_page(request.path)

    with serving(answer) as (url, _):
        code = "import sys, episodepipes as ep; print(len(ep.list_files(sys.argv[1], '*.npz')))"
        with start_script(tmp_path, code, f"{url}/data/") as job:
            assert asked.wait(60)
            job.send_signal(signal.SIGSTOP)
            time.sleep(2.5)
            job.send_signal(signal.SIGCONT)
            time.sleep(0.3)
            resumed.set()
            assert job.communicate()[0] == "1\n"
