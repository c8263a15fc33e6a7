"""A sidecar's index, for the layouts whose files are cut, joined, or read with others."""

import json
import os
import pickle
import re
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.testing.made_research import write_mp4
from samples import write_minari, write_tub
from support import plain

COUNT = 12


def flat(n, steps=12):
    rows = np.arange(steps)
    return {"observations": rows + 100.0 * n, "actions": rows * 1.0, "terminals": rows % (3 + n % 2) == 2}


def write_stacked(path, n, environments=False):
    rows = np.arange(3 * 24.0).reshape(3, 24, 1) + 100 * n
    if not environments:
        return np.savez(f"{path}.npz", observations=rows, actions=rows, lengths=[3, 4, 2 + n % 2])
    rows, dones = rows.swapaxes(0, 1), (np.arange(24)[:, None] + np.arange(3) + n) % 7 == 6
    return np.savez(f"{path}.npz", observations=rows, next_observations=rows + 1, actions=rows, dones=dones)


def write_spare(path, n):
    padded = {key: np.append(values, np.zeros(4, values.dtype)) for key, values in flat(n).items()}
    np.savez(f"{path}.npz", **padded, size=12, ptr=12)


def write_log(path, n):
    path.mkdir(exist_ok=True)
    for step in range(6):
        Image.new("L", (4, 4), step).save(path / f"{step}.png")
    lines = [f"{step}.png,{step + n},{int(step in (1 + n % 2, 5))}\n" for step in range(6)]
    (path / "log.csv").write_text("image,action,done\n" + "".join(lines))


def write_minerl(path, n):
    path.mkdir(exist_ok=True)
    write_mp4(path / "recording.mp4", np.zeros((6, 16, 16, 3), np.uint8))
    np.savez(path / "rendered.npz", reward=np.arange(3.0 + n % 2))


def write_arrays(path, n):
    path.mkdir(exist_ok=True)
    for key, values in flat(n).items():
        np.save(path / f"{key}.npy", values)


def write_pictures(path, n):
    path.mkdir(exist_ok=True)
    np.savez(path / "log.npz", action=np.arange(3.0 + n % 2))
    for step in range(3 + n % 2):
        Image.new("L", (4, 4), step).save(path / f"{step}.png")


def write_tensordict(path, n):
    path.mkdir(exist_ok=True)
    np.arange(3 + n % 2).tofile(path / "action.memmap")
    shape = [3 + n % 2]
    (path / "meta.json").write_text(json.dumps({"action": {"shape": shape, "dtype": "torch.int64"}, "shape": shape}))


def write_ros2(path, n):
    pytest.importorskip("rosbags")
    bags = import_module("bags")
    shutil.rmtree(path, ignore_errors=True)
    bags.write_ros2(path, [bags.camera(100 * step) for step in range(3 + n % 2)], "MCAP")


WRITERS = {
    "cut": lambda path, n: np.savez(f"{path}.npz", **flat(n)),
    "cut by boundaries": lambda path, n: np.savez(f"{path}.npz", actions=np.ones(9), episode_ends=[3 + n % 2, 9]),
    "unstacked": write_stacked,
    "unstacked and cut": lambda path, n: write_stacked(path, n, environments=True),
    "spare rows": write_spare,
    "pickles": lambda path, n: Path(f"{path}.pkl").write_bytes(pickle.dumps(flat(n))),
    "pictures in a cut table": write_log,
    "joined": write_minerl,
    "cut folders": write_arrays,
    "folders": write_pictures,
    "tensordict": write_tensordict,
    "ros 2": write_ros2,
    "donkey": lambda path, n: (path.mkdir(), write_tub(path)),
    "minari": lambda path, n: write_minari(path.resolve()),
}


@pytest.fixture(autouse=True)
def opens(tmp_path, monkeypatch):
    """Does some work with an empty disk cache, and gives its result with the recordings of which a file was opened."""

    def note(file):
        opened.update(re.findall(r"/data/r(\d+)", file.url))
        return original(file)

    def run(work):
        monkeypatch.setenv("EPISODEPIPES_CACHE", str(tmp_path / f"cache {len(caches)}"))
        caches.append(work)
        opened.clear()
        return work(), set(map(int, opened))

    opened, caches, original = set(), [], ep.File.open_latest
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(ep.File, "open_latest", note)
    os.mkdir("data")
    return run


def make_indexed(kind, count=COUNT):
    for n in range(count):
        WRITERS[kind](Path(f"data/r{n}"), n)
    assert main(["index", "data", "side"]) == 0


def copy_data():
    shutil.move("data", "old")
    shutil.copytree("old", "data", copy_function=shutil.copy)


def windows(url="data", **options):
    return ep.open_dataset(url, **options) | ep.segment(1) | ep.shuffle()


def describe(pipe):
    return [(one.episode.id, one.episode.number, len(one.episode), one.start) for one in pipe], pipe.state_dict()


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_rank_opens_only_what_shows_the_layout_and_what_it_reads(kind, copied, opens):
    make_indexed(kind)
    if copied:
        copy_data()
    _, sampled = opens(lambda: ep.open_dataset("data"))
    first, opened = opens(lambda: (windows(sidecar="side") | ep.batch(1) | ep.collate(workers=0)).peek())
    assert len(opened - sampled - {0}) <= 1 and len(sampled) <= COUNT // 2
    assert opens(lambda: len(windows()))[1] == set(range(COUNT))
    assert describe(windows(sidecar="side")) == describe(windows())
    assert plain(first) == plain((windows() | ep.batch(1) | ep.collate(workers=0)).peek())


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind not in ("donkey", "minari")])
def test_a_changed_recording_is_opened_and_no_other(kind, opens):
    make_indexed(kind)
    before = describe(windows())
    WRITERS[kind](Path("data/r7"), 8)
    _, sampled = opens(lambda: ep.open_dataset("data"))
    assert opens(lambda: len(windows(sidecar="side")))[1] - {0} == sampled - {0} | {7}
    assert describe(windows(sidecar="side")) == describe(windows()) != before
    pipe = ep.open_dataset("data") | ep.sidecar("side")
    assert pipe.run().written and not pipe.run().written
    assert opens(lambda: len(windows(sidecar="side")))[1] <= sampled | {0}


@pytest.mark.parametrize("options", [{}, {"exclude": ["*.mp4"]}, {"url": "data/*/*.npz"}], ids=str)
@pytest.mark.parametrize("changed", [[2], range(4)])
def test_a_changed_partner_is_noticed_though_it_keeps_its_size(options, changed):
    make_indexed("joined", 4)
    (ep.open_dataset(**{"url": "data"} | options) | ep.sidecar("side")).run()
    for video in (Path(f"data/r{n}/recording.mp4") for n in changed):
        video.write_bytes(bytes(video.stat().st_size))
    with pytest.raises(ep.DataError, match=r"recording\.mp4"):
        len(windows(sidecar="side", **options))


def test_a_part_of_a_ros_2_folder_is_noticed_when_it_changes_or_goes():
    make_indexed("ros 2", 3)
    shutil.copy("data/r1/r1.mcap", "data/r2/r2.mcap")
    assert len(windows(sidecar="side")) == 3 + 4 + 4
    os.remove("data/r2/r2.mcap")
    with pytest.warns(ep.DataWarning, match="r2/metadata"):
        assert len(windows(sidecar="side")) == 3 + 4


@pytest.mark.parametrize(("kind", "count"), [("cut folders", 3), ("cut", 1)])
def test_flags_that_changed_in_every_episode_do_not_pass_for_a_copy(kind, count):
    make_indexed(kind, count)
    before = describe(windows())
    for n in range(count):
        if kind == "cut":
            WRITERS[kind](f"data/r{n}", n + 1)
        else:
            np.save(f"data/r{n}/terminals.npy", flat(n + 1)["terminals"])
    assert describe(windows(sidecar="side")) == describe(windows()) != before


def test_a_copy_that_differs_is_refused_when_it_is_opened():
    make_indexed("cut")
    WRITERS["cut"]("data/r7", 8)
    copy_data()
    with pytest.raises(ep.StorageError, match=r"r7\.npz: is not as .* lists it"):
        list(windows(sidecar="side"))


def test_a_copy_with_several_episodes_in_a_file_is_not_served_whole():
    for n in range(COUNT):
        np.savez(f"data/r{n}.npz", action=np.ones(6), is_first=np.arange(6) == 0)
    assert main(["index", "data", "side"]) == 0
    np.savez("data/r2.npz", action=np.ones(6), is_first=np.arange(6) % 3 == 0)
    copy_data()
    with pytest.raises(ep.DataError, match=r"r2\.npz: holds several episodes"):
        list(windows(sidecar="side"))


@pytest.mark.filterwarnings("ignore::episodepipes.DataWarning")
@pytest.mark.parametrize("kind", ["cut by boundaries", "joined"])
def test_what_cannot_be_opened_cut_or_joined_is_skipped_alike(kind, opens):
    make_indexed(kind)
    if kind == "joined":
        os.remove("data/r5/recording.mp4")
    else:
        np.savez("data/r5.npz", actions=np.ones(9), episode_ends=[5, 4])
    next(Path("data").glob("r8/*.npz" if kind == "joined" else "r8.npz")).write_bytes(b"PK")
    (ep.open_dataset("data", max_errors=1) | ep.sidecar("side")).run()
    assert opens(lambda: len(windows(sidecar="side", max_errors=1)))[1] <= {0, 1, 2, 5, 8}
    assert describe(windows(sidecar="side", max_errors=1)) == describe(windows(max_errors=1))
    with pytest.raises(ep.DataError):
        len(windows(sidecar="side"))


def test_a_cut_of_your_own_has_a_table_for_its_arguments(opens):
    def cut_by(**rule):
        return ep.open_dataset("data", layout="npz") | ep.cut(**rule) | ep.sidecar("side")

    make_indexed("cut")
    cut_by(lengths=[5, 7]).run()
    count, opened = opens(lambda: len(cut_by(lengths=[5, 7])))
    assert count == 2 * COUNT and opened <= {0, 1, 2}
    assert [len(episode) for episode in cut_by(lengths=[7, 5])] == [7, 5] * COUNT


@pytest.mark.parametrize("kind", ["unstacked and cut", "joined"])
def test_workers_cut_and_join_what_they_read(kind, workers):
    make_indexed(kind, 3)
    found = plain(windows(sidecar="side") | ep.batch(16) | ep.collate(**workers))
    assert found == plain(windows() | ep.batch(16) | ep.collate(workers=0))


@pytest.mark.parametrize("kind", ["unstacked and cut", "joined", "ros 2"])
def test_the_index_of_a_store(kind, http, opens, monkeypatch):
    for n in range(COUNT):
        WRITERS[kind](Path(f"data/r{n}"), n)
    url = http.publish(Path("data").resolve())
    assert main(["index", url, "side"]) == 0
    opened, original = set(), ep.File.open_latest
    monkeypatch.setattr(ep.File, "open_latest", lambda file: opened.add(file.url) or original(file))
    opens(lambda: len(windows(url, sidecar="side")))
    assert 0 < len({name for one in opened for name in re.findall(r"/r\d+", one)}) <= 3
    assert describe(windows(url, sidecar="side")) == describe(windows(url))
