import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.core.blocks.cache import MemoryCache


class Tens(ep.EncodedColumn):
    """Row r is 10 * r, in blocks of four. It notes each row that it decodes."""

    def __init__(self, name, length=12, unit="block", delay=0, fails=False):
        super().__init__(length, (), "int64", identity=str(name), blocks=4, unit=unit)
        self.decoded, self.delay, self.fails = Counter(), delay, fails

    def decode(self, block, rows, out, session):
        self.decoded.update(rows.tolist())
        time.sleep(self.delay)
        if self.fails:
            raise ep.DataError("damaged")
        out[...] = 10 * rows


def test_the_cache_keeps_the_most_recent_blocks_within_its_bytes():
    cache, decoded = MemoryCache(250), []
    for key in "abacab":
        if cache.find(key) is None:
            decoded.append(key)
            cache.put(key, np.zeros(100, np.uint8))
    cache.put("huge", np.zeros(251, np.uint8))
    assert decoded == list("abcb") and cache.size == 200
    assert [cache.find(key) is not None for key in "abc"] == [True, True, False]


@pytest.mark.parametrize("fails", [False, True])
def test_threads_that_want_one_block_decode_it_once(tmp_path, fails):
    column, arrived = Tens(tmp_path, delay=0.2, fails=fails), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(lambda row: (arrived.wait(), column[row])[1], row) for row in range(4)]
    assert [future.exception() is not None for future in futures] == [fails] * 4
    assert column.decoded == dict.fromkeys(range(4), 4 if fails else 1)
    column.fails = False
    assert column[3] == 30


@pytest.mark.parametrize(("unit", "rows"), [("block", [4, 5, 6, 7]), ("prefix", [4, 5]), ("step", [5])])
def test_a_row_costs_its_unit(tmp_path, unit, rows):
    column = Tens(tmp_path, unit=unit)
    assert column[5] == 50 and list(column.decoded) == rows


def test_a_users_column_of_groups_is_asked_for_one_group_at_a_time(tmp_path):
    class Blocks(Tens):
        def decode(self, block, rows, out, session):
            out[...] = block

    episodes = ep.source([ep.Episode("", 12, {"x": Blocks(tmp_path, unit="prefix")})])
    batch = (episodes | ep.segment(12) | ep.shuffle() | ep.batch(1) | ep.collate(cache_bytes=0)).peek()
    assert batch["x"].tolist() == [[0] * 4 + [1] * 4 + [2] * 4]


def test_a_few_steps_of_a_vast_column_take_no_memory_to_speak_of(tmp_path):
    column = Tens(tmp_path, 2**45)
    assert column[[-1, 3]].tolist() == [10 * (2**45 - 1), 30] and column[5:7].tolist() == [50, 60]


def test_closing_a_pipe_frees_its_cache(tmp_path):
    column = Tens(tmp_path)
    pipe = ep.source([ep.Episode("", 12, {"x": column})]) | ep.segment(3) | ep.batch(2) | ep.collate()
    list(pipe), list(pipe)
    assert set(column.decoded.values()) == {1}
    pipe.close()
    list(pipe)
    assert set(column.decoded.values()) == {2}
