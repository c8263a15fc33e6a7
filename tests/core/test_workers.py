import itertools
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.base.memory import Memory, leases
from episodepipes.recipes import gr1
from episodepipes.runtime.regions import WorkerMemory
from episodepipes.runtime.transport import Receiver, Sender
from episodepipes.testing.made_research import write_gr1
from support import Broken, Pickled, arrays, episodes, eventually, plain, resources, run_script, start_script

PROCESSES = {"workers": 2, "executor": "processes"}


def large(**options):
    """Batches that are large enough for pooled and shared memory."""
    return episodes(60, 60, side=64) | ep.segment(8, stride=1) | ep.batch(2) | ep.collate(["image"], **options)


def expected_images():
    return [arrays(number, 60, 64)["image"][start : start + 8] for number in (0, 1) for start in range(53)]


def test_order_is_kept_when_jobs_finish_out_of_order(workers):
    pipe = ep.source(range(12)) | ep.map(lambda n: time.sleep(0.02 * (n % 3 == 0)) or n, **workers)
    assert list(pipe) == list(range(12))


def test_neighbouring_maps_run_on_the_workers():
    pipe = ep.source(range(4)) | ep.map(lambda _: os.getpid()) | ep.batch(2) | ep.map(list, **PROCESSES)
    pids = [pid for batch in pipe | ep.map(lambda pids: [*pids, os.getpid()]) | ep.repeat(2) for pid in batch]
    assert len(pids) == 12 and os.getpid() not in pids and len(set(pids)) <= 2


def test_a_slab_that_two_results_share_is_free_only_after_both():
    memory, receiver, size = WorkerMemory(), Receiver(), 2**18
    sender, whole = Sender(memory), memory.empty((2, size), np.dtype(np.uint8))
    whole[:] = 7
    receiver.register(messages := [sender.pack(half) for half in whole])
    del whole
    receiver.unpack(messages[0])
    kept = receiver.unpack(messages[1])
    memory.empty((2, size), np.dtype(np.uint8))[:] = 0
    assert (kept == 7).all()
    del kept
    both = [memory.empty((2, size), np.dtype(np.uint8)) for _ in range(2)]
    assert len(both) == len(memory.slabs)


@pytest.mark.parametrize(
    "keep", [lambda t: t, lambda t: t[1, 2:], lambda t: t.numpy()[1].T], ids=["all", "view", "numpy"]
)
def test_a_kept_batch_or_view_is_never_overwritten(workers, keep):
    kept = [keep(batch["image"]) for batch in large(**workers)]
    for view, wanted in zip(kept, torch.from_numpy(np.stack(expected_images())).split(2), strict=True):
        assert np.array_equal(view, keep(wanted))


def test_memory_is_reused_once_a_batch_is_dropped(workers, no_gc):
    windows = episodes(400, side=64) | ep.segment(295, stride=1)  # too large to travel in bundles
    addresses = [batch["image"].data_ptr() for batch in windows | ep.batch(2) | ep.collate(["image"], **workers)]
    assert len(addresses) == 53 and len(set(addresses)) <= 10


def test_bundles_of_small_batches_stay_within_dockers_shared_memory(no_gc):
    batches = episodes(60, side=64) | ep.sample(64, pad="end") | ep.batch(1) | ep.take(300)
    sizes = {b["image"].data_ptr(): b["image"].nbytes for b in batches | ep.collate(["image"], **PROCESSES)}
    assert sum(sizes.values()) < 56 * 2**20


@pytest.mark.parametrize("failing", [90, 91, 101])
def test_an_error_inside_a_bundle_comes_in_its_turn(failing):
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen += ep.source(range(200)) | ep.map(lambda n: n + 0 // (n - failing), **PROCESSES)
    assert seen == list(range(failing))


def test_small_tensors_of_every_kind_cross_from_a_process():
    tensors = [torch.tensor(1.5), torch.zeros(0, 2), torch.eye(2, 3).T, torch.ones(2).bfloat16(), torch.ones(2).bool()]
    tensors.append(torch.ones(2, dtype=torch.complex64).conj())
    found = list(ep.source(range(6)) | ep.map(lambda n: tensors[n], **PROCESSES))
    torch.testing.assert_close(found, tensors)
    found[0] += 1  # they can be written


def test_a_slab_is_free_only_when_its_last_view_dies(no_gc):
    memory = Memory()

    def address():
        return memory.empty((2**18,), np.dtype("u1")).ctypes.data

    first = address()
    view = torch.from_numpy(memory.empty((2**16,), np.dtype("f4")).reshape(256, -1)[3:]).t()[1]
    assert address() != first
    del view
    assert address() == first


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_processes_write_into_shared_memory_of_which_a_hoarder_holds_a_bounded_part(no_gc):
    kept = [batch["image"] for batch in large(**PROCESSES)]
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/#" in line]
    ranges = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    shared = [any(tensor.data_ptr() in span for span in ranges) for tensor in kept]
    assert shared[0] and sum(shared) <= 32


def test_any_result_returns_from_a_process():
    def make(n):
        big = torch.full((300, 300), n)
        return big, big.t()[5:], big.bfloat16(), big.to_sparse().to_dense().numpy()[::-1], "text"

    for n, (big, view, half, array, text) in enumerate(ep.source(range(9)) | ep.map(make, **PROCESSES)):
        assert (big == n).all() and view.shape == (295, 300) and (view == n).all() and (array == n).all()
        assert half.dtype == torch.bfloat16 and (half == n).all() and text == "text"


def test_an_error_keeps_its_place_and_cause(workers):
    episode = ep.Episode("walker/17", 9, {"x": Broken(9, PermissionError(13, "denied"))})
    with pytest.raises(ep.StorageError, match=r'walker/17: "x", steps 4 to 5') as caught:
        list(ep.source([episode]) | ep.segment(2) | ep.take(2, 3) | ep.batch(1) | ep.collate(**workers))
    assert isinstance(caught.value.__cause__, PermissionError) and caught.value.__cause__.errno == 13


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail(_):
    raise Unpicklable("this", "that")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda n: n == 5 and os.kill(os.getpid(), signal.SIGKILL), ep.WorkerError, "worker process died"),
        (lambda n: os._exit(0), ep.WorkerError, "worker process died"),
        (lambda n: threading.Lock(), TypeError, "cannot pickle"),
        (fail, ep.WorkerError, "Unpicklable: this and that"),
    ],
)
def test_a_failing_process_raises_and_leaves_nothing(function, error, message, no_gc):
    list(ep.source(range(2)) | ep.map(str, **PROCESSES))
    before = resources()
    with pytest.raises(error, match=message):
        list(ep.source(range(20)) | ep.map(function, **PROCESSES))
    assert resources() <= before


def test_an_upstream_error_waits_for_the_items_before_it(workers):
    def numbers():
        yield from range(3)
        raise KeyError("late")

    found = []
    with pytest.raises(KeyError, match="late"):
        for item in ep.source(numbers()) | ep.map(str, **workers):
            found.append(item)
    assert found == ["0", "1", "2"]


@pytest.mark.parametrize("breaks", [5, pytest.param(100, marks=pytest.mark.integration)])
def test_many_breaks_leave_nothing_behind(workers, breaks, tmp_path, no_gc):
    write_gr1(tmp_path, [30])
    pipe = gr1.windows(tmp_path, batch_size=1, sequence_length=2, device="cpu", **{"executor": "threads", **workers})
    before = resources()
    for _ in range(breaks):
        for _ in pipe | ep.repeat():
            break
        del _
        assert resources() <= before


def test_close_and_exceptions_release_everything(workers, no_gc):
    pipe = large(**workers) | ep.filter(bool) | ep.prefetch() | ep.take(50) | ep.prefetch()
    before = resources()
    with pipe:
        items = iter(pipe)
        next(items)
        assert resources() - before
    assert resources() <= before
    with pytest.raises(ZeroDivisionError):
        for _ in pipe:
            del _
            raise ZeroDivisionError
    assert resources() <= before


def test_an_iterator_collected_on_its_own_worker_does_not_deadlock(no_gc):
    import gc

    dropped = threading.Event()
    pipe = (
        ep.source(range(9))
        | ep.map(lambda n: n == 3 and dropped.wait() and gc.collect(), workers=2)
        | ep.prefetch(depth=4)
    )
    before = resources(["thread"])
    cycle = [iter(pipe)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    dropped.set()
    assert eventually(lambda: resources(["thread"]) <= before)


def test_exit_with_live_iterators_is_clean(tmp_path):
    out, errors = run_script(
        tmp_path,
        """
        import torch, episodepipes as ep
        live = []
        for executor in ("threads", "processes"):
            work = ep.map(lambda n: torch.ones(400, 400) @ torch.ones(400, 400), workers=2, executor=executor)
            pipe = ep.source(range(9)) | ep.repeat() | work | ep.prefetch()
            for item in pipe:
                break
            live.append(iter(pipe | ep.take(999)))
            print(int(next(live[-1])[0, 0]))
        """,
    )
    assert (out, errors) == ("400\n400\n", "")


def alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")
@pytest.mark.parametrize("ending", ["ctrl-c", "kill"])
@pytest.mark.integration
def test_workers_end_with_their_parent(tmp_path, ending):
    code = """
        import multiprocessing, time, episodepipes as ep
        pipe = ep.source([0.01]) | ep.repeat() | ep.map(time.sleep, workers=2, executor="processes") | ep.prefetch()
        for count, _ in enumerate(pipe):
            if count == 9:
                print(*(child.pid for child in multiprocessing.active_children()), flush=True)
        """
    with start_script(tmp_path, code, start_new_session=True) as process:
        pids = process.stdout.readline().split()
        os.killpg(process.pid, signal.SIGINT) if ending == "ctrl-c" else process.kill()
        errors = process.communicate(timeout=60)[1]  # the workers hold its pipes, so this waits for them
    assert len(pids) == 2 and errors.count("KeyboardInterrupt") == (ending == "ctrl-c")
    assert eventually(lambda: not any(map(alive, pids)), tries=500)


def test_too_little_shared_memory_says_how_much_is_needed(tmp_path):
    """Shared memory is a file, so a limit on file size makes getting it fail."""
    out, _ = run_script(
        tmp_path,
        """
        import resource, episodepipes as ep, support
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        windows = support.episodes(300, side=64) | ep.segment(64)
        try:
            list(windows | ep.batch(4) | ep.collate(workers=1, executor="processes"))
        except ep.StorageError as error:
            print(error)
        """,
    )
    assert "needs 3.0 MiB of shared memory" in out and 'executor="threads"' in out


@pytest.mark.integration
def test_spawned_processes_give_the_same_batches(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import multiprocessing, pathlib, episodepipes as ep, support
        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            episodes = support.write_npz(pathlib.Path("data"), 40, 40, side=64) | ep.read_npz()
            batches = episodes | ep.derive("y", lambda x: -x, "x") | ep.segment(8) | ep.batch(3)
            spawned = support.plain(batches | ep.collate(workers=2, executor="processes"))
            print(len(spawned), spawned == support.plain(batches | ep.collate(workers=0)))
        """,
    )
    assert out == "4 True\n"


def test_two_pipes_with_processes_interleave():
    pairs = zip(large(**PROCESSES), large(**PROCESSES) | ep.prefetch(), strict=True)
    assert all(
        plain(a["segment_id"]) == plain(b["segment_id"]) and a["image"].equal(b["image"])
        for a, b in itertools.islice(pairs, 30)
    )


def test_default_workers_give_way_to_chosen_ones():
    pipe = ep.source(range(4)) | ep.map(lambda _: os.getpid(), **PROCESSES) | ep.map(int, workers=None)
    assert os.getpid() not in list(pipe)


def test_global_generators_differ_between_items_and_epochs_but_not_worker_counts():
    def draws(count):
        stage = ep.map(
            lambda _: (random.random(), np.random.rand(), torch.rand(1).item()), workers=count, executor="processes"
        )
        pipe = ep.source(range(6)) | stage | ep.batch(2)
        return [value for _ in range(2) for batch in pipe for item in batch for value in item]

    assert len(set(draws(2))) == 36 and draws(2) == draws(1)


@pytest.mark.parametrize("after", [ep.take(9), ep.prefetch()])
def test_closing_interrupts_the_jobs_of_processes(after, no_gc):
    before = resources()
    assert next(iter(ep.source([0, *[3600] * 5]) | ep.map(time.sleep, **PROCESSES) | after)) is None
    assert resources() <= before


@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_that_is_killed_as_the_epoch_ends_does_not_hang_the_loop(victim):
    """One of the two holds the lock of the queue on which both wait."""
    before, seen = resources(["process"]), []
    with suppress(ep.WorkerError):
        for item in ep.source(range(6)) | ep.map(abs, **PROCESSES):
            seen.append(item)
            if item == 5:
                time.sleep(0.3)
                os.kill(sorted(pid for _, pid in resources(["process"]) - before)[victim], signal.SIGKILL)
    assert seen == list(range(6)) and resources(["process"]) <= before


@pytest.mark.integration
def test_torchs_default_device_changes_nothing(tmp_path):
    code = """
        import torch, episodepipes as ep
        from support import episodes, plain

        def batches():
            windows = episodes(40, side=64) | ep.segment(8) | ep.batch(2)
            for executor in ("threads", "processes"):
                fields = ["image", ep.Field("x", dtype=torch.bfloat16)]
                pipe = windows | ep.collate(fields, workers=2, executor=executor)
                pipe |= ep.augment(ep.transforms.random_shift(3), ["image"])
                yield plain([pipe.dataset()[0], *pipe])

        if __name__ == "__main__":
            usual = list(batches())
            torch.set_default_device("meta")
            print(list(batches()) == usual)
    """
    assert run_script(tmp_path, code)[0].strip() == "True"


@pytest.mark.parametrize(("streamed", "method", "most"), [(True, "fork", 2), (False, "spawn", 1), (False, "fork", 0)])
def test_an_episode_is_not_sent_again_with_each_batch(streamed, method, most, monkeypatch):
    monkeypatch.setattr(Pickled, "times", 0)
    monkeypatch.setattr("episodepipes.runtime.processes._context", lambda: multiprocessing.get_context(method))
    windows = ep.source([ep.Episode("", 200, {"x": Pickled(np.arange(200))})]) | ep.segment(2)
    batches = (windows | ep.shuffle_buffer(4) if streamed else windows) | ep.batch(2)
    assert len(list(batches | ep.collate(workers=2, executor="processes"))) == 50 and Pickled.times <= most


def test_too_few_descriptors_are_reported_as_that(tmp_path):
    code = """
        import os, resource, episodepipes as ep
        from support import episodes
        pipe = episodes(40, side=256) | ep.segment(4) | ep.batch(2) | ep.collate(workers=4, executor="processes")
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 8, 1024))
        try:
            list(pipe)
        except ep.StorageError as error:
            print(error)
    """
    assert "too many open files" in run_script(tmp_path, code)[0]


def test_a_forked_child_keeps_its_batch_while_the_parent_reads_on():
    pipe = episodes(60, side=256) | ep.segment(1) | ep.batch(2) | ep.collate(["image"], workers=1, executor="processes")
    context = multiprocessing.get_context("fork")
    batches, go = iter(pipe), context.Event()
    held = [next(batches)["image"]]
    expected = held[0].numpy().copy()
    child = context.Process(target=lambda: os._exit(int(not go.wait(60) or (held[0].numpy() != expected).any())))
    child.start()
    held.clear()
    assert sum(1 for _ in batches) == 29
    go.set()
    child.join()
    assert child.exitcode == 0
    child.close()
    assert sum(1 for _ in pipe) == 30 and not leases.get().children._holds


def test_a_users_process_pool_is_forked_from_the_consumers_thread():
    forking = []

    class Noting(multiprocessing.context.ForkProcess):
        def start(self):
            forking.append(threading.current_thread())
            super().start()

    context = multiprocessing.context.ForkContext()
    context.Process = Noting
    with ProcessPoolExecutor(1, context) as pool:
        assert list(ep.source([-1]) | ep.map(abs, executor=pool, workers=1) | ep.prefetch()) == [1]
    assert forking == [threading.current_thread()]
