"""Executors that the user owns."""

import multiprocessing
import os
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.core.origins import origin_of
from episodepipes.runtime import visitors
from support import Broken, check_resumes, episodes, eventually, plain, write_npz


@pytest.fixture(params=["threads", "processes"])
def executor(request):
    forked = multiprocessing.get_context("fork")
    with ThreadPoolExecutor(2) if request.param == "threads" else ProcessPoolExecutor(2, forked) as made:
        yield made


@pytest.fixture
def new_worker():
    with ExitStack() as stack:
        yield lambda: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("fork")))


class Replaced(Executor):
    """Gives the jobs to one worker, and from the `lost`-th on to a new one."""

    def __init__(self, new_worker, lost):
        self.sizes, self.lost, self.new_worker = [], lost, new_worker

    def submit(self, function, order):
        if len(self.sizes) in (0, self.lost):
            self.worker = self.new_worker()
        self.sizes.append(sum(map(len, order.objects.values())))
        (future := self.worker.submit(function, order)).result()
        return future


def test_an_entry_keeps_the_key_that_it_was_read_from(executor):
    batches = episodes(4) | ep.segment(2) | ep.batch(2) | ep.collate({"renamed": "x"}, executor=executor)
    assert [origin_of("renamed", batch["renamed"]).key for batch in batches] == ["x"]


def test_batches_and_states_are_those_without_it_and_it_is_left_running(tmp_path, executor):
    windows = write_npz(tmp_path, 9, 14) | ep.read_npz() | ep.segment(4, pad="end") | ep.shuffle() | ep.batch(2)
    fields = {
        "x": ep.Field("x", transform=lambda x: x + 1, dtype=torch.uint16),
        "image": ep.Field("image", dtype=torch.bfloat16),
    }
    assert plain(windows | ep.collate(fields, executor=executor)) == plain(windows | ep.collate(fields))
    check_resumes(lambda: windows | ep.collate(fields, executor=executor, workers=2))
    assert executor.submit(abs, -1).result() == 1


def test_map_runs_on_it_without_a_count_of_workers(executor):
    places = set(ep.source(range(4)) | ep.map(lambda _: (os.getpid(), threading.get_ident()), executor=executor))
    assert (os.getpid(), threading.get_ident()) not in places


def test_an_error_keeps_its_kind_and_cause(executor):
    episode = ep.Episode("bad", 3, {"x": Broken(3, OSError("gone"))})
    with pytest.raises(ep.StorageError, match=r"bad.*gone") as raised:
        list(ep.source([episode]) | ep.batch(1) | ep.collate(executor=executor))
    assert type(raised.value.__cause__) is OSError


def test_a_broken_executor_is_an_error(new_worker):
    with pytest.raises(ep.WorkerError):
        list(ep.source(range(9)) | ep.map(lambda _: os._exit(1), executor=new_worker()))


def test_a_worker_keeps_its_cache_between_jobs(tmp_path, new_worker):
    def counted(x):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return x

    derived = episodes(20) | ep.derive("y", counted, "x") | ep.segment(2) | ep.batch(1)
    assert len(list(derived | ep.collate(["y"], executor=new_worker()))) == 10
    assert (tmp_path / "calls").read_text() == "."


def test_a_large_object_is_sent_only_at_first_and_to_a_worker_that_lacks_it(new_worker):
    table, pool = np.arange(200_000), Replaced(new_worker, lost=6)
    assert list(ep.source(range(12)) | ep.map(lambda n: table[n], executor=pool, workers=1)) == list(range(12))
    large = [size > 10**6 for size in pool.sizes]
    assert large[:7] == [True, True] + [False] * 5 and 3 <= sum(large) <= 4


def test_an_idle_worker_lets_go_of_the_pipe(new_worker, monkeypatch):
    monkeypatch.setattr(visitors, "_IDLE", 0.2)
    worker = new_worker()
    idle = worker.submit(threading.active_count).result()
    assert min(ep.source(range(3)) | ep.map(lambda _: threading.active_count(), executor=worker)) > idle
    assert eventually(lambda: worker.submit(threading.active_count).result() == idle)


def test_anything_else_is_refused():
    with pytest.raises(ValueError, match="or an Executor"):
        ep.source([1]) | ep.map(abs, executor="dask")
