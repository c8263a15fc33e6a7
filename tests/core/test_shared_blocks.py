import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from episodepipes.core.blocks.shared import SharedCache
from episodepipes.core.blocks.shared_file import file_in_memory
from support import in_fork

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a file in memory")


@pytest.fixture
def shared():
    yield SharedCache(descriptor := file_in_memory(), 10 * 4096)
    os.close(descriptor)


def test_a_block_is_whole_or_gone_whoever_wrote_it(shared):
    sizes = np.random.default_rng(0).integers(1, 4 * 4096, 60).tolist()
    for number, size in enumerate(sizes):

        def put(number=number, size=size):
            shared.put(str(number), np.full(size, number, np.uint8))

        in_fork(put) if number % 9 == 0 else put()
        if number % 20 < 15:  # and in between, this process falls behind
            found = {}
            for n in range(number + 1):
                block = shared.copy_whole(str(n), np.empty(0, np.uint8))
                found |= {} if block is None else {n: list(block)}
            assert {number, max(number - 1, 0)} <= found.keys()
            assert all(block == [n] * sizes[n] for n, block in found.items())
            assert sum(map(len, found.values())) <= shared.size <= 10 * 4096


def test_objects_are_shared_row_by_row(shared):
    cells, out = np.array([b"a" * 5000, "text", None, [1, 2]], object), np.empty(2, object)
    in_fork(lambda: shared.put("cells", cells))
    assert shared.get("cells", np.array([1, 3]), out) and out.tolist() == ["text", [1, 2]]
    assert not shared.get("cells", np.array([1, 4]), out)
    assert shared.copy_whole("cells", out).tolist() == cells.tolist()
    shared.put("lock", np.array([threading.Lock()]))
    assert shared.copy_whole("lock", out) is None


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_a_writer_holds_up_no_other_and_its_block_is_seen_only_whole(shared, fate, monkeypatch):
    like = np.empty(0, np.uint8)
    if not (child := os.fork()):
        monkeypatch.setattr(
            "episodepipes.core.blocks.shared.suppress",
            lambda _: signal.raise_signal(signal.SIGSTOP) or suppress(OSError),
        )
        shared.put("slow", np.full(5000, 7, np.uint8))
        os._exit(0)
    os.waitpid(child, os.WUNTRACED)
    try:
        shared.put("quick", np.full(5000, 8, np.uint8))
        assert shared.copy_whole("slow", like) is None and set(shared.copy_whole("quick", like)) == {8}
    finally:
        os.kill(child, fate)
        os.waitpid(child, 0)
    slow = shared.copy_whole("slow", like)
    assert slow is None if fate == signal.SIGKILL else set(slow) == {7}


def test_processes_that_overrun_the_ring_together_never_read_a_mixture(shared):
    def work(seed):
        rng, hits = np.random.default_rng(seed), 0
        for number in rng.integers(1, 9, 1500).tolist():
            out = np.empty(2000 * number, np.uint8)
            if shared.get(number, np.arange(len(out)), out):
                hits += 1
                assert (out == number).all()
            else:
                shared.put(number, np.full(len(out), number, np.uint8))
        assert hits

    workers = [multiprocessing.get_context("fork").Process(target=work, args=(seed,)) for seed in range(4)]
    for worker in workers:
        worker.start()
    assert [worker.join() or worker.exitcode for worker in workers] == [0] * 4


def test_a_claim_excludes_others_and_dies_with_its_process(shared):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        with shared.claim("a", wait=True):
            os.write(writer, b".")
            time.sleep(60)
        os._exit(0)
    try:
        os.read(reader, 1)
        with shared.claim("a", wait=False) as same, shared.claim("b", wait=False) as other:
            assert (same, other) == (False, True)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(reader)
        os.close(writer)
    with shared.claim("a", wait=False) as same:
        assert same
