"""Executors that the user owns."""

import multiprocessing
import os
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.core import visitors
from episodepipes.core.per_process import PerProcess
from support import Broken, check_resumes, episodes, plain, write_npz


@pytest.fixture(params=["threads", "processes"])
def executor(request):
    forked = multiprocessing.get_context("fork")
    with ThreadPoolExecutor(2) if request.param == "threads" else ProcessPoolExecutor(2, forked) as made:
        yield made


class Forgetful(Executor):
    """Runs each job at once, and from the `lost`-th on as if on a new machine."""

    def __init__(self, monkeypatch, lost):
        self.sizes, self.lost, self.patch = [], lost, monkeypatch

    def submit(self, function, order):
        if len(self.sizes) in (0, self.lost):
            self.patch.setattr(visitors, "_host", PerProcess(visitors._Host))
        self.sizes.append(sum(map(len, order.objects.values())))
        (future := Future()).set_result(function(order))
        return future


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


def test_a_broken_executor_is_an_error():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, pytest.raises(ep.WorkerError):
        list(ep.source(range(9)) | ep.map(lambda _: os._exit(1), executor=pool))


def test_a_worker_keeps_its_cache_between_jobs(tmp_path):
    def counted(x):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return x

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        derived = episodes(20) | ep.derive("y", counted, "x") | ep.segment(2) | ep.batch(1)
        assert len(list(derived | ep.collate(["y"], executor=pool))) == 10
    assert (tmp_path / "calls").read_text() == "."


def test_a_large_object_is_sent_only_at_first_and_to_a_worker_that_lacks_it(monkeypatch):
    table, pool = np.arange(200_000), Forgetful(monkeypatch, lost=6)
    assert list(ep.source(range(12)) | ep.map(lambda n: table[n], executor=pool, workers=1)) == list(range(12))
    large = [size > 10**6 for size in pool.sizes]
    assert large[:7] == [True, True] + [False] * 5 and 3 <= sum(large) <= 4


def test_anything_else_is_refused():
    with pytest.raises(ValueError, match="or an Executor"):
        ep.source([1]) | ep.map(abs, executor="dask")
