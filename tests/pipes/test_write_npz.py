import contextlib
import fcntl
import multiprocessing
import os
import resource
import signal
import threading
import zipfile

import h5py
import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.formats.common import zips
from episodepipes.formats.npz import comparison
from episodepipes.recipes import genrl
from episodepipes.storage import locks
from support import arrays, contents, count_bytes, episodes, in_fork, opened, write_npz


def adding(function=np.negative):
    return ep.read_npz(length_from="x") | ep.derive("y", function, "x", overwrite=False) | ep.write_npz()


def job(folder, function=np.negative, **options):
    return (ep.list_files(folder, "*.npz") | ep.locked(adding(function), **options)).run()


def failing(work, *arguments, **options):
    with pytest.raises(ep.JobError) as raised:
        work(*arguments, **options)
    return raised.value.report


def counts(report):
    return [len(files) for files in (report.written, report.skipped, report.busy, report.failed)]


def stored_bytes(path):
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        return {
            e.filename: os.pread(file.fileno(), e.compress_size, zips.data_offset(file, e)) for e in archive.filelist
        }


def loaded(path):
    with np.load(path) as archive:
        return {key: value.tolist() for key, value in archive.items()}


def test_adding_a_column_leaves_all_else_as_it_was(tmp_path, workers):
    write_npz(tmp_path, 5, 9, side=32)
    with zipfile.ZipFile(path := tmp_path / "0.npz", "a") as archive:
        archive.writestr("notes é.txt", "kept", zipfile.ZIP_BZIP2)
    path.chmod(0o440)
    before = stored_bytes(path)
    assert counts(job(tmp_path, **workers)) == [2, 0, 0, 0]
    after = stored_bytes(path)
    assert list(after) == [*before, "y.npy"] and before.items() <= after.items()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None and archive.read("notes é.txt") == b"kept"
    assert np.load(path)["y"].tolist() == [0, -1, -2, -3, -4] and path.stat().st_mode & 0o777 == 0o440
    assert sorted(os.listdir(tmp_path)) == ["0.npz", "1.npz"]


def test_any_chain_can_be_locked(tmp_path):
    only_long = ep.read_npz() | ep.filter(lambda e: len(e) > 3) | ep.derive("y", np.negative, "x") | ep.write_npz()
    assert counts((write_npz(tmp_path, 3, 4) | ep.locked(only_long)).run()) == [1, 1, 0, 0]
    assert loaded(tmp_path / "1.npz")["y"][-1] == -1003


def test_a_finished_file_is_known_from_its_headers(tmp_path, monkeypatch):
    np.savez(tmp_path / "0.npz", x=np.arange(10**6))
    job(tmp_path)
    sizes, stamp = count_bytes(monkeypatch), (tmp_path / "0.npz").stat().st_mtime_ns
    assert counts(job(tmp_path, lambda x: 1 / 0)) == [0, 1, 0, 0]
    assert sum(sizes) < 10**4 and (tmp_path / "0.npz").stat().st_mtime_ns == stamp


def test_a_link_stays_a_link_and_unread_members_stay(tmp_path):
    write_npz(tmp_path / "real", 3)
    (tmp_path / "0.npz").symlink_to(tmp_path / "real/0.npz")
    (ep.list_files(tmp_path, "*.npz") | ep.read_npz(["x"]) | ep.derive("x", np.negative, "x") | ep.write_npz()).run()
    assert (tmp_path / "0.npz").is_symlink()
    assert loaded(tmp_path / "real/0.npz") == {"x": [0, -1, -2], "image": arrays(0, 3)["image"].tolist()}


def test_bad_files_and_results_are_reported_and_the_rest_go_on(tmp_path):
    write_npz(tmp_path, 3, 4, 5, 6)
    (tmp_path / "0.npz").write_bytes(b"PK broken")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(
        ep.JobError, match=r"(?s)1 written, 0 skipped, 0 busy, 3 failed.*damaged.*max_errors="
    ) as raised:
        job(tmp_path, lambda x: x[1:] if len(x) == 4 else x + 1 // (len(x) - 5))
    report = raised.value.report
    for file, cause in zip(report.failed, ["damaged", "where 4 rows are needed", "ZeroDivisionError"], strict=True):
        assert cause in str(report.errors[file]) and file in str(report.errors[file])
    assert [path.read_bytes() == data for path, data in sorted(before.items())] == [True, True, True, False]
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.filterwarnings("ignore:Skipped")
def test_failures_within_the_budget_are_only_reported(tmp_path):
    write_npz(tmp_path, 3, 4, 5)
    assert counts(failing(job, tmp_path, lambda x: x[:3], max_errors=1)) == [1, 0, 0, 2]
    with pytest.warns(ep.DataWarning, match="Skipped"):
        assert counts(job(tmp_path, lambda x: x[:3], max_errors=2)) == [0, 1, 0, 2]
    assert counts(genrl.add_embeddings(tmp_path, lambda x: x[:3], key="z", source="x", max_errors=2)) == [1, 0, 0, 2]


def test_a_job_waits_for_another_process_unless_it_is_told_not_to(tmp_path, monkeypatch):
    write_npz(tmp_path, 3)
    context = multiprocessing.get_context("fork")
    held, waited_for = context.Event(), context.Event()

    def hold():
        with locks.lock(f"{tmp_path}/0.npz.lck"):
            held.set()
            waited_for.wait(60)

    (holder := context.Process(target=hold)).start()
    assert held.wait(60)
    with pytest.warns(ep.DataWarning, match="not finished"):
        assert counts(job(tmp_path, wait=0)) == [0, 0, 1, 0]
    monkeypatch.setattr(locks, "check_stopping", waited_for.set)
    assert counts(job(tmp_path)) == [1, 0, 0, 0]
    holder.join()


def test_a_busy_file_is_tried_again_at_the_end(tmp_path):
    write_npz(tmp_path, 3, 4, 5)
    with open(tmp_path / "0.npz.lck", "w") as first, open(tmp_path / "1.npz.lck", "w") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        fcntl.flock(second, fcntl.LOCK_EX)
        with pytest.warns(ep.DataWarning, match="not finished"):  # this process has the lock, so none waits
            report = job(tmp_path, lambda x: fcntl.flock(first, fcntl.LOCK_UN) or x, workers=0)
    assert [list(map(os.path.basename, files)) for files in (report.written, report.busy)] == [
        ["2.npz", "0.npz"],
        ["1.npz"],
    ]


def test_reading_and_writing_overlap_with_an_encoder_that_takes_one_call_at_a_time(tmp_path, monkeypatch):
    write_npz(tmp_path, 3, 4, 5)
    read, inside, real = threading.Semaphore(0), [], zips.Member.whole
    monkeypatch.setattr(zips.Member, "whole", lambda *arguments: (real(*arguments), read.release())[0])

    def encoder(x):
        inside.append(x)
        if len(calls) == 0:
            assert all(read.acquire(timeout=20) for _ in range(3))  # all are read while the first is encoded
        calls.append(len(inside))
        return inside.pop()

    calls = []
    assert counts(genrl.add_embeddings(tmp_path, encoder, key="y", source="x")) == [3, 0, 0, 0] and calls == [1] * 3


@pytest.mark.parametrize(
    "moment", ["os.fsync", "os.chmod", "os.replace", "episodepipes.storage.atomic._sync", "encoding"]
)
def test_a_kill_leaves_the_old_or_the_new_and_the_next_run_finishes(tmp_path, moment):

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def killed():
        if moment != "encoding":
            pytest.MonkeyPatch().setattr(moment, die)
        job(tmp_path, die if moment == "encoding" else np.negative, workers=0)

    write_npz(tmp_path, 3, 4)
    old = loaded(tmp_path / "0.npz")
    (child := multiprocessing.get_context("fork").Process(target=killed)).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and len(os.listdir(tmp_path)) > 2
    new = {**old, "y": [0, -1, -2]}
    assert loaded(tmp_path / "0.npz") == (new if "_sync" in moment else old)
    assert counts(job(tmp_path))[2:] == [0, 0]
    assert loaded(tmp_path / "0.npz") == new and sorted(os.listdir(tmp_path)) == ["0.npz", "1.npz"]


def test_a_disk_that_takes_no_more_leaves_the_old_episode(tmp_path):
    write_npz(tmp_path, 300, side=32, save=np.savez)
    old = (tmp_path / "0.npz").read_bytes()

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2,) * 2)
        return str(failing(job, tmp_path))

    assert "0.npz: cannot be written: File too large" in in_fork(limited)
    assert (tmp_path / "0.npz").read_bytes() == old and os.listdir(tmp_path) == ["0.npz"]


def test_four_processes_encode_each_file_once(tmp_path):
    write_npz(tmp_path, *range(2, 26))

    def logged(x):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{len(x)}\n")
        return x

    children = [multiprocessing.get_context("fork").Process(target=job, args=(tmp_path, logged)) for _ in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(2, 26))
    assert len(os.listdir(tmp_path)) == 25 and not any(child.exitcode for child in children)


def test_a_file_that_another_program_changes_meanwhile_is_left_alone(tmp_path):
    write_npz(tmp_path, 3)
    report = failing(job, tmp_path, lambda x: np.savez(tmp_path / "0.npz", x=[7]) or x)
    assert "changed after it was opened" in str(report) and loaded(tmp_path / "0.npz") == {"x": [7]}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_reader_gets_the_old_episode_or_the_new_and_never_a_mixture(tmp_path, save):
    listed = write_npz(tmp_path, 100, side=64, save=save)
    old, unopened = (listed | ep.read_npz()).peek(), listed | ep.read_npz()
    longer = ep.read_npz() | ep.derive("x", lambda x: x + 0.5, "x") | ep.write_npz()
    assert in_fork(lambda: counts((listed | ep.locked(longer)).run())) == [1, 0, 0, 0]
    np.testing.assert_array_equal(old["image"][40:44], arrays(0, 100, 64)["image"][40:44])
    with pytest.raises(ep.StorageError, match="changed after it was listed"):
        old["x"][0]
    assert unopened.peek()["x"][0] == 0.5


@pytest.mark.parametrize("compress", [True, False])
def test_export(tmp_path, workers, compress):
    found = episodes(300, 0, 2) | ep.derive("text", lambda x: np.array([f"é{v}" for v in x], object), "x")
    export = found | ep.write_npz(tmp_path / "out [1]", compress=compress, **workers)
    assert counts(export.run()) == [3, 0, 0, 0] and counts(export.run()) == [0, 3, 0, 0]
    back = list(ep.list_files(tmp_path / "out [1]") | ep.read_npz())
    assert list(map(contents, back)) == list(map(contents, found)) and back[2].meta["task"] == "task 2"
    assert (back[0].file.size < 6000) == compress
    assert counts((found | ep.shard() | ep.write_npz(tmp_path / "out [1]", overwrite=True)).run()) == [3, 0, 0, 0]


def test_export_copies_npz_members_and_names_pieces(tmp_path):
    files = write_npz(tmp_path / "in", 6, side=32) | ep.read_npz()
    (files | ep.rename({"image": "obs/image"}) | ep.write_npz(tmp_path / "out")).run()
    assert stored_bytes(tmp_path / "out/0.npz")["obs/image.npy"] == stored_bytes(tmp_path / "in/0.npz")["image.npy"]
    pieces = files | ep.derive("end", lambda x: x % 3 == 2, "x") | ep.n_step(1, 1, offset=0, terminal="end", reward="x")
    (pieces | ep.write_npz(tmp_path / "pieces")).run()
    assert opened(tmp_path / "pieces/0-3.npz", ep.read_npz())["x"][:].tolist() == [3, 4, 5]
    with pytest.raises(ep.DataError, match="only some of its steps"):
        (pieces | ep.write_npz()).run()
    with pytest.raises(ep.DataError, match="only some of its steps"):
        (files | ep.subsample(2, offset=0, sum=[]) | ep.write_npz()).run()


def test_only_a_whole_episode_is_written_back(tmp_path):
    np.savez(tmp_path / "0.npz", obs=np.arange(5), action=np.arange(4), end=[0, 1, 0, 1], grid=np.eye(4))
    files, before = ep.list_files(tmp_path), (tmp_path / "0.npz").read_bytes()
    whole = files | ep.read_npz(length_from="action")
    for part in [
        whole | ep.map(lambda episode: episode[:2]),
        files | ep.read_npz(["obs"]) | ep.map(lambda episode: episode[:4]),
        files | ep.read_npz(["obs"]) | ep.map(lambda episode: episode[:4]) | ep.rename({"obs": "new"}),
        files | ep.read_npz(["grid"]) | ep.unstack(),
    ]:
        with pytest.raises(ep.DataError, match="only some of its steps"):
            (part | ep.write_npz()).run()
    assert (tmp_path / "0.npz").read_bytes() == before
    (whole | ep.derive("obs", np.negative, "obs") | ep.select("obs") | ep.write_npz()).run()
    assert loaded(tmp_path / "0.npz")["obs"] == [0, -1, -2, -3, -4]


@pytest.mark.parametrize(
    ("arrays", "meta", "cause"),
    [
        ({"y": [1, 2]}, 0, "has the keys"),
        ({"x": [1, 2, 3]}, 0, '2 rows of "x"'),
        ({"x": [[1], [2]]}, 0, 'in "x"'),
        ({"x": [1.0, 2.0]}, 0, 'in "x"'),
        ({"x": [1, 3]}, 0, 'in "x"'),
        ({"x": [1, 2]}, 1, 'in "seed"'),
    ],
)
def test_a_file_that_holds_something_else_is_not_passed_over(tmp_path, arrays, meta, cause):
    def export(arrays, seed, **options):
        episode = ep.Episode.from_arrays(arrays, id="walk", meta={"seed": seed})
        return counts((ep.source([episode]) | ep.write_npz(tmp_path, **options)).run())

    export({"x": [1, 2]}, 0)
    with pytest.raises(ep.DataError, match=rf"walk\.npz: is there already.*{cause}.*overwrite=True"):
        export(arrays, meta)
    assert export({"x": [7, 8]}, 9, compare=False) == [0, 1, 0, 0] and loaded(tmp_path / "walk.npz")["x"] == [1, 2]


def test_resuming_an_export_runs_a_dear_function_once_and_notices_another_or_a_changed_source(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS_AT_FIRST", 1e-9)
    monkeypatch.setattr(comparison, "_SECONDS_A_FILE", 0)

    def export(function):
        source = ep.list_files(tmp_path / "in") | ep.read_npz() | ep.derive("y", function, "x")
        return counts((source | ep.write_npz(tmp_path / "out")).run())

    write_npz(tmp_path / "in", 3, 4, 5)
    export(lambda x: np.float32(x) + 0.5)
    calls = []
    assert export(lambda x: calls.append(x) or np.float32(x) + 0.50001) == [0, 3, 0, 0]
    assert {len(x) for x in calls} == {3}
    with pytest.raises(ep.DataError, match='in "y"'):
        export(np.float32)
    np.savez(tmp_path / "in/2.npz", **arrays(7, 5))
    with pytest.raises(ep.DataError, match=r"out/2\.npz: is there already"):
        export(lambda x: np.float32(x) + 0.5)


def test_a_cheap_function_is_compared_in_every_file(tmp_path):
    def export(ceiling):
        made = [ep.Episode.from_arrays({"reward": [1, k]}, id=str(k)) for k in range(4)]
        clipped = ep.derive("clipped", lambda reward: np.minimum(reward, ceiling), "reward")
        return counts((ep.source(made) | clipped | ep.write_npz(tmp_path)).run())

    assert (export(9), export(3)) == ([4, 0, 0, 0], [0, 4, 0, 0])
    with pytest.raises(ep.DataError, match=r'3\.npz: is there already.*in "clipped"'):
        export(2)


def test_a_large_column_of_another_format_is_read_again_only_if_its_file_changed(tmp_path, monkeypatch):
    def export():
        return counts((ep.list_files(tmp_path, "*.pt") | ep.read_torch() | ep.write_npz(tmp_path / "out")).run())

    image = torch.ones((9, 512, 512), dtype=torch.uint8)
    torch.save({"image": image}, tmp_path / "0.pt")
    assert export() == [1, 0, 0, 0]
    with monkeypatch.context() as patch:
        patch.delattr(comparison, "read_values")
        assert export() == [0, 1, 0, 0]
    torch.save({"image": image}, tmp_path / "0.pt")
    assert export() == [0, 1, 0, 0]
    image[5, 7] = 2
    torch.save({"image": image}, tmp_path / "0.pt")
    with pytest.raises(ep.DataError, match='in "image"'):
        export()


def test_under_a_lock_two_episodes_of_one_name_and_any_error_fail_their_file(tmp_path):
    paths = [write_npz(tmp_path / name, 3).peek().url for name in "ab"]
    export = ep.read_npz() | ep.write_npz(tmp_path / "out")
    assert counts(failing((ep.source(paths) | ep.locked(export)).run)) == [1, 0, 0, 1]
    assert counts(failing((ep.source(paths) | ep.locked(ep.map(lambda _: 1 / 0))).run)) == [0, 0, 0, 2]


def test_what_cannot_be_exported(tmp_path):
    def export(*ids, **values):
        made = [ep.Episode.from_arrays({"x": [1], **values}, id=id) for id in ids]
        (ep.source(made) | ep.write_npz(tmp_path / "out")).run()

    for ids, values, cause in [
        (["a", "b", "a.npz"], {}, "would both be written"),
        (["a"], {"info": [{"a": 1}]}, '"info" holds Python objects'),
    ]:
        with pytest.raises(ep.DataError, match=cause):
            export(*ids, **values)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    with pytest.raises(ValueError, match="needs a folder"):
        (episodes(1) | ep.write_npz()).run()
    with pytest.raises(ep.StorageError, match="only a disk or S3"):
        ep.write_npz("memory://out")


def test_run(capsys):
    seen = []
    assert counts((ep.source(range(3)) | ep.map(seen.append)).run(progress=True)) == [0] * 4
    assert seen == [0, 1, 2] and "3/3" in capsys.readouterr().err
    with pytest.raises(TypeError, match="endless"):
        (ep.source([1]) | ep.repeat()).run()


@pytest.mark.parametrize("name", ["a.pt", "a.h5", "a.csv", "torch.npz"])
def test_a_file_of_another_format_is_never_written_back(tmp_path, name):
    path, reader = tmp_path / name, ep.read_torch()
    if name == "a.csv":
        path.write_text("x\n1\n2\n")
        reader = ep.read_table()
    elif name == "a.h5":
        with h5py.File(path, "w") as file:
            file["x"], reader = [1, 2], ep.read_hdf5()
    else:
        torch.save({"x": torch.tensor([1, 2])}, path)
    before = path.read_bytes()
    with pytest.raises(ep.DataError, match=r"not an npz file.*give write_npz a folder"):
        list(ep.source([path]) | reader | ep.derive("y", np.negative, "x") | ep.write_npz())
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("episode_id", "name"), [("./a", "a.npz"), ("a//b", "a/b.npz"), ("a/./b/", "a/b.npz")])
def test_an_id_is_normalised_as_a_path(tmp_path, episode_id, name):
    (ep.source([ep.Episode.from_arrays({"x": np.arange(3)}, id=episode_id)]) | ep.write_npz(tmp_path)).run()
    assert np.load(tmp_path / name)["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("episode_id", ["/a", "//a", "/", ".", "./../a"])
def test_an_id_stays_within_the_folder(tmp_path, episode_id):
    (ep.source([ep.Episode.from_arrays({"x": np.arange(3)}, id=episode_id)]) | ep.write_npz(tmp_path / "out")).run()
    assert len(list((tmp_path / "out").rglob("*.npz"))) == 1


@pytest.mark.parametrize("episode_id", ["a\tb", "x" * 242, "x" * 255 + "/y", "caf\udce9", "a.b c"])
def test_an_id_that_can_be_a_path_is_the_name(tmp_path, episode_id):
    (ep.source([ep.Episode.from_arrays({"x": [7]}, id=episode_id)]) | ep.write_npz(tmp_path)).run()
    assert np.load(tmp_path / f"{episode_id}.npz")["x"].tolist() == [7]


@pytest.mark.parametrize("episode_id", [".a", ".old/a"])
def test_an_id_never_makes_a_hidden_file(tmp_path, episode_id):
    (ep.source([ep.Episode.from_arrays({"x": [7]}, id=episode_id)]) | ep.write_npz(tmp_path)).run()
    assert ep.open_dataset(tmp_path).peek()["x"][:].tolist() == [7]


def test_two_ids_of_one_path_are_refused(tmp_path):
    episodes = [ep.Episode.from_arrays({"x": [7]}, id=id) for id in ("a//b", "a/b")]
    with pytest.raises(ep.DataError, match="would both be written"):
        (ep.source(episodes) | ep.write_npz(tmp_path)).run()
    assert not list(tmp_path.iterdir())


def test_names_units_and_poses_come_back_also_from_a_copy(tmp_path):
    said = {"names": list("xyzijkw"), "unit": "m", "poses": [ep.Pose(position=0, rotation=3, form="quat_xyzw")]}
    hand = ep.Episode.from_arrays({"hand": np.eye(7)[[6, 6]], "other": [1, 2]}, id="one")
    declared = ep.source([hand]) | ep.declare("hand", **said)
    (declared | ep.write_npz(tmp_path / "first")).run()
    (ep.open_dataset(tmp_path / "first") | ep.write_npz(tmp_path / "second")).run()
    (ep.open_dataset(tmp_path / "second") | ep.derive("more", np.negative, "other") | ep.write_npz()).run()
    assert ep.open_dataset(tmp_path / "second").peek().meaning("hand") == declared.peek().meaning("hand")
    assert list(np.load(tmp_path / "second/one.npz")) == ["hand", "other", "more"]


@pytest.mark.parametrize(
    ("comment", "cause"),
    [(b'{"episodepipes": 2}', "upgrade"), (b'{"episodepipes": 1, "names": [[]]}', "damaged"), (b"mine", None)],
)
def test_a_members_comment_is_a_note_only_if_it_says_so(tmp_path, comment, cause):
    np.savez(path := tmp_path / "one.npz", x=[1, 2])
    with zipfile.ZipFile(path, "a") as archive:
        archive.infolist()[0].comment, archive.comment = comment, b"so that it is written"
    with pytest.raises(ep.DataError, match=cause) if cause else contextlib.nullcontext():
        assert len(opened(path, ep.read_npz())) == 2
