import os
import time

import numpy as np
import pytest

import episodepipes as ep
from support import episodes, write_npz


def test_print_shows_the_chain_and_no_secret():
    pipe = (
        ep.list_files("https://me:secret@127.0.0.1/runs?key=secret", "*.npz", storage_options={"token": "secret"})
        | ep.read_npz(max_errors=2, storage_options={"token": "secret"})
        | ep.derive("total", np.cumsum, ["reward"])
        | ep.segment(8, pad="end")
        | ep.batch(4)
        | ep.collate({"a": ep.Field("action", range(3))}, workers=2)
    )
    assert str(pipe).split("\n| ") == [
        "list_files('https://127.0.0.1/runs', '*.npz')",
        "read_npz(max_errors=2)",
        "derive('total', cumsum, ['reward'])",
        "segment(8, pad='end')",
        "batch(4)",
        "collate(fields={'a': Field('action', offsets=[0, 1, 2])}, workers=2)",
    ]
    assert "    source(<1 items>)\n    | take(1),\n]" in str(ep.mix([episodes(3) | ep.take(1)]))


def test_bytes_and_hits_are_counted_on_any_workers(tmp_path, workers):
    files = write_npz(tmp_path, 40, side=100, save=np.savez)
    fields = [ep.Field("x", transform=abs), "image"]  # of which the cache holds only the first
    pipe = files | ep.read_npz() | ep.segment(4) | ep.batch(1) | ep.collate(fields, cache_bytes=2**20, **workers)
    assert len(pipe) == 10 and pipe.profile().bottleneck == "unknown"
    for epochs in (1, 2):
        list(pipe)
        found = pipe.profile()
        assert found.items == 10 * epochs and 8 * epochs <= found.cache_hits <= 10 * epochs
        assert 0 < found.bytes_read - epochs * 40 * 30_000 < 4096 and 10 * epochs < found.cache_misses <= 12 * epochs
    assert list(found.stages) == ["list_files", "read_npz", "segment", "batch", "collate"]
    assert found.keys.keys() == {"x", "image"} and 0 < sum(found.keys.values()) < found.stages["collate"]


def test_downloads_are_counted(tmp_path, http):
    write_npz(tmp_path, 40, side=100, save=np.savez)
    pipe = http.files(http.publish(tmp_path)) | ep.read_npz() | ep.batch(1) | ep.collate()
    list(pipe)
    assert pipe.profile().bytes_downloaded == os.path.getsize(tmp_path / "0.npz")


@pytest.fixture
def spend(monkeypatch):
    """Moves a clock that nothing else moves, so that the figures are exact."""
    now = [0.0]
    for module in ("base.meter", "chain.bases", "chain.driver.time", "reading.batches"):
        monkeypatch.setattr(f"episodepipes.{module}.perf_counter", lambda: now[0])

    def spending(seconds):
        return lambda item=True: (now.__setitem__(0, now[0] + seconds), item)[1]

    return spending


@pytest.mark.parametrize(
    ("seconds", "bottleneck", "advice"),
    [
        ((1, 9, 2, 0), 'collate, mostly "image"', "Set workers="),
        ((1, 2, 9, 0), "map", "Set workers="),
        ((9, 1, 2, 0), "filter", "one thread"),
        ((1, 1, 1, 999), "your loop", "keeps up"),
    ],
)
def test_the_bottleneck_is_named(spend, seconds, bottleneck, advice):
    sieve, transform, after, loop = map(spend, seconds)
    batches = episodes(50) | ep.segment(1) | ep.filter(sieve) | ep.batch(1)
    pipe = batches | ep.collate(["x", ep.Field("image", transform=transform)], workers=0) | ep.map(after)
    list(map(loop, pipe))
    found = pipe.profile()
    assert [found.stages[name] for name in ("filter", "collate", "map")] == [50 * each for each in seconds[:3]]
    assert (found.keys, found.working) == ({"image": 50 * seconds[1], "x": 0}, 49 * seconds[3])
    assert found.starting >= sum(seconds[:3]) and found.starting + found.waited == 50 * sum(seconds[:3])
    assert found.bottleneck == bottleneck and advice in str(found)


def test_a_cache_that_is_too_small_is_named(tmp_path, spend):
    windows = write_npz(tmp_path, 30, 30) | ep.read_npz() | ep.segment(1) | ep.shuffle() | ep.batch(1)
    pipe = windows | ep.collate([ep.Field("image", transform=spend(1))], workers=0, cache_bytes=0)
    with pytest.warns(ep.DataWarning, match="again and again"):
        list(pipe)
    assert "Raise cache_bytes=" in pipe.profile().advice


def test_waiting_for_a_block_that_another_thread_decodes_is_a_hit():
    class Slow(ep.EncodedColumn):
        def decode(self, block, rows, out, session):
            time.sleep(0.2)
            out[...] = 1

    steps = ep.source([ep.Episode.from_arrays({"x": Slow(6, (), "float32", identity="slow")})]) | ep.segment(1)
    pipe = steps | ep.batch(1) | ep.collate([ep.Field("x", transform=abs)], workers=3)
    assert len(list(pipe)) == 6
    assert (pipe.profile().cache_hits, pipe.profile().cache_misses) == (5, 1)
