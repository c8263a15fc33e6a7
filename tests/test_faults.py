"""What goes wrong around a running pipe, on each layout: it ends in the right batches or in a clear error."""

import multiprocessing
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.testing import made_research, made_robots
from episodepipes.testing.snapshots import snapshot
from support import in_fork, resources, start_script

LENGTHS = [12] * 4


def write_tables(folder, lengths):
    for number, length in enumerate(lengths):
        (folder / f"{number}.csv").write_text("x\n" + "".join(f"{number}{step}\n" for step in range(length)))


def write_torch(folder, lengths):
    for number, length in enumerate(lengths):
        torch.save({"x": torch.full((length, 10_000), float(number))}, folder / f"run{number}.pt")


LAYOUTS = {
    "npz": made_research.write_genrl,
    "lmdb": made_research.write_gr1,
    "minerl": made_research.write_minerl,
    "lerobot": made_robots.write_lerobot,
    "hdf5": lambda folder, lengths: made_robots.write_robomimic(folder / "all.hdf5", lengths),
    "calvin": made_robots.write_calvin,
    "torch": write_torch,
    "table": write_tables,
}


@pytest.fixture(scope="module", params=LAYOUTS)
def dataset(request, tmp_path_factory):
    """A folder that is left as it is, and its batches."""
    LAYOUTS[request.param](folder := tmp_path_factory.mktemp(request.param), LENGTHS)
    return folder, list(map(snapshot, batches(folder)))


def batches(folder, **options):
    return ep.open_dataset(folder) | ep.segment(2) | ep.batch(1) | ep.collate(**{"workers": 0, **options})


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_spaces_brackets_and_accents(dataset, tmp_path, workers):
    odd = shutil.copytree(dataset[0], tmp_path / "my runs [1] {a} %20 é*?" / "données #2")
    assert list(map(snapshot, batches(odd, **workers))) == dataset[1]


def test_a_read_only_dataset(dataset):
    def read():
        if os.getuid() == 0:  # whom permissions do not bind
            os.setuid(65534)
        assert not os.access(folder, os.W_OK)
        return list(map(snapshot, batches(folder, workers=2)))

    with tempfile.TemporaryDirectory() as root:
        folder = shutil.copytree(dataset[0], Path(root, "data"))
        for path in (*folder.rglob("*"), folder, Path(root)):
            path.chmod(0o555 if path.is_dir() else 0o444)
        list(batches(folder, workers=2))  # imports what the other user may not be able to
        assert in_fork(read) == dataset[1]


def rewrite(path):
    path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size))


def replace(path):
    shutil.copy(path, other := path.with_name(".other"))
    rewrite(other)
    other.replace(path)


@pytest.mark.parametrize("change", [os.remove, rewrite, replace, lambda path: os.truncate(path, 10)])
def test_files_that_vanish_or_change_mid_epoch(dataset, tmp_path, change):
    pipe = batches(folder := shutil.copytree(dataset[0], tmp_path / "data"), cache_bytes=0)
    found = [snapshot(next(items := iter(pipe)))]
    for path in files(folder):
        change(path)
    try:
        for batch in items:
            found.append(snapshot(batch))
    except ep.PipeError as error:
        # CALVIN's step files are first looked at when they are read, so a change to one is taken for damage.
        assert isinstance(error, ep.StorageError) or (folder / "lang_annotations").exists()
        assert str(folder) in str(error) and found == dataset[1][: len(found)]
    else:
        assert found == dataset[1]


def test_a_killed_worker_is_an_error_after_which_the_state_resumes(dataset):
    before, found = resources(), []
    pipe = batches(dataset[0], workers=2, executor="processes") | ep.repeat()
    with pytest.raises(ep.WorkerError, match="died"):
        for batch in pipe:
            found.append(snapshot(batch))
            if len(found) == 3:
                (_, pid), _ = resources(["process"]) - before  # and no resting worker of an earlier test's pipe
                os.kill(pid, signal.SIGKILL)
    pipe.load_state_dict(pipe.state_dict())
    assert snapshot(next(iter(pipe))) == dataset[1][len(found) % len(dataset[1])]
    assert found == (dataset[1] * len(found))[: len(found)]
    pipe.close()
    assert resources(["process"]) <= before


@pytest.mark.parametrize("written", [0, 2, 4, 1000])
def test_a_worker_that_dies_while_it_hands_over_a_result(written):
    def die_while_sending(connection, data):
        os.write(connection.fileno(), (len(data).to_bytes(4) + bytes(data))[:written])
        os._exit(1)

    def work(number):
        if number == 5:
            multiprocessing.connection.Connection._send_bytes = die_while_sending
        return bytes(100_000)

    before = resources(["process"])
    with pytest.raises(ep.WorkerError, match="died"):
        list(ep.source(range(50)) | ep.map(work, workers=2, executor="processes"))
    assert resources(["process"]) <= before


INTERRUPTED = """
    import json, sys
    import episodepipes as ep

    windows = ep.open_dataset("data") | ep.segment(2) | ep.repeat() | ep.batch(1)
    pipe, count = windows | ep.collate(workers=2, executor=sys.argv[1]) | ep.prefetch(), 0
    try:
        for count, _ in enumerate(pipe, 1):
            if count == 20:
                print(flush=True)
    except KeyboardInterrupt:
        print(pipe.state_dict()["position"] - count)
"""


@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.integration
def test_ctrl_c_leaves_a_good_state_and_no_process(tmp_path, executor):
    made_research.write_genrl(tmp_path / "data", LENGTHS)
    with start_script(tmp_path, INTERRUPTED, executor, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        try:
            out, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "") and int(out) in (0, 1)  # it may come between a batch and its count
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
