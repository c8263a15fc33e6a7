"""The Hub, and HTTP as it is really served, from stand-ins on loopback."""

import email.utils
import hashlib
import json
import pickle
import re
import time
import traceback
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.storage import disk_cache, whole_files
from episodepipes.storage.file import resolve
from episodepipes.storage.locks import lock
from episodepipes.storage.remote import hub_repository
from episodepipes.testing.made_research import write_gr1
from episodepipes.testing.made_robots import write_lerobot
from servers import serving
from support import plain, write_npz

pytestmark = pytest.mark.integration

TOKEN = "hf_a-dummy-token"


@pytest.fixture
def npz(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(99))
    return (tmp_path / "a.npz").read_bytes()


QUIRKS = {
    "signed": lambda request, age: request.path != "/a.npz?sig=a%2Bb%2Fc%3D" and (403, b"", {}),
    **{
        f"HEAD {code}": lambda request, age, code=code: request.command == "HEAD" and (code, b"", {})
        for code in (400, 404, 501)
    },
    "HEAD without a length": lambda request, age: request.command == "HEAD" and (200, b"", {"Content-Length": None}),
    "restart": lambda request, age: age < 1 and (503, b"", {}),
    "seconds": lambda request, age: age < 4 and (429, b"", {"Retry-After": 4}),
    "date": lambda request, age: (
        age < 4 and (429, b"", {"Retry-After": email.utils.formatdate(time.time() + 5, usegmt=True)})
    ),
    "rate limit": lambda request, age: age < 4 and (429, b"", {"RateLimit": '"api";r=0;t=4'}),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_file_from_a_server_with_a_quirk(npz, quirk):
    began = time.time()

    def answer(request):
        tag = 'W/"a"' if request.command == "HEAD" else '"a"'
        usual = (200, npz, {"ETag": tag}) if request.path.startswith("/a.npz?") else (404, b"", {})
        return QUIRKS[quirk](request, time.time() - began) or usual

    with serving(answer) as (url, seen):
        assert ep.open_dataset(f"{url}/a.npz?sig=a%2Bb%2Fc%3D").peek()["x"][:].tolist() == list(range(99))
    assert len(seen) < 20


@pytest.mark.parametrize(
    ("link", "asked"), [("/a%27.npz?type=a%2Fb&name=%27%7e", None), ("/a b.npz?sig=%2F", "/a%20b.npz?sig=%2F")]
)
def test_a_redirect_is_followed_as_it_was_given(npz, link, asked):
    def answer(request):
        if request.path == "/a.npz":
            return 302, b"", {"Location": link}
        return (200, npz, {"ETag": '"a"'}) if request.path == (asked or link) else (403, b"", {})

    with serving(answer) as (url, _):
        assert len((ep.source([f"{url}/a.npz"]) | ep.read_npz()).peek()) == 99


def test_a_whole_copy_that_is_damaged_is_downloaded_again(npz, cache_folder):
    def copy():
        with ep.extending.local_copy(ep.list_files(f"{url}/a.npz").peek()) as path, open(path, "rb") as stream:
            return stream.read()

    with serving(lambda request: (200, npz, {"ETag": '"a"'})) as (url, seen):
        assert copy() == copy() == npz and sum("Range" in headers for _, headers in seen) == 1
        (entry,) = cache_folder.glob("1/files/*/*")
        entry.write_bytes(npz[:500] + bytes(8) + npz[508:][::-1])
        assert copy() == npz


def test_the_environments_proxy_is_used(npz, monkeypatch):
    with serving(lambda request: (200, npz, {"ETag": '"a"'})) as (proxy, seen), serving(None) as (url, direct):
        for name, value in {"http_proxy": proxy, "no_proxy": "none.invalid"}.items():
            monkeypatch.setenv(name, value), monkeypatch.setenv(name.upper(), value)
        assert len((ep.source([f"{url}/a.npz"]) | ep.read_npz()).peek()) == 99
    assert seen[0][0] == f"{url}/a.npz" and not direct


@pytest.mark.parametrize("whole", [False, True])
def test_a_stuck_neighbour_is_gone_round(http, tmp_path, monkeypatch, whole, recwarn):
    write_gr1(tmp_path, [4]) if whole else write_npz(tmp_path, 4)
    url, cache = http.publish(tmp_path), disk_cache.disk_cache()
    file = next(file for file in http.files(url) if file.name in ("data.mdb", "0.npz"))
    path = cache.path("files", file.identity) if whole else cache.path("blocks", (file.identity, 0))
    monkeypatch.setattr(disk_cache, "_PATIENCE", 0.2), monkeypatch.setattr(whole_files, "_STILL", 0.2)
    rest = ep.segment(2) | ep.batch(2) | ep.collate()
    with cache.writing(path), lock(f"{path}.lck") as free:
        assert not free and plain(ep.open_dataset(url) | rest) == plain(ep.open_dataset(tmp_path) | rest)


@pytest.mark.parametrize("fault", ["lost reply", "conflict"])
def test_a_conditional_write_is_not_lost_to_itself(s3, tmp_path, monkeypatch, fault):
    (tmp_path / "old").write_text("old")
    store, folder = resolve(s3.publish(tmp_path), s3.options)
    real, calls = store.filesystem.pipe_file, []

    def faulty(*arguments, **options):
        if fault == "lost reply":
            real(*arguments, **options)  # and the driver tries again
        elif not calls:
            calls.append(cause := Exception())
            cause.response = {"Error": {"Code": "ConditionalRequestConflict"}}
            raise OSError from cause
        real(*arguments, **options)

    monkeypatch.setattr(store.filesystem, "pipe_file", faulty)
    store.put(f"{folder}/new", b"ours", new=True)
    assert store.filesystem.cat_file(f"{folder}/new") == b"ours"
    with pytest.raises(ep.StorageError, match="another writer came first"):
        store.put(f"{folder}/new", b"ours", new=True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The dataset "me/set", with a folder for each commit. `refs` names them. Files come from a second host.

    It takes the token in `refs["token"]`, and links with the signature in `refs["sig"]`. As on the real Hub, a link
    that was asked for with a range serves only that range. The bucket "me/set" is the folder "bucket".
    """
    monkeypatch.setenv("HF_TOKEN", TOKEN), monkeypatch.delenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", raising=False)
    refs = {"main": "c1", "token": TOKEN, "sig": "a%2F1"}
    monkeypatch.setattr(hub_repository, "_listings", {})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def api(request):
        parts, query = urlsplit(request.path).path, parse_qs(urlsplit(request.path).query)
        route = re.sub(r"/buckets/(me/\w+/\w+)", r"/datasets/\1/bucket", parts)
        name, verb, revision, path = re.fullmatch(r"(?:/api)?/datasets/me/(\w+)/(\w+)/([^/]+)/?(.*)", route).groups()
        if name != "set" or request.headers.get("Authorization") != f"Bearer {refs['token']}":
            return 401, b"", {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"}
        if verb == "revision":
            return (200, json.dumps({"sha": refs[revision]}).encode(), {}) if revision in refs else (404, b"", {})
        if verb == "resolve":
            link = f"{files_url}/{revision}/{path}?sig={refs['sig']}&range={quote(request.headers.get('Range', ''))}"
            return 302, b"", {"Location": link, "X-Xet-Hash": hash_of(tmp_path / revision / unquote(path))}
        if revision == "bucket":
            folder = tmp_path / revision
            found = [file for file in folder.rglob("*") if str(file).startswith(f"{folder}/{unquote(path)}")]
        elif (folder := tmp_path / revision / unquote(path)).is_dir():
            found = folder.glob("**/*" if query["recursive"] == ["True"] else "*")
        else:
            return 404, b"", {}
        found = sorted(file for file in found if file.is_file())
        first = int(query.get("cursor", [0])[0])
        rows = [
            {"type": "file", "path": str(file.relative_to(tmp_path / revision)), "size": file.stat().st_size}
            | {"xetHash" if revision == "bucket" else "oid": hash_of(file)}
            for file in found[first : first + 25]
        ]
        link = f'<{url}{parts}?recursive={query["recursive"][0]}&cursor={first + 25}>; rel="next"'
        return 200, json.dumps(rows).encode(), {"Link": link if found[first + 25 :] else None}

    def hash_of(file):
        return hashlib.sha1(file.read_bytes()).hexdigest()

    def content(request):
        signed = f"sig={refs['sig']}&range="
        if urlsplit(request.path).query not in (signed, signed + quote(request.headers.get("Range", ""))):
            return 403, b"", {}
        return 200, (tmp_path / unquote(urlsplit(request.path).path[1:])).read_bytes(), {}

    with serving(content) as (files_url, downloads), serving(api) as (url, calls):
        yield {"storage_options": {"endpoint": url}}, refs, calls, downloads


def test_the_hub_is_listed_once_and_read_in_ranges_of_one_commit(hub, tmp_path):
    options, refs, calls, downloads = hub
    for commit, value in (("c1", 1), ("c2", 2)):
        (folder := tmp_path / commit / "a b").mkdir(parents=True)
        for number in range(60):
            np.savez(folder / f"{number}.npz", x=np.full((2000 if number == 0 else 2, 1000), value))
    episodes = ep.open_dataset("hf://datasets/me/set", **options)
    refs["main"] = "c2"
    copies = pickle.loads(pickle.dumps(list(episodes)))
    assert len(copies) == 60 and copies[0]["x"][[5, 900, 1500], 0].tolist() == [1, 1, 1]
    assert len([path for path, _ in calls if path.startswith("/api")]) <= 6
    spans = [re.findall(r"\d+", headers["Range"]) for path, headers in downloads if "/0.npz" in path]
    assert sum(int(last) - int(first) for first, last in spans) < 2**20 and len(spans) >= 4
    assert len([path for path, _ in calls if path.endswith("/0.npz")]) <= 2  # once here, and once for the copies
    assert TOKEN not in str(downloads) and TOKEN.encode() not in pickle.dumps(copies)
    assert ep.open_dataset("hf://datasets/me/set/a b/3.npz", **options).peek()["x"][0, 0] == 2
    assert len(ep.open_dataset("hf://datasets/me/set/a b/1*.npz", **options)) == 11


def test_a_lerobot_set_is_read_at_the_tag_of_its_version(hub, tmp_path):
    options, refs, _, _ = hub
    write_lerobot(tmp_path / "c1", [3]), write_lerobot(tmp_path / "c2", [4, 5])
    assert len(ep.open_dataset("hf://datasets/me/set", **options)) == 1
    refs["v3.0"] = "c2"
    rest = ep.segment(2) | ep.batch(2) | ep.collate(workers=2, executor="processes")
    assert plain(ep.open_dataset("hf://datasets/me/set", **options) | rest) == plain(
        ep.open_dataset(tmp_path / "c2") | rest
    )
    assert len(ep.open_dataset("hf://datasets/me/set@main", **options)) == 1


@pytest.mark.parametrize(
    ("name", "cause"), [("gated", "is gated"), ("absent", "does not exist"), ("set@v9", 'no revision "v9"')]
)
def test_the_hubs_refusals_say_why_and_show_no_token(hub, name, cause):
    with pytest.raises(ep.StorageError, match=cause) as error:
        ep.open_dataset(f"hf://datasets/me/{name}", **hub[0])
    assert TOKEN not in "".join(traceback.format_exception(error.value))


def write_rows(folder, value=1):
    """A file of 12 steps, each of which needs a download of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "0.npz", x=np.full((12, 2**18), value, np.uint8))


def test_a_link_and_a_token_that_expire_are_renewed(hub, tmp_path, monkeypatch):
    options, refs, calls, _ = hub
    write_rows(tmp_path / "c1")
    column = ep.open_dataset("hf://datasets/me/set", **options).peek()["x"]
    refs.update(sig="a%2F2", token="hf_a-second-dummy-token")
    monkeypatch.setenv("HF_TOKEN", refs["token"])
    assert all(column[step].all() for step in range(1, 12, 2))
    assert sum("/resolve/" in path for path, _ in calls) == 3


def test_netrc_does_not_get_in_the_way_of_the_token_behind_a_proxy(hub, tmp_path, monkeypatch):
    options, _, _, downloads = hub
    write_rows(tmp_path / "c1")
    (tmp_path / "netrc").write_text("default login me password a-dummy\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("https_proxy", options["storage_options"]["endpoint"])
    assert ep.open_dataset("hf://datasets/me/set", **options).peek()["x"][5].all()
    assert not any("Authorization" in headers for _, headers in downloads)


@pytest.mark.parametrize(("kind", "folder"), [("datasets", "c1"), ("buckets", "bucket")])
def test_offline_what_is_cached_is_read_and_nothing_is_asked(hub, tmp_path, monkeypatch, kind, folder):
    options, _, calls, downloads = hub
    write_rows(tmp_path / folder)
    assert ep.open_dataset(f"hf://{kind}/me/set", **options).peek()["x"][2].all()
    calls.clear(), downloads.clear(), hub_repository._listings.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    column = ep.open_dataset(f"hf://{kind}/me/set", **options).peek()["x"]
    assert column[2].all()
    with pytest.raises(ep.StorageError, match=r"0\.npz: is not all in the disk cache, and HF_HUB_OFFLINE"):
        column[8]
    with pytest.raises(ep.StorageError, match="HF_HUB_OFFLINE"):
        ep.open_dataset(f"hf://{kind}/me/other", **options)
    assert not calls and not downloads


def test_a_bucket_is_read_in_ranges_and_never_in_two_versions(hub, tmp_path):
    options, refs, calls, downloads = hub
    write_rows(tmp_path / "bucket/a b"), write_rows(tmp_path / "bucket/a b2")
    (episode,) = ep.open_dataset("hf://buckets/me/set/a b", **options)
    assert episode["x"][[3, 6]].all() and sum("/resolve/" in path for path, _ in calls) == 1 and len(calls) <= 3
    spans = [re.findall(r"\d+", headers["Range"]) for _, headers in downloads]
    assert sum(int(last) - int(first) for first, last in spans) < 2**20
    write_rows(tmp_path / "bucket/a b", 2)
    refs["sig"] = "expired"
    with pytest.raises(ep.StorageError, match="changed after it was listed"):
        episode["x"][9]
    assert ep.open_dataset("hf://buckets/me/set/a b/0.npz", **options).peek()["x"][3, 0] == 2
