import os
import pickle
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import episodepipes as ep
from episodepipes.storage import disk_cache
from episodepipes.testing.made_research import write_mp4
from episodepipes.testing.made_robots import write_calvin, write_lerobot
from support import Counted, count_bytes, plain, resources, write_lmdb, write_npz
from videos import painted


def shuffled(episodes, **options):
    return plain(episodes | ep.segment(3, 1) | ep.shuffle() | ep.batch(4) | ep.collate(cache_bytes=0, **options))


@pytest.mark.filterwarnings("ignore:The same episodes")
@pytest.mark.parametrize("kind", ["npz", "video"])
def test_a_later_pipe_reads_nothing_from_the_files(tmp_path, monkeypatch, workers, kind):
    monkeypatch.setattr("episodepipes.reading.on_disk._PIECE", 60_000)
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


def counted_episodes(count):
    columns = [Counted(np.full((20, 100), number)) for number in range(count)]  # 16 kB each
    return columns, ep.source([ep.Episode(str(k), 20, {"x": column}) for k, column in enumerate(columns)])


def test_a_cache_that_is_too_small_keeps_what_it_has_and_decodes_only_the_wanted_steps(monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "50000")
    columns, episodes = counted_episodes(9)
    steps = ep.segment(None) | ep.shuffle() | ep.batch(1) | ep.collate(workers=0, cache_bytes=0)
    batches = episodes | ep.cache() | steps
    with pytest.warns(ep.DataWarning, match="EPISODEPIPES_CACHE_BYTES"):
        assert plain(batches) == plain(episodes | steps)
    for column in columns:
        column.seen.clear()
    assert all((batch["x"] == batch["segment_id"][0, 0]).all() for batch in batches)
    assert sorted(len(column.seen) for column in columns) == [0] * 3 + [20] * 6


@pytest.mark.filterwarnings("error")
def test_what_an_earlier_pipe_stored_makes_way(monkeypatch):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "60000")
    for _ in range(2):
        columns, episodes = counted_episodes(3)
        shuffled(episodes | ep.cache())
        assert all(column.seen == list(range(20)) for column in columns)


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


@pytest.mark.parametrize(
    ("codec", "shape"), [(None, (6, 20, 20, 3)), (None, (700, 3)), ("zstd", (6, 8, 8, 3)), ("jpeg", (6, 8, 8, 3))]
)
def test_an_entry_that_is_damaged_anywhere_is_made_again(tmp_path, cache_folder, monkeypatch, codec, shape):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    np.savez_compressed(tmp_path / "0.npz", x=np.random.default_rng(0).integers(1, 256, shape, np.uint8))

    def read():
        return (ep.list_files(tmp_path) | ep.read_npz() | ep.cache(codec=codec)).peek()["x"][:]

    expected = read()
    (entry,) = cache_folder.glob("1/columns/*/*")
    whole = entry.read_bytes()
    flips = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for at in (*range(0, 160, 13), *range(160, len(whole), len(whole) // 8), len(whole) - 1)
    ]
    for damaged in {*flips, whole.replace(b"|u1", b"|i1"), whole[:128].ljust(len(whole), b"\0"), b""}:
        entry.write_bytes(damaged)
        found = read()
        assert found.dtype == expected.dtype and np.array_equal(found, expected)


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(("codec", "shape"), [(None, (3000, 1100)), (None, (3000, 7)), ("zstd", (3000, 8, 8, 1))])
def test_any_steps_come_from_the_entry(monkeypatch, windows, codec, shape):
    if windows:
        monkeypatch.delattr(os, "pread"), monkeypatch.delattr(os, "preadv")
    source = Counted(values := np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    column = (ep.source([ep.Episode("0", 3000, {"x": source})]) | ep.cache(codec=codec)).peek()["x"]
    for steps in ([0], [2999], [1, 2, 3, 145, 146, 147, 900, 2998], range(2900, 3000), range(3000)):
        assert np.array_equal(column[list(steps)], values[list(steps)])
    assert len(source.seen) == 3000


@pytest.mark.parametrize("codecs", [(None, None), ("jpeg", "jpeg"), (None, "zstd", None), ("zstd", "jpeg", "zstd")])
def test_a_cache_after_a_cache_does_not_wait_for_itself(tmp_path, monkeypatch, recwarn, codecs):
    monkeypatch.setattr(disk_cache, "_PATIENCE", 0.01)
    cached = episodes = write_npz(tmp_path, 5, side=8) | ep.read_npz()
    for codec in codecs:
        cached = ep.merge([cached]) | ep.cache(["image"], codec=codec)
    once = episodes | ep.cache(codec="jpeg" if "jpeg" in codecs else None)
    assert np.array_equal(cached.peek()["image"][:], once.peek()["image"][:]) and not recwarn


def write_log(folder, *shades):
    folder.mkdir(exist_ok=True)
    for number, shade in enumerate(shades):
        Image.new("RGB", (8, 8), (shade,) * 3).save(folder / f"{number}.png")
    (folder / "log.csv").write_text("frame\n" + "".join(f"{number}.png\n" for number in range(len(shades))))


@pytest.mark.parametrize("between", [[], [ep.conform({"frame": (4, 4, 3)})]], ids=["directly", "conformed"])
def test_a_picture_that_is_replaced_lost_or_put_back_is_noticed(tmp_path, monkeypatch, between):
    def frames():
        pipe = ep.list_files(tmp_path, "*.csv") | ep.read_table() | ep.load_pictures(["frame"])
        for stage in between:
            pipe |= stage
        return pickle.loads(pickle.dumps((pipe | ep.cache(["frame"])).peek()["frame"]))

    write_log(tmp_path, 10, 20, 30)
    assert frames()[:, 0, 0, 0].tolist() == [10, 20, 30]
    column, read = frames(), count_bytes(monkeypatch)
    assert column[2, 0, 0, 0] == 30 and sum(read) <= (tmp_path / "log.csv").stat().st_size
    (tmp_path / "2.png").unlink()
    assert frames()[1, 0, 0, 0] == 20
    with pytest.raises(ep.DataError, match=r"2\.png"):
        frames()[2]
    Image.new("RGB", (8, 8), (99,) * 3).save(tmp_path / "2.png")
    assert frames()[:, 0, 0, 0].tolist() == [10, 20, 99]


def test_a_picture_that_is_replaced_on_a_store_is_noticed(s3, tmp_path):
    write_log(tmp_path, *range(4))
    url = s3.publish(tmp_path)
    for shade in (3, 99):
        Image.new("RGB", (8, 8), (shade,) * 3).save(tmp_path / "3.png")
        s3.replace(url, tmp_path / "3.png")
        pictures = s3.files(url, "*.csv") | ep.read_table() | ep.load_pictures(["frame"]) | ep.cache(["frame"])
        assert pictures.peek()["frame"][:, 0, 0, 0].tolist() == [0, 1, 2, shade]


def test_a_step_of_calvin_that_is_rewritten_in_place_is_noticed(tmp_path):
    write_calvin(tmp_path, [4])
    step = sorted(tmp_path.glob("episode_*.npz"))[-2]
    before = (ep.open_dataset(tmp_path) | ep.cache()).peek()["actions"][:]
    with np.load(step) as stored:
        arrays = dict(stored)
    np.savez(step, **arrays | {"actions": np.full_like(arrays["actions"], 7)})
    after = (ep.open_dataset(tmp_path) | ep.cache()).peek()["actions"][:]
    assert (after == 7).all(1).sum() == (after != before).any(1).sum() == 1


def test_lerobot_notices_its_tasks_and_a_data_file_that_the_metadata_does_not_name(tmp_path):
    write_lerobot(tmp_path, [3, 2])
    rows = pq.read_table(named := tmp_path / "data/chunk-000/file-000.parquet")
    pq.write_table(rows[:3], named)
    for value in (1.0, 2.0):
        moved = rows[3:].set_column(rows.column_names.index("action"), "action", [[[value]] * 2])
        pq.write_table(moved, named.with_name("file-001.parquet"))
        assert list(ep.open_dataset(tmp_path) | ep.cache(["action"]))[1]["action"][:].tolist() == [[value]] * 2
    before = ep.open_dataset(tmp_path).peek()["task"]._key_
    pq.write_table(pa.table({"task_index": [0, 1], "task": ["up", "down"]}), tmp_path / "meta/tasks.parquet")
    assert ep.open_dataset(tmp_path).peek()["task"]._key_ != before


def test_members_of_an_archive_with_one_name_are_told_apart(tmp_path):
    archive = write_npz(tmp_path, 3).peek()
    first, second = (ep.extending.Part.of(archive, "x.npy", start, 8) for start in (0, 8))
    first.remember("length", b"4")
    assert (first.recall("length"), second.recall("length")) == (b"4", None)


def test_what_an_older_edition_worked_out_is_not_served(tmp_path, monkeypatch):
    file, cache = write_npz(tmp_path, 3).peek(), disk_cache.disk_cache()
    with monkeypatch.context() as release:
        release.setattr(disk_cache, "_EDITIONS", {})
        file.remember("length", b"4")
        column, download = cache.path("columns", "x"), cache.path("blocks", "x")
    assert file.recall("length") is None
    assert cache.path("columns", "x") != column and cache.path("blocks", "x") == download
