"""Ctrl-C may come between any two steps of the consumer's thread."""

import sys
import threading
import weakref

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.base.thread_pool import ThreadPool
from support import episodes


def python_calls(action):
    """The names of the Python functions that it runs on this thread."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_qualname))
    try:
        action()
    finally:
        sys.setprofile(None)
    return names


def large_batches(executor):
    windows = episodes(64, side=128) | ep.segment(4) | ep.repeat(8)
    return windows | ep.batch(2) | ep.collate(["image"], workers=2, executor=executor)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_freeing_a_batch_runs_no_python_in_which_it_would_be_lost(executor):
    batches = list(large_batches(executor))
    assert batches[0]["image"].nbytes > 2**17 and python_calls(batches.clear) == []


@pytest.mark.parametrize("last", [ep.map(len), ep.prefetch()])
def test_no_lock_is_taken_in_python_for_a_batch(last):
    with large_batches("threads") | last as pipe:
        batches = iter(pipe)
        next(batches)
        names = python_calls(lambda: [next(batches) for _ in range(40)])
    assert "ThreadPool.submit" in names
    assert not [name for name in names if name.startswith("Condition.")]


def test_a_closed_pool_ends_what_has_begun_and_fails_the_rest():
    began, go_on, threads = threading.Event(), threading.Event(), threading.active_count()
    with ThreadPool(1, "test") as pool:
        first = pool.submit(lambda: began.set() or go_on.wait())
        second = pool.submit(pytest.fail)
        began.wait()
        assert not first.cancel() and second.cancel()
        go_on.set()
    assert first.result() is True and threading.active_count() == threads
    for task in (second, pool.submit(pytest.fail)):
        with pytest.raises(ep.WorkerError, match="stopped"):
            task.result()


def test_a_failure_that_is_never_asked_for_keeps_nothing_alive(no_gc):
    began, held = threading.Event(), []

    def fail_on_the_second(number):
        if number == 1:
            batch = np.zeros(3)
            held.append(weakref.ref(batch))
            began.set()
            raise ZeroDivisionError

    for pipe in (
        ep.source(range(3)) | ep.map(fail_on_the_second) | ep.prefetch(),
        ep.source(range(3)) | ep.map(fail_on_the_second, workers=2),
    ):
        began.clear()
        for _ in pipe:
            assert began.wait(10)
            break
        assert held.pop()() is None
