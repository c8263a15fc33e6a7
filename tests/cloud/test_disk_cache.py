import errno
import fcntl
import os
import shutil
import time

import numpy as np
import pytest

import episodepipes as ep
from support import run_script, start_script, write_lmdb

pytestmark = pytest.mark.integration

READ = """
    import sys, warnings, numpy as np, episodepipes as ep
    url, folder = sys.argv[1:3]
    exec(sys.argv[3])
    episodes = ep.list_files(url) | ep.read_npz()
    with warnings.catch_warnings(record=True) as warned:
        for batch in episodes | ep.segment(10) | ep.shuffle() | ep.batch(4) | ep.collate(cache_bytes=2**26):
            for (number, start), rows in zip(batch["segment_id"].tolist(), batch["x"]):
                assert np.array_equal(rows, np.load(f"{folder}/{number}.npz")["x"][start : start + 10])
    print({str(warning.message) for warning in warned})
"""


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for number in range(6):
        np.savez(folder / f"{number}.npz", x=np.random.default_rng(number).random((100, 1500)))
    return folder


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and path.name != "ledger")


def check(http, data):
    for episode in http.files(http.publish(data)) | ep.read_npz():
        assert np.array_equal(episode["x"][:], np.load(data / episode.id)["x"])


def test_processes_that_start_together_download_each_byte_once(http, data, tmp_path):
    http.proxy.set(delay=0.05)
    together = """import os, time; open(f'{os.getpid()}.up', 'w')
while sum('.up' in name for name in os.listdir()) < 3: time.sleep(0.01)"""
    processes = [start_script(tmp_path, READ, http.publish(data), data, together) for _ in range(3)]
    assert [process.communicate() for process in processes] == [("set()\n", "")] * 3
    assert http.proxy.downloaded() == size_of(data)


def test_the_bound_holds_at_every_moment_and_the_index_goes_last(http, data, cache_folder, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "3e6")
    episodes = list(http.files(http.publish(data)) | ep.read_npz())
    for episode in episodes:
        assert np.array_equal(episode["x"][:], np.load(data / episode.id)["x"])
        assert 1e6 < size_of(cache_folder) <= 3e6
    http.proxy.set()
    assert len(list(http.files(http.publish(data)) | ep.read_npz())) == 6
    assert episodes[-1]["x"][50].any() and http.proxy.downloaded() == 0  # the latest stays


def test_entries_are_evicted_under_the_locking_rule_of_nfs(http, data, cache_folder, monkeypatch, recwarn):
    real = fcntl.flock

    def flock(file, operation):
        if operation & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "an exclusive lock needs a file that is open for writing")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "3e6")
    check(http, data)
    assert 1e6 < size_of(cache_folder) <= 3e6 < size_of(data)
    assert not [warning for warning in recwarn if warning.category is ep.DataWarning]  # of a full cache


def test_a_file_larger_than_the_cache_is_read(http, tmp_path, cache_folder, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "12e6")
    np.savez(tmp_path / "0.npz", x=(x := np.arange(4_000_000).reshape(200, -1)))
    batches = http.files(http.publish(tmp_path)) | ep.read_npz() | ep.segment(10) | ep.batch(1) | ep.collate()
    assert np.array_equal(np.concatenate([batch["x"][0] for batch in batches]), x)
    assert size_of(cache_folder) <= 12e6


def test_a_cache_of_no_bytes_writes_nothing(http, data, cache_folder, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "0")
    check(http, data)
    assert not cache_folder.exists()


def test_a_wrong_bound_is_refused(http, data, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "50 GB")
    with pytest.raises(ValueError, match="must be a number of bytes"):
        check(http, data)


def test_a_disk_that_fills_costs_a_warning_and_spoils_nothing(http, data, tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))"
    out, _ = run_script(tmp_path, READ, http.publish(data), data, full)
    assert "cannot be written (File too large), so files are downloaded again" in out
    check(http, data)


def test_a_cache_folder_that_cannot_be_made_costs_a_warning(http, data, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE", str(data / "0.npz/cache"))
    with pytest.warns(ep.DataWarning, match="cannot be written"):
        check(http, data)


@pytest.mark.parametrize(
    "harm", [lambda b: b[: len(b) // 2], lambda b: b[:600] + bytes(len(b) - 600), lambda b: b"\xff" * 600]
)
def test_what_a_power_cut_leaves_is_never_served(http, data, cache_folder, harm):
    check(http, data)
    for path in cache_folder.glob("1/blocks/*/*"):
        path.write_bytes(harm(path.read_bytes()))
    check(http, data)
    http.proxy.set()
    check(http, data)
    assert http.proxy.downloaded() == 0


def test_the_cache_may_be_deleted_while_in_use_and_is_private(http, data, cache_folder):
    episodes = list(http.files(http.publish(data)) | ep.read_npz())
    shutil.rmtree(cache_folder)
    assert np.array_equal(episodes[2]["x"][:], np.load(data / "2.npz")["x"])
    assert os.stat(cache_folder / "1").st_mode & 0o077 == 0


def lmdb_at(http, folder):
    write_lmdb(folder, {f"x_{step}": np.full(10_000, step) for step in range(20)})
    return ep.source([http.publish(folder)]) | ep.read_lmdb({"x": "x_{step}"})


def test_a_killed_download_is_never_served(http, tmp_path, cache_folder):
    episodes = lmdb_at(http, tmp_path / "base")
    http.proxy.set(stall=True)
    code = "import sys, episodepipes as ep; list(ep.source(sys.argv[1:]) | ep.read_lmdb({'x': 'x_{step}'}))"
    with start_script(tmp_path, code, http.publish(tmp_path / "base")) as process:
        while not http.proxy.downloaded(stall=True):
            time.sleep(0.05)
        process.kill()
    assert list(cache_folder.glob("1/files/*/*.tmp"))
    http.proxy.set()
    assert episodes.peek()["x"][:, 0].tolist() == list(range(20))
    assert len(list(cache_folder.glob("1/files/*/*"))) == 1


def test_an_lmdb_is_not_evicted_while_it_is_read_and_comes_back_afterwards(http, tmp_path, data, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "4e6")
    batches = lmdb_at(http, tmp_path / "base") | ep.segment(10) | ep.batch(1) | ep.collate(workers=0, cache_bytes=0)
    for downloads in (True, False, True):
        epoch = iter(batches)
        assert next(epoch)["x"][0, 9, 0] == 9
        assert bool(http.proxy.downloaded()) == downloads
        check(http, data), http.proxy.set()
        assert [batch["x"][0, 9, 0] for batch in epoch] == [19] and not http.proxy.downloaded()
        if not downloads:
            check(http, data), http.proxy.set()


def test_an_lmdb_that_does_not_fit_is_refused_before_any_download(http, tmp_path, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "1e6")
    with pytest.raises(ep.StorageError, match=r"must be downloaded whole.*EPISODEPIPES_CACHE_BYTES"):
        lmdb_at(http, tmp_path / "base").peek()
    assert not http.proxy.downloaded()
