import os
import time

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.testing.made_research import write_mp4
from support import Counted, count_bytes, plain, resources, write_lmdb, write_npz
from videos import painted


def shuffled(episodes, **options):
    return plain(episodes | ep.segment(3, 1) | ep.shuffle() | ep.batch(4) | ep.collate(cache_bytes=0, **options))


@pytest.mark.filterwarnings("ignore:The same episodes")
@pytest.mark.parametrize("kind", ["npz", "video"])
def test_a_later_pipe_reads_nothing_from_the_files(tmp_path, monkeypatch, workers, kind):
    monkeypatch.setattr("episodepipes.pipes.cache_column._PIECE", 60_000)
    files = (
        write_npz(tmp_path, 20, 9)
        if kind == "npz"
        else (write_mp4(tmp_path / "a.mp4", painted(20)), ep.list_files(tmp_path))[1]
    )
    reader = ep.read_npz if kind == "npz" else ep.read_video
    expected = shuffled(files | reader())
    assert shuffled(files | reader() | ep.cache(), **workers) == expected
    opened = ep.source(list(files | reader() | ep.cache()))
    read, before = count_bytes(monkeypatch), resources()
    assert shuffled(opened) == expected and not read and resources() <= before


def test_each_step_is_decoded_once():
    column = Counted(np.arange(30))
    shuffled(ep.source([ep.Episode("0", 30, {"x": column})]) | ep.cache(), workers=3)
    assert column.seen == list(range(30))


def test_a_changed_file_function_or_codec_is_not_served_old_steps(tmp_path):
    for value in (1, 2):
        np.savez_compressed(tmp_path / "0.npz", x=np.full(3, value))
        assert (ep.list_files(tmp_path, "*.npz") | ep.read_npz() | ep.cache()).peek()["x"][0] == value
    base = write_lmdb(tmp_path / "base", {"0": 1})
    for factor in (2, 3):
        scaled = lambda x: x * factor  # noqa: B023, E731
        assert (ep.list_files(tmp_path, "*.npz") | ep.read_npz() | ep.derive("y", scaled, "x") | ep.cache()).peek()[
            "y"
        ][0] == 2 * factor
        assert (base | ep.read_lmdb({"x": "{step}"}, codec=["pickle", scaled]) | ep.cache()).peek()["x"][0] == factor


def test_a_cut_entry_is_made_again(tmp_path, cache_folder):
    cached = write_npz(tmp_path, 9) | ep.read_npz() | ep.cache(["x"])
    expected = shuffled(cached)
    (entry,) = cache_folder.glob("1/columns/*/*")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-8])
    assert shuffled(cached) == expected and entry.read_bytes() == whole


def test_a_cache_that_is_too_small_costs_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "100")
    episodes = write_npz(tmp_path, 9) | ep.read_npz()
    with pytest.warns(ep.DataWarning, match="decoded again"):
        assert shuffled(episodes | ep.cache()) == shuffled(episodes | ep.select("x", "image"))


def test_text_passes_through_and_a_wrong_key_is_an_error(tmp_path):
    (tmp_path / "a.csv").write_text("word,x\nup,1\n")
    episodes = ep.list_files(tmp_path) | ep.read_table()
    assert (episodes | ep.cache()).peek()["word"][0] == "up"
    with pytest.raises(ep.DataError, match='no key "y"'):
        (episodes | ep.cache(["y"])).peek()


def test_a_file_that_takes_the_name_size_and_time_of_another_is_not_served_its_steps(tmp_path):
    for value in (0, 1):
        np.savez(tmp_path / f"{value}.npz", x=np.full(3, value))
        os.utime(tmp_path / f"{value}.npz", (1.7e9, 1.7e9))

    def first():
        return (ep.list_files(tmp_path) | ep.read_npz() | ep.cache()).peek()["x"][0]

    assert first() == 0
    zeros = (tmp_path / "0.npz").read_bytes()
    os.replace(tmp_path / "1.npz", tmp_path / "0.npz")
    assert first() == 1
    time.sleep(0.02)  # a tick of the file system's clock
    (tmp_path / "0.npz").write_bytes(zeros)  # as `cp -p` does, in the same inode
    os.utime(tmp_path / "0.npz", (1.7e9, 1.7e9))
    assert first() == 0


def test_chmod_or_a_new_link_does_not_end_a_run(tmp_path):
    episode = (write_npz(tmp_path, 3) | ep.read_npz()).peek()
    time.sleep(0.02)
    (tmp_path / "0.npz").chmod(0o400)
    os.link(tmp_path / "0.npz", tmp_path / "backup")
    assert episode["x"][:].tolist() == [0, 1, 2]
