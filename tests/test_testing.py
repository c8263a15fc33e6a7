import multiprocessing
import os
import pickle
import re
import shutil
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from PIL import Image

import episodepipes as ep
from episodepipes.testing import check_stage, episodes, made_formats, made_robots
from support import write_lmdb, write_npz
from videos import write_video


def some():
    return ep.source(episodes(5, 9, 3, 7))


def windows():
    return some() | ep.segment(3)


def batches():
    return windows() | ep.batch(2) | ep.collate()


def files(folder, suffix, write):
    for number in range(4):
        write(folder / f"{number}{suffix}")
    return ep.list_files(folder, f"*{suffix}")


def tables(folder):
    return files(folder, ".csv", lambda path: path.write_text("a\n1\n2\n3\n"))


def logs(folder):
    Image.new("RGB", (2, 2)).save(folder / "a.png")
    return files(folder, ".csv", lambda path: path.write_text("a,b\na.png,1\n"))


def written(write, folder):
    write(folder, [2, 3, 4, 2])
    return [folder]


def anew(folder, make):
    """A stage that writes gives the same outcomes only in an empty folder."""
    return lambda: (shutil.rmtree(folder / "out", ignore_errors=True), make(folder / "out"))[1]


class Sizes(ep.Format):
    def open(self, file):
        return ep.Episode.from_arrays({"size": [file.size]})


PICKLED = pickle.dumps([{"action": np.arange(3)}] * 2)
SAME = ep.map(lambda item: item)
BUILT_IN = {
    "augment": lambda _: (ep.augment(ep.transforms.random_shift(1), ["image"]), batches()),
    "batch": lambda _: (ep.batch(2), windows()),
    "cache": lambda at: (ep.cache(), write_npz(at, 3, 4, 5) | ep.read_npz()),
    "collate": lambda _: (ep.collate(), windows() | ep.batch(2)),
    "concat": lambda _: (ep.concat() | ep.segment(4), some()),
    # Its rows follow the number of ranks, unless the batches are counted first.
    "consecutive": lambda _: (ep.consecutive(2) | ep.batch(2) | ep.take(1, None), some()),
    "conform": lambda _: (ep.conform({"image": (6, 6, 3), "action": (4,), "x": (2,)}, optional=["x"]), some()),
    "cut": lambda _: (ep.cut(indices=[1]), some()),
    "declare": lambda _: (ep.declare("reward", unit="m"), some()),
    "derive": lambda _: (ep.derive("total", np.cumsum, "reward"), some()),
    "filter": lambda _: (ep.filter(lambda window: window.start), windows()),
    "join": lambda at: (tables(at) and ep.join(".csv", ep.read_table()), write_npz(at, 3, 3, 3) | ep.read_npz()),
    "list_files": lambda at: (SAME, tables(at)),
    "load_pictures": lambda at: (ep.load_pictures(["a"]), logs(at) | ep.read_table()),
    "locked": lambda at: (anew(at, lambda out: ep.locked(ep.read_npz() | ep.write_npz(out))), write_npz(at, 3, 4, 5)),
    "map": lambda _: (ep.map(len), some()),
    "merge": lambda _: (SAME, ep.merge([some(), some() | ep.shuffle()])),
    "mix": lambda _: (SAME, ep.mix([windows() | ep.shuffle(), some() | ep.segment(2)], [2, 1])),
    "n_step": lambda _: (ep.n_step(2, 0.9, offset=0, terminal="done"), some()),
    "normalize": lambda _: (ep.normalize(ep.stats(some(), ["action"])), some()),
    "open_dataset": lambda at: (SAME, tables(at) and ep.open_dataset(at)),
    "pack": lambda _: (ep.pack(6, split=True), some() | ep.shuffle()),
    "prefetch": lambda _: (ep.prefetch("cpu"), batches()),
    "read": lambda at: (ep.read(Sizes()), tables(at)),
    "read_calvin": lambda at: (ep.read_calvin(["actions"]), written(made_robots.write_calvin, at)),
    "read_hdf5": lambda at: (
        ep.read_hdf5(episodes="data/demo_{episode}"),
        written(made_robots.write_robomimic, at / "a.h5"),
    ),
    "read_lerobot": lambda at: (ep.read_lerobot(), written(made_robots.write_lerobot, at)),
    "read_lmdb": lambda at: (
        ep.read_lmdb({"x": "{episode}/{step}"}),
        write_lmdb(at, {f"{n // 2}/{n % 2}": n for n in range(8)}),
    ),
    "read_npz": lambda at: (ep.read_npz(), write_npz(at, 3, 4, 5)),
    "read_pickle": lambda at: (ep.read_pickle(), files(at, ".pkl", lambda path: path.write_bytes(PICKLED))),
    "read_rlds": lambda at: (ep.read_rlds(), written(made_formats.write_rlds, at) and ep.list_files(at, "*.tfrecord*")),
    "read_tar": lambda at: (ep.read_tar(), written(made_formats.write_tar, at / "a.tar")),
    "read_zarr": lambda at: (ep.read_zarr(), written(made_formats.write_zarr, at)),
    "read_table": lambda at: (ep.read_table(), tables(at)),
    "read_torch": lambda at: (ep.read_torch(), files(at, ".pt", lambda path: torch.save({"x": torch.rand(3)}, path))),
    "read_video": lambda at: (ep.read_video(), files(at, ".mp4", lambda path: write_video(path, 5))),
    "rename": lambda _: (ep.rename({"image": "rgb"}), some()),
    "repeat": lambda _: (ep.repeat(), windows() | ep.shuffle()),
    "sample": lambda _: (ep.sample(3), some()),
    "scan": lambda _: (ep.scan({"twice": lambda step: 2 * step["reward"]}), some()),
    "segment": lambda _: (ep.segment(4, 2, pad="both"), some()),
    "select": lambda _: (ep.select("image"), some()),
    "shard": lambda _: (ep.shard("pad", rank=1, world_size=2), windows()),
    "shuffle": lambda _: (ep.shuffle(lanes=2), windows()),
    "shuffle_buffer": lambda _: (ep.shuffle_buffer(3), windows()),
    "sidecar": lambda at: (
        ep.sidecar(at / "side", ["total"], version="1"),
        write_npz(at / "data", 3, 4, 5) | ep.read_npz() | ep.derive("total", np.cumsum, "x"),
    ),
    "source": lambda _: (SAME, ep.source(dict.fromkeys(range(7)).keys())),
    "split": lambda _: (ep.split(0.5, part="train"), episodes(*[2] * 9)),
    "subsample": lambda _: (ep.subsample(2, offset=0), some()),
    "take": lambda _: (ep.take(1, 6), windows()),
    "resample": lambda _: (ep.resample(7, source=10), some()),
    "unstack": lambda _: (ep.unstack(), some() | ep.select("action")),
    "write_lerobot": lambda at: (anew(at, lambda out: ep.write_lerobot(out, fps=5, task="go")), some()),
    "write_lmdb": lambda at: (anew(at, lambda out: ep.write_lmdb(out, {"step": "{episode}/{step}"})), some()),
    "write_npz": lambda at: (anew(at, ep.write_npz), some()),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_stage_keeps_the_guarantees(name, tmp_path):
    check_stage(*BUILT_IN[name](tmp_path))


def test_every_built_in_stage_is_checked():
    not_stages = {"check_quality", "collect", "describe", "draw", "save_deployment", "stats", "transforms"}
    assert {name for name in [*ep.__all__, "map", "filter"] if name.islower()} - not_stages == BUILT_IN.keys()


class Noisy(ep.Map):
    def apply(self, item, context):
        return item + np.random.rand()


class Reseeds(ep.Map):
    def apply(self, item, context):
        torch.manual_seed(context.position + 1)
        return item


class KnowsItsProcess(ep.Map):
    def apply(self, item, context):
        return item, multiprocessing.parent_process() is None


class RunningTotal(ep.Map):
    """A new one is right from the start of an epoch, and from nowhere else."""

    total = 0

    def apply(self, item, context):
        self.total += item
        return self.total


class DropsInSecret(ep.Stream):
    keeps_count = True

    def run(self, items, context):
        return (item for item in items if item % 2)


class Holds(ep.Stream):
    def __init__(self, start):
        self.start = start

    def run(self, items, context):
        self.start()
        yield from items


def broken_by(stage):
    with pytest.raises(AssertionError) as raised:
        check_stage(stage, range(1, 7))
    return re.findall(r"\n  (\w+): ", str(raised.value))


def test_each_broken_guarantee_is_caught():
    assert "repeatable" in broken_by(Noisy())
    assert broken_by(KnowsItsProcess()) == ["workers"]
    assert {"resume", "ranks"} <= set(broken_by(RunningTotal)) - {"repeatable"}
    assert "repeatable" in broken_by(RunningTotal())
    assert broken_by(DropsInSecret()) == ["ranks"]
    assert broken_by(Reseeds()) == ["repeatable"]


def test_leaks_are_caught():
    over, threads, kept = threading.Event(), [], []

    def thread():
        threads.append(threading.Thread(target=over.wait))
        threads[-1].start()

    try:
        assert broken_by(Holds(thread)) == ["leaks"]
        assert broken_by(Holds(lambda: kept.append(open(__file__)))) == ["leaks"]  # noqa: SIM115
    finally:
        over.set()
        for thread in threads:
            thread.join()
        for file in kept:
            file.close()


def test_a_leak_is_not_hidden_by_something_else_that_ends():
    with ExitStack() as stack:
        others = [stack.enter_context(open(os.devnull)) for _ in range(300)]
        assert broken_by(Holds(lambda: (others.pop().close(), stack.enter_context(open(__file__))))) == ["leaks"]


def test_values_name_their_episode_and_step():
    episode = episodes(1, 300)[1]
    assert {key: episode[key][299].tolist() for key in episode} == {
        "episode": 1,
        "step": 299,
        "reward": 1299,
        "action": [1, 299],
        "image": [[[1, 1, 43]] * 4] * 4,
        "done": True,
    }
