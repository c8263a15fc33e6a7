import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from episodepipes.storage.arena import Arena
from episodepipes.storage.blocks import BlockCache


def test_the_cache_keeps_the_most_recent_blocks_within_its_bytes():
    cache, decoded = BlockCache(250), []
    for key in "abacab":
        cache.get(key, lambda key=key: decoded.append(key) or np.zeros(100, np.uint8))
    cache.get("huge", lambda: np.zeros(251, np.uint8))
    assert decoded == list("abcb") and cache.size == 200 and cache.get_all("ab") and cache.get_all("ac") is None


@pytest.mark.parametrize("fails", [False, True])
def test_threads_that_want_one_block_decode_it_once(fails):
    cache, calls, arrived = BlockCache(99), [], threading.Barrier(4)

    def decode():
        calls.append(1)
        time.sleep(0.3)
        return np.ones(1 // (not fails))

    def get(_):
        arrived.wait()
        return cache.get("key", decode)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(get, n) for n in range(4)]
    assert [future.exception() is not None for future in futures] == [fails] * 4
    assert fails or len(calls) == 1
    assert len(cache.get("key", lambda: np.ones(2))) == (2 if fails else 1)


@pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="has no arena")
def test_blocks_of_odd_sizes_stay_whole_as_their_neighbours_are_freed(no_gc):
    arena, rng, kept = Arena(), np.random.default_rng(0), []
    for turn in range(300):
        steps = rng.integers(1, 99, (rng.integers(1, 9), rng.choice([1, 7, 1500]))).astype(rng.choice(["u1", "f8"]))
        block = arena.place(steps, 100_000)
        if turn % 3 == 0:
            kept.append((steps, block.steps[:], block.rows, block.first))  # only a view keeps it alive
    for steps, view, rows, first in kept:
        np.testing.assert_array_equal(view, steps, strict=True)
        np.testing.assert_array_equal(rows[first : first + len(steps)], steps, strict=True)


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="Linux zeroes the pages that are given back")
def test_a_dropped_block_gives_its_pages_back(no_gc):
    block = Arena().place(np.ones((9, 999)), 2**20)
    rows = block.rows
    assert rows[:9].all()
    del block
    assert not rows[:9].any()
