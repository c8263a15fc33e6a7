"""Stores that throttle, break off and go away, and what errors may show."""

import json
import os
import signal
import sys
import time
import traceback

import fsspec
import numpy as np
import pytest

import episodepipes as ep
import servers
from support import start_script

pytestmark = pytest.mark.integration


def write(folder, count=2):
    for number in range(count):
        np.savez_compressed(folder / f"{number}.npz", x=np.random.default_rng(number).random((100, 600)))


@pytest.mark.parametrize("fault", ["throttle", "drop"])
def test_passing_faults_are_retried(cloud, tmp_path, fault):
    write(tmp_path, 1)
    files = cloud.files(cloud.publish(tmp_path))
    cloud.proxy.set(**{fault: 2})
    episode = (files | ep.read_npz()).peek()
    cloud.proxy.set(**{fault: 2})
    assert np.array_equal(episode["x"][:], np.load(tmp_path / "0.npz")["x"])


def test_a_lasting_fault_is_never_taken_for_damage_that_may_be_skipped(cloud, tmp_path):
    write(tmp_path, 1)
    (file,) = cloud.files(url := cloud.publish(tmp_path))
    with file.open() as stream:
        stream.read(64)  # zipfile hides the failure, and these bytes alone would say "cut short"
    cloud.proxy.set(throttle=1000)
    with pytest.raises(ep.StorageError, match=f"{url}/0.npz: cannot be read"):
        list(ep.source([file]) | ep.read_npz(max_errors=5))


def test_a_server_that_goes_away_ends_the_epoch_with_its_url_and_a_state_that_resumes(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr("episodepipes.reading.ahead._MOST_ROWS", 2)
    monkeypatch.setattr("episodepipes.storage.remote.http._RESTART", 0.2)
    write(tmp_path, 12)

    def batches(files):
        return files | ep.read_npz() | ep.segment(100) | ep.batch(1) | ep.collate(workers=2, max_errors=100)

    seen = []
    with servers.Proxy(cloud.server) as proxy:
        doomed = cloud._replace(proxy=proxy)
        pipe = batches(doomed.files(url := doomed.publish(tmp_path)))
        with pytest.raises(ep.StorageError, match=rf"{url}/\d+.npz: cannot be read") as raised:
            for batch in pipe:
                seen.append(batch["segment_id"][0, 0].item())
                proxy.process.kill()
    assert raised.value.__cause__ is not None and not pipe.skipped
    resumed = batches(cloud.files(cloud.publish(tmp_path)))
    resumed.load_state_dict(pipe.state_dict())
    assert seen + [batch["segment_id"][0, 0].item() for batch in resumed] == list(range(12))


def test_ctrl_c_does_not_wait_for_a_store_that_hangs(http, tmp_path):
    (data := tmp_path / "data").mkdir()
    write(data)
    code = """
        import sys, episodepipes as ep
        batches = ep.list_files(sys.argv[1]) | ep.read_npz() | ep.segment(5) | ep.batch(2) | ep.collate(workers=2)
        print(len(batches), flush=True)
        input()
        list(batches)
    """
    with start_script(tmp_path, code, http.publish(data), stdin=-1) as process:
        process.stdout.readline()
        http.proxy.set(stall=True)
        print(file=process.stdin, flush=True)
        while not http.proxy.set(stall=True):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]  # the retries alone would outlast the test


def test_a_folder_that_fails_to_list_is_an_error(http, tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    write(tmp_path), write(tmp_path / "inner")
    driver, listing = fsspec.get_filesystem_class("http"), fsspec.get_filesystem_class("http")._ls

    async def failing(self, url, **options):
        if "inner" in url:
            raise PermissionError("refused")
        return await listing(self, url, **options)

    monkeypatch.setattr(driver, "_ls", failing)
    with pytest.raises(ep.StorageError, match="refused"):
        list(http.files(http.publish(tmp_path)))


def test_a_server_without_ranges_is_named_as_such(http, tmp_path):
    write(tmp_path)
    http.proxy.set(strip=["range"])
    with pytest.raises(ep.StorageError, match="does not serve ranges"):
        list(http.files(http.publish(tmp_path)) | ep.read_npz())


def test_what_is_absent_is_named(cloud, tmp_path):
    write(tmp_path)
    url = cloud.publish(tmp_path)
    with pytest.raises(ep.StorageError, match=f"{url}/nothing.*no (such )?file"):
        list(cloud.files(f"{url}/nothing"))
    with pytest.raises(ep.DataError, match="has no partner"):
        list(cloud.files(url) | ep.read_npz() | ep.join(".csv", ep.read_table()))


@pytest.mark.parametrize(("protocol", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_driver_says_what_to_install(protocol, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    with pytest.raises(ep.StorageError, match=f"pip install {package}"):
        list(ep.list_files(f"{protocol}://bucket/data"))


def all_that_shows(pipe, cache_folder, fail):
    episode = pipe.peek()
    with pytest.raises(ep.StorageError) as raised:
        fail(episode)
    links = [raised.value, raised.value.__cause__]
    stages = [repr(stage) for stage in pipe._link.stages if stage._name_ != "source"]
    cached = [os.fsencode(path) + (path.read_bytes() if path.is_file() else b"") for path in cache_folder.rglob("*")]
    shown = [pipe, stages, episode, episode.location, episode.file, episode.id, json.dumps(pipe.state_dict()), cached]
    return repr([*shown, *links, traceback.format_exception(raised.value)])


def test_s3_keys_never_show(s3, tmp_path, cache_folder):
    write(tmp_path)
    pipe = s3.files(s3.publish(tmp_path)) | ep.read_npz(storage_options=s3.options)
    shown = all_that_shows(pipe, cache_folder, lambda episode: (s3.proxy.set(throttle=99), episode["x"][50]))
    assert "0.npz" in shown and servers.SECRET not in shown and "a-dummy-key" not in shown


@pytest.mark.parametrize("place", ["password", "query", "header"])
def test_http_credentials_never_show(http, tmp_path, cache_folder, place):
    write(tmp_path)
    url, secret = f"{http.publish(tmp_path)}/0.npz", servers.SECRET
    url = {"password": url.replace("://", f"://me:{secret}@"), "query": f"{url}?signature={secret}"}.get(place, url)
    pipe = ep.list_files(url, storage_options={"headers": {"X-Token": secret}} if place == "header" else {})

    def fail(episode):
        http.proxy.set(throttle=99)
        episode["x"][50]

    shown = all_that_shows(pipe | ep.read_npz(), cache_folder, fail)
    assert "0.npz" in shown and "503" in shown and secret not in shown


def test_urls_that_differ_only_in_what_is_hidden_are_cached_apart(http, tmp_path):
    write(tmp_path)
    files = [ep.list_files(f"{http.publish(tmp_path)}/0.npz?id={number}").peek() for number in (1, 2)]
    assert files[0].url == files[1].url and files[0].identity != files[1].identity
