"""`cache(codec=)`, and `run()` filling it."""

import errno
import os
import shutil
from contextlib import ExitStack

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.reading import on_disk
from episodepipes.storage import disk_cache
from episodepipes.storage.locks import lock
from support import Counted, count_bytes, run_script
from videos import decoded, write_video

FRAME = 48 * 64 * 3


@pytest.fixture
def videos(tmp_path, monkeypatch):
    monkeypatch.setattr(on_disk, "_PIECE", 10 * FRAME)
    for number in range(3):
        write_video(tmp_path / f"videos/{number}.mp4", 35, first=40 * number)
    return ep.open_dataset(tmp_path / "videos")


def entries(cache_folder):
    return [path for path in cache_folder.glob("*/columns/*/*") if not path.suffix]


def epoch(episodes):
    steps = episodes | ep.segment(None) | ep.shuffle(seed=1) | ep.batch(8) | ep.collate(["image"])
    return np.concatenate([batch["image"] for batch in steps])


def in_memory(pictures):
    return ep.source([ep.Episode("0", len(pictures), {"image": Counted(pictures)})])


@pytest.mark.parametrize("shape", [(48, 64, 3), (3, 24, 24)])
@pytest.mark.parametrize("codec", [None, "zstd", "jpeg"])
def test_every_epoch_gives_the_same_pixels(videos, monkeypatch, codec, shape):
    fitted = videos | ep.conform({"image": shape})
    exact, first, second = (epoch(fitted | stage) for stage in (ep.select(["image"]), *[ep.cache(codec=codec)] * 2))
    assert np.array_equal(first, second) and np.array_equal(first, exact) == (codec != "jpeg")
    assert np.abs(first.astype(int) - exact).mean() < 12
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "0")
    monkeypatch.setenv("EPISODEPIPES_CACHE", "/dev/null/none")
    assert np.array_equal(epoch(fitted | ep.cache(codec=codec)), first)


def test_a_quality_is_not_served_the_pixels_of_another(videos):
    exact = epoch(videos).astype(int)
    errors = [np.abs(epoch(videos | ep.cache(codec="jpeg", quality=q)) - exact).mean() for q in (10, 95)]
    assert errors[0] > errors[1] > 0 and np.array_equal(epoch(videos | ep.cache()), exact)


@pytest.mark.parametrize(("shape", "dtype"), [((9, 8, 1), "uint16"), ((9, 8, 4), "uint8"), ((9, 8, 3), "float32")])
def test_jpeg_changes_only_rgb_pictures(shape, dtype):
    values = np.random.default_rng(0).integers(0, 2**16, (5, *shape)).astype(dtype)
    column = (in_memory(values) | ep.cache(codec="jpeg")).peek()["image"]
    assert np.array_equal(column[:], values) and np.array_equal(column[:], values)


@pytest.mark.parametrize("codec", [None, "zstd", "jpeg"])
def test_run_fills_it_and_training_reads_no_file(videos, tmp_path, monkeypatch, cache_folder, capsys, codec):
    cached = videos | ep.cache(codec=codec)
    report = cached.run(progress=True)
    assert len(report.written) == 3 and len(entries(cache_folder)) == 12
    shown = capsys.readouterr().err
    said = float(shown.split("Caching about ")[1].split("kB")[0]) * 1000
    assert "105/105" in shown and said == pytest.approx(sum(p.stat().st_size for p in entries(cache_folder)), rel=0.2)
    assert len(cached.run().skipped) == 3
    opened, read = ep.source(list(cached)), count_bytes(monkeypatch)
    assert len(epoch(opened)) == 105 and not read


def test_run_decodes_each_step_once_and_in_order(monkeypatch):
    monkeypatch.setattr(on_disk, "_PIECE", 80)
    episodes = in_memory(np.arange(100))
    (episodes | ep.cache()).run()
    assert episodes.peek()["image"].seen == list(range(100))


def test_a_cache_too_small_says_so_before_it_starts(videos, monkeypatch, cache_folder):
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "5e5")
    with pytest.raises(ep.StorageError, match="would take about 968kB, and its bound is 500kB"):
        (videos | ep.cache()).run()
    assert not entries(cache_folder)
    assert len((videos | ep.cache(codec="jpeg", quality=50)).run().written) == 3


@pytest.mark.parametrize("fault", ["full before", "full meanwhile", "no folder"])
def test_a_disk_that_cannot_take_the_cache_says_what_to_do(monkeypatch, fault):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full before":
        usage = shutil.disk_usage(".")._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    elif fault == "full meanwhile":
        monkeypatch.setattr(os, "fsync", full)
    else:
        monkeypatch.setenv("EPISODEPIPES_CACHE", "/dev/null/none")
    with pytest.raises(ep.StorageError, match=r"[Ss]et EPISODEPIPES_CACHE\b"):
        (in_memory(np.arange(100)) | ep.cache()).run()


def test_what_another_rank_is_at_is_left_for_last(videos, monkeypatch):
    cached = videos | ep.take(2) | ep.cache()
    first, order, real = cached.peek()["image"], [], on_disk.OnDisk._decode_piece
    cached.run()
    for column in (episode["image"] for episode in cached):
        for piece in column.pieces():
            os.unlink(column._entry(piece).path)
    with ExitStack() as other_rank:
        other_rank.enter_context(lock(f"{first._entry(range(10)).path}.lck"))

        def stored(self, piece):
            order.append(self._key_ == first._key_)
            if len(order) == 4:
                other_rank.close()
            return real(self, piece)

        monkeypatch.setattr(on_disk.OnDisk, "_decode_piece", stored)
        cached.run()
    assert order == [False] * 4 + [True] * 4


def test_a_kill_loses_only_the_piece_under_way(videos, tmp_path, cache_folder):
    script = f"""
        import os, episodepipes as ep
        from episodepipes.reading import on_disk
        on_disk._PIECE, renamed, real = {10 * FRAME}, [], os.replace
        os.replace = lambda a, b: os._exit(0) if len(renamed) == 2 else renamed.append(real(a, b))
        (ep.open_dataset("videos") | ep.take(1) | ep.cache(codec="zstd")).run()
    """
    run_script(tmp_path, script)
    kept = {path: path.stat().st_ino for path in entries(cache_folder)}
    cached = videos | ep.take(1) | ep.cache(codec="zstd")
    assert len(kept) == 2 and cached.run().written and len(entries(cache_folder)) == 4
    assert all(path.stat().st_ino == inode for path, inode in kept.items())
    assert np.array_equal(cached.peek()["image"][:], decoded(tmp_path / "videos/0.mp4"))


@pytest.mark.parametrize("codec", ["zstd", "jpeg"])
def test_a_cut_entry_is_made_again(videos, cache_folder, codec):
    expected = epoch(videos | ep.cache(codec=codec))
    for number, path in enumerate(entries(cache_folder)):
        path.write_bytes(path.read_bytes()[: (3, 40, 500, -200)[number % 4]])
    assert np.array_equal(epoch(videos | ep.cache(codec=codec)), expected)


def test_a_damaged_episode_is_reported_and_the_others_are_stored():
    class Damaged(Counted):
        def read(self, steps, out):
            raise ep.DataError("torn")

    columns = Damaged(np.arange(5)), Counted(np.arange(5))
    episodes = ep.source([ep.Episode(str(number), 5, {"x": column}) for number, column in enumerate(columns)])
    with pytest.raises(ep.JobError, match="torn") as raised:
        (episodes | ep.cache()).run()
    assert len(raised.value.report.failed) == len(raised.value.report.written) == 1


def test_wrong_settings_are_refused():
    with pytest.raises(ValueError, match="codec"):
        ep.cache(codec="png")
    with pytest.raises(ValueError, match="quality"):
        ep.cache(codec="jpeg", quality=101)


def test_a_piece_that_is_left_to_a_stuck_neighbour_is_reported_as_busy(videos, cache_folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_PATIENCE", 0.1)
    cached = videos | ep.cache()
    cached.run()
    stuck, *others = entries(cache_folder)
    for path in (stuck, *others):
        path.unlink()
    with lock(f"{stuck}.lck"), pytest.warns(ep.DataWarning, match="not finished"):
        report = cached.run()
    assert (len(report.written), len(report.busy)) == (2, 1) and sorted(entries(cache_folder)) == sorted(others)
    assert len(cached.run().written) == 1
