"""Data that names itself, and the checks that many tests share. A value is 1000 * episode + step."""

import io
import json
import multiprocessing
import os
import pickle
import socket
import stat
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import lmdb
import numpy as np
import torch

import episodepipes as ep
from episodepipes.chain.migrations import write_lines
from episodepipes.runtime.run import Run


def arrays(number, length, side=2):
    x = 1000 * number + np.arange(length)
    image = (x[:, None, None, None] + np.arange(side * side * 3).reshape(side, side, 3)) % 251
    return {"x": x, "image": image.astype(np.uint8)}


def episodes(*lengths, side=2):
    made = [
        ep.Episode.from_arrays(arrays(number, length, side), id=str(number), meta={"task": f"task {number}"})
        for number, length in enumerate(lengths)
    ]
    return ep.source(made)


def write_npz(folder, *lengths, side=2, save=np.savez_compressed):
    folder.mkdir(parents=True, exist_ok=True)
    for number, length in enumerate(lengths):
        save(folder / f"{number}.npz", **arrays(number, length, side))
    return ep.list_files(folder, "*.npz")


def write_lmdb(folder, values):
    """Bytes are stored as they are, and all else is pickled."""
    with lmdb.open(str(folder), map_size=2**28, lock=False) as database, database.begin(write=True) as writer:
        for key, value in values.items():
            writer.put(key.encode(), value if isinstance(value, bytes) else pickle.dumps(value))
    return ep.source([folder])


class Counted(ep.Column):
    """Records each step that is read."""

    def __init__(self, array):
        super().__init__(len(array), array.shape[1:], array.dtype)
        self.array, self.seen = array, []

    def read(self, steps, out):
        assert len(steps) and (np.diff(steps) > 0).all() and steps[0] >= 0 and out.flags.c_contiguous
        self.seen += steps.tolist()
        out[...] = self.array[steps]


class Pickled(Counted):
    """Counts how often it is pickled. It is here since a spawned process cannot import a module of tests."""

    times = 0

    def __getstate__(self):
        Pickled.times += 1
        return vars(self)


class Broken(ep.Column):
    def __init__(self, length, error):
        super().__init__(length, (), "int64")
        self.error = error

    def read(self, steps, out):
        raise self.error


def plain(value):
    """Anything that a pipe yields, in a form that compares with ==."""
    if isinstance(value, ep.Segment):
        return "masked" if value.masked else (value.episode.number, value.start)
    if isinstance(value, ep.Episode):
        return value.id
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | ep.Pipe):
        return [plain(item) for item in value]
    return value


def check_resumes(make, epoch=1):
    """From every position, a new pipe gives the rest of the epoch, the same states, and then the next epoch."""
    pipe = make()
    pipe.set_epoch(epoch)
    states, items = [pipe.state_dict()], []
    for item in pipe:
        items.append(plain(item))
        states.append(pipe.state_dict())
    following = plain(pipe)
    assert items
    for done, state in enumerate(states):
        resumed = make()
        resumed.load_state_dict(json.loads(json.dumps(state)))
        rest = [(plain(item), resumed.state_dict()) for item in resumed]
        assert rest == list(zip(items[done:], states[done + 1 :], strict=True)), f"after {done} items"
        assert plain(resumed) == following


def resources(kinds=("thread", "process", "file")):
    """What is held, each by its identity, so that `resources() <= before` says that nothing new is, whatever ended.

    Connections are left out, as stores' drivers keep them until they are idle.
    """
    held = [("thread", thread) for thread in threading.enumerate()]
    held += [("process", child.pid) for child in multiprocessing.active_children()]
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # it was closed meanwhile
            if not stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode) or _is_local(descriptor):
                held.append(("file", status.st_dev, status.st_ino))
    return Counter(one for one in held if one[0] in kinds)


def hurry_to_processes(monkeypatch):
    """Have a pipe that chooses its workers see five cores, and find at once that threads do not keep up."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(5))
    monkeypatch.setattr(os, "cpu_count", lambda: 5)
    for name, value in {"FORK_SECONDS": 0, "TRIAL_BUNDLES": 3, "LAGGING": 0, "LIGHT_SECONDS": 0}.items():
        monkeypatch.setattr(f"episodepipes.runtime.choice._{name}", value)


def _is_local(descriptor):
    with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
        return duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_UNIX


def eventually(condition, tries=1000):
    """Whether it comes true, when asked every 10 ms."""
    for _ in range(tries):
        if condition():
            return True
        time.sleep(0.01)
    return condition()


def in_fork(function):
    """The result of `function()` in a forked child."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    with receiver:
        result = receiver.recv()
    child.join()
    assert child.exitcode == 0
    return result


def start_script(folder, code, *arguments, **options):
    # A file of its own: if one were rewritten, a process that is still starting could find it empty.
    with tempfile.NamedTemporaryFile("w", prefix="script_", suffix=".py", dir=folder, delete=False) as script:
        script.write(textwrap.dedent(code))
    paths = filter(None, [os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *paths])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, script.name, *map(str, arguments)], env=environment, cwd=folder, **pipes, **options
    )


def run_script(folder, code, *arguments, timeout=90):
    with start_script(folder, code, *arguments) as process:
        try:
            out, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return out, errors


def opened(path, reader):
    return (ep.source([path]) | reader).peek()


def contents(episode):
    return {key: episode[key][:].tolist() for key in episode}


def count_bytes(monkeypatch):
    """A list that gains the size of each read of a local file."""
    sizes = []

    class Counting(io.FileIO):
        def read(self, count=-1):
            sizes.append(len(data := super().read(count)))
            return data

        def readinto(self, buffer):
            sizes.append(super().readinto(buffer))
            return sizes[-1]

    monkeypatch.setattr("episodepipes.storage.file._Metered", Counting)
    return sizes


class Opening(torch.utils.data.Dataset):
    """Here, where a worker that is not forked can import it."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 2

    def __getitem__(self, number):
        return ep.open_dataset(self.folder).dataset()[number]["x"][:2]


def as_version_1(pipe):
    """The state that release 0.1 saved for a chain that orders as this one does."""
    with Run() as run:
        lines = write_lines(pipe._link, pipe._link.open(run, pipe.epoch))
    return pipe.state_dict() | {"version": 1, "fingerprint": lines}
