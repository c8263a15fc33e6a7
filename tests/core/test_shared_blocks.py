import os
import signal
import sys
import time

import numpy as np
import pytest

from episodepipes.core.blocks.shared import SharedCache, file_in_memory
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
