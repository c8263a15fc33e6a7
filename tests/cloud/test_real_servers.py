"""The Hub, and HTTP as it is really served, from stand-ins on loopback."""

import email.utils
import hashlib
import json
import pickle
import re
import time
import traceback
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.storage import disk_cache, whole_files
from episodepipes.storage.file import resolve
from episodepipes.storage.locks import lock
from episodepipes.testing.made_research import write_gr1
from episodepipes.testing.made_robots import write_lerobot
from servers import serving
from support import plain, write_npz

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
    """The dataset "me/set", with a folder for each commit. `refs` names them. Files come from a second host."""
    monkeypatch.setenv("HF_TOKEN", TOKEN), monkeypatch.delenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", raising=False)
    refs = {"main": "c1"}

    def api(request):
        parts, query = urlsplit(request.path).path, parse_qs(urlsplit(request.path).query)
        name, verb, revision, path = re.fullmatch(r"(?:/api)?/datasets/me/(\w+)/(\w+)/([^/]+)/?(.*)", parts).groups()
        if name != "set" or request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, b"", {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"}
        if verb == "revision":
            return (200, json.dumps({"sha": refs[revision]}).encode(), {}) if revision in refs else (404, b"", {})
        if verb == "resolve":
            return 302, b"", {"Location": f"{files_url}/{revision}/{path}?sig=1"}
        if not (folder := tmp_path / revision / unquote(path)).is_dir():
            return 404, b"", {}
        found = sorted(
            filter(lambda file: file.is_file(), folder.glob("**/*" if query["recursive"] == ["True"] else "*"))
        )
        first = int(query.get("cursor", [0])[0])
        rows = [
            {"type": "file", "path": str(file.relative_to(tmp_path / revision)), "size": file.stat().st_size}
            | {"oid": hashlib.sha1(file.read_bytes()).hexdigest()}
            for file in found[first : first + 25]
        ]
        link = f'<{url}{parts}?recursive={query["recursive"][0]}&cursor={first + 25}>; rel="next"'
        return 200, json.dumps(rows).encode(), {"Link": link if found[first + 25 :] else None}

    def content(request):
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
