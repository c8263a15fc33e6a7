"""With no workers named, a pipe chooses them, and the choice never shows in what it gives."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from itertools import islice

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.runtime import choice, limits
from episodepipes.runtime.choice import Choice
from support import episodes, hurry_to_processes, in_fork, plain, resources, start_script, write_npz

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are chosen only on Linux")

TURNED = ep.Field("image", transform=ep.transforms.channels_first)  # which is not merged with other batches


@pytest.fixture
def stored(tmp_path, monkeypatch, no_gc):
    hurry_to_processes(monkeypatch)
    return write_npz(tmp_path, 30, 30, 20) | ep.read_npz()


def batches_of(episodes, field=TURNED, **options):
    return episodes | ep.segment(1) | ep.shuffle() | ep.batch(2) | ep.collate(["x", field], **options)


def children():
    return {pid for _, pid in resources(["process"])}


def on_threads_because(reason, pipe, inline):
    before = resources()
    assert plain(pipe) == plain(inline)
    assert pipe.profile().workers.startswith("5 threads") and reason in pipe.profile().workers
    assert resources() <= before


@pytest.mark.parametrize("last", [ep.take(99), ep.prefetch(), ep.prefetch() | ep.filter(bool) | ep.prefetch()], ids=str)
def test_threads_that_lag_give_way_to_processes_that_the_consumer_forks(stored, last, monkeypatch):
    forking, fork = set(), os.fork
    monkeypatch.setattr(os, "fork", lambda: forking.add(threading.current_thread()) or fork())
    before, others, inline, seen = resources(), children(), batches_of(stored, workers=0) | last, []
    with batches_of(stored) | last as pipe:
        for _ in range(2):
            assert plain(pipe) == plain(inline)
            seen.append(children() - others)
        assert len(seen[0]) == 5 and seen[0] == seen[1] and forking == {threading.current_thread()}
        assert "workers: 5 processes (threads did not keep up; one for each of this rank's cores)" in str(
            pipe.profile()
        )
        assert plain(list(islice(pipe, 20))) == plain(list(islice(inline, 20)))
        assert resources() <= before
        assert plain(pipe) == plain(inline)
    assert resources() <= before


@pytest.mark.parametrize("named", [{"workers": 5}, {"executor": "threads"}], ids=str)
def test_workers_that_are_named_stay_threads(stored, named):
    on_threads_because("", batches_of(stored, **named), batches_of(stored, workers=0))


def test_few_cores_or_a_short_job_start_no_processes(stored, monkeypatch):
    monkeypatch.setattr(os, "fork", pytest.fail)
    on_threads_because("short", batches_of(stored) | ep.take(2), batches_of(stored, workers=0) | ep.take(2))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    assert len(list(pipe := batches_of(stored))) == 40 and "4 threads (on so few cores" in pipe.profile().workers


class Noting(ep.EncodedColumn):
    def __init__(self, note):
        super().__init__(80, (2, 2, 3), "u1", identity="noting", unit="step", blocks=1)
        self.note = note

    def decode(self, block, rows, out, session):
        out[...] = self.note(0)


@pytest.mark.parametrize("where", ["transform", "map before", "map after", "method", "derive", "column", "late"])
def test_a_users_code_runs_only_in_this_process(stored, where):
    seen, lock = [], threading.Lock()

    def note(value):
        with lock:
            seen.append(os.getpid())
        return value

    own = ep.source([ep.Episode("own", 80, {"x": Noting(note), "image": Noting(note)})])
    pipe = {
        "transform": batches_of(stored, ep.Field("image", transform=note)),
        "map before": stored | ep.segment(1) | ep.map(note) | ep.batch(2) | ep.collate([TURNED]),
        "map after": batches_of(stored) | ep.map(note),
        "method": batches_of(stored) | ep.map(seen.append),
        "derive": batches_of(stored | ep.derive("image", note, "image", per_step=True)),
        "column": batches_of(own),
        "late": ep.source(iter([*stored, *own])) | ep.segment(1) | ep.batch(1) | ep.collate([TURNED]),
    }[where]
    others = children()
    forked = {pid for _ in pipe for pid in children() - others}
    assert seen and bool(forked) == (where == "late") and "only a copy of your" in pipe.profile().workers


def test_an_array_in_memory_is_read_as_it_is_now(stored):
    values, seen = np.zeros((80, 1, 1, 3), np.uint8), []
    for batch in (pipe := batches_of(ep.source([ep.Episode.from_arrays({"x": np.arange(80), "image": values})]))):
        values[:] = len(seen) > 20
        seen.append(int(batch["image"].max()))
    assert seen[-1] == 1 and "an array in memory" in pipe.profile().workers


def test_a_built_in_stage_that_is_changed_within_an_epoch_is_seen(stored, monkeypatch):
    monkeypatch.setattr(choice, "_CHECK_SECONDS", 0)
    crop, sizes = ep.augment(ep.transforms.random_crop(2, 2), ["image"], channels="first"), []
    with batches_of(stored) | crop | ep.repeat(10) as pipe:
        for batch in pipe:
            sizes.append(batch["image"].shape[-1])
            if len(sizes) == 20:
                assert "processes" in pipe.profile().workers
                crop.transform = ep.transforms.random_crop(1, 1)
    assert sizes[:20] == [2] * 20 and sizes[-5:] == [1] * 5


@pytest.mark.parametrize("obstacle", ["/dev/shm", "not forked", "open files", "quota", "memory", "Cannot allocate"])
def test_a_system_without_room_for_processes_gets_threads(stored, obstacle, monkeypatch, tmp_path):
    def refuse():
        raise OSError(12, os.strerror(12))

    usage = shutil.disk_usage("/")._replace(free=2**24)
    (tmp_path / "cpu.max").write_text("200000 100000" if obstacle == "quota" else "max 100000")
    (tmp_path / "memory.max").write_text(str(2**30) if obstacle == "memory" else "max")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    if change := {
        "/dev/shm": ("shutil.disk_usage", lambda _: usage),
        "not forked": ("multiprocessing.get_start_method", lambda allow_none: "spawn"),
        "open files": ("resource.getrlimit", lambda _: (64, 64)),
        "Cannot allocate": ("episodepipes.runtime.processes.list_open_files", refuse),
    }.get(obstacle):
        monkeypatch.setattr(*change)
    on_threads_because(obstacle, batches_of(stored), batches_of(stored, workers=0))


def test_a_daemonic_process_gets_threads(stored):
    def read():
        multiprocessing.current_process().daemon = True
        return len(list(pipe := batches_of(stored))), "daemonic" in pipe.profile().workers

    assert in_fork(read) == (40, True)


def test_a_child_that_hangs_in_the_fork_leads_to_threads_or_to_an_error(stored, monkeypatch):
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: fork() or time.sleep(600))
    monkeypatch.setattr("episodepipes.runtime.processes._FORK_SECONDS", 0)
    on_threads_because("gave no answer", batches_of(stored), batches_of(stored, workers=0))
    before = resources()
    with pytest.raises(ep.WorkerError, match="gave no answer"):
        list(batches_of(stored, executor="processes"))
    assert resources() <= before


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_batches_of_a_process_that_dies_or_sticks_are_made_again(stored, fate, monkeypatch):
    monkeypatch.setattr(choice, "_ANSWER_SECONDS", 1)
    monkeypatch.setattr(choice, "_LAST_SECONDS", 0)
    others, pipe = children(), batches_of(stored)

    def befall(number, batch):
        for pid in children() - others if number == 15 else ():
            os.kill(pid, fate)
        return plain(batch)

    assert [befall(*each) for each in enumerate(pipe)] == plain(batches_of(stored, workers=0))
    assert "5 threads (processes failed" in pipe.profile().workers and children() <= others


def test_an_error_comes_in_its_turn_and_as_from_threads(stored, tmp_path):
    pipe, seen, before = stored | ep.segment(1) | ep.batch(1) | ep.collate([TURNED]), [], resources()
    len(pipe), (tmp_path / "2.npz").unlink()
    with pytest.raises(ep.StorageError, match=r"2\.npz") as caught:
        seen += pipe
    assert len(seen) == 60 and "processes failed" in pipe.profile().workers
    assert not any("worker process" in note for note in caught.value.__notes__)
    assert resources(["process", "thread"]) <= before


def test_batches_that_turn_out_light_come_back_from_processes(stored, monkeypatch):
    monkeypatch.setattr(choice, "_LIGHT_SECONDS", 60)
    pipes = [batches_of(stored, workers=workers) | ep.repeat(8) for workers in (None, 0)]
    on_threads_because("too small for processes", *pipes)


def test_small_batches_are_made_inline():
    pipe = episodes(2000) | ep.segment(1) | ep.batch(2) | ep.collate(["x"])
    assert sum(1 for _ in pipe) == 1000 and pipe.profile().workers == f"{Choice()} for collate"


def test_large_batches_are_read_less_far_ahead(stored, monkeypatch):
    monkeypatch.setattr(choice, "bytes_under_way", lambda: 3 * 2**20)
    monkeypatch.setattr("episodepipes.chain.collating.any_remote", lambda: False)  # or downloads look further ahead
    begun, large = [], ep.Field("image", transform=lambda images: np.zeros((len(images), 2**19), np.uint8))
    pipe = (
        stored | ep.segment(1) | ep.batch(2) | ep.filter(lambda rows: begun.append(rows) or True) | ep.collate([large])
    )
    assert max(len(begun) - taken for taken, _ in enumerate(pipe)) == 3


@pytest.mark.integration
@pytest.mark.parametrize("ending", ["exit", "ctrl-c"])
def test_a_program_that_has_used_pyav_and_never_closes_its_pipe_ends_cleanly(tmp_path, ending):
    code = """
        import multiprocessing, pathlib, sys, av, pytest, episodepipes as ep, support
        support.hurry_to_processes(pytest.MonkeyPatch())
        av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24")
        steps = support.write_npz(pathlib.Path("data"), 80, side=128) | ep.read_npz() | ep.segment(4, 1) | ep.batch(1)
        pipe = steps | ep.collate([ep.Field("image", transform=ep.transforms.channels_first)]) | ep.prefetch()
        list(pipe)
        multiprocessing.set_start_method("fork")  # which raises if the pipe has fixed one
        print(*(child.pid for child in multiprocessing.active_children()), flush=True)
        while sys.argv[1] == "ctrl-c":
            list(pipe)
        """
    with start_script(tmp_path, code, ending, start_new_session=True) as process:
        pids = process.stdout.readline().split()
        if ending == "ctrl-c":
            time.sleep(0.1)
            os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=30)[1]  # the workers hold its pipes, so this waits for them
    assert len(pids) == 5 and (errors.count("KeyboardInterrupt") == 1 if ending == "ctrl-c" else errors == "")


def test_files_in_a_store_go_to_processes_too(stored, tmp_path, http):
    with batches_of(http.files(http.publish(tmp_path), "*.npz") | ep.read_npz()) as pipe:
        inline = batches_of(stored, workers=0)
        assert [plain(pipe), plain(pipe)] == [plain(inline), plain(inline)]
        assert pipe.profile().workers.startswith("5 processes")
