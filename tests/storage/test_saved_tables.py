"""The saved table: its file, who makes it, and when it serves."""

import json
import multiprocessing
import os
import pickle
import signal
import time

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.base.names import digest, natural
from episodepipes.extending import ChangedError, Texts
from episodepipes.formats.npz.format import Npz
from episodepipes.storage import index
from episodepipes.storage.saved_table import map_table, pack_table
from episodepipes.testing import made_formats, made_robots
from support import contents, resources

FILES = 20


def save(path, number, length=None, **more):
    length = length or 3 + number % 4
    np.savez(path, action=np.full(length, number, "f4"), **{"is_first": np.arange(length) == 0} | more)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("episodepipes.chain.indexing._LEAST_FILES", 4)
    monkeypatch.setattr("episodepipes.chain.file_rows._LEAST_IN_PART", 4)
    (folder := tmp_path / "data").mkdir()
    for number in range(FILES):
        save(folder / f"{number}.npz", number)
    return folder


@pytest.fixture
def opens(tmp_path, monkeypatch):
    """Gives the files that were opened as episodes since it was last called, in any process, with the processes."""
    log, plain = tmp_path / "log", Npz.open

    def logged(self, file):
        with log.open("a") as stream:
            stream.write(f"{file.name} {os.getpid()}\n")
        time.sleep(take.pause)
        return plain(self, file)

    def take():
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        take.processes = {line.split()[1] for line in lines}
        return [line.split()[0] for line in lines]

    take.pause = 0
    monkeypatch.setattr(Npz, "open", logged)
    return take


def windows(folder, **options):
    return ep.open_dataset(folder, **options) | ep.segment(2) | ep.shuffle()


def rows(pipe):
    return [(one.episode.id, one.episode.number, one.start, one["action"].tolist()) for one in pipe]


def unindexed(monkeypatch, make):
    with monkeypatch.context() as patched:
        patched.setattr("episodepipes.chain.indexing._LEAST_FILES", 10**9)
        return make()


@pytest.mark.parametrize("count", [3, 30_000], ids=["read", "mapped"])
def test_a_table_comes_back_holds_no_descriptor_and_outlives_its_file(tmp_path, count):
    names = ["", "é\udc80", "a\0b"]
    table = {"n": np.arange(2 * count).reshape(-1, 2).T, "t": np.ones(3), "none": np.empty((0, 2), np.int64)}
    (path := tmp_path / "table").write_bytes(b"".join(pack_table(table | {"names": Texts.of(names)})))
    before = resources(["file"])
    with path.open("rb") as file:
        found = map_table(file)
    path.unlink()
    assert resources(["file"]) == before and not found["n"].flags.writeable
    for copy in (found, pickle.loads(pickle.dumps(found))):
        assert all(np.array_equal(copy[name], table[name]) for name in table) and list(copy["names"]) == names
    assert digest(found["names"]) == digest(names)


def test_no_damaged_byte_and_no_other_version_is_served(tmp_path):
    sound = b"".join(pack_table({"n": np.arange(3), "names": Texts.of(["ab"])}))
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    for data in [*flipped, sound[:-1], sound[:5], b"", sound.replace(b'pipes": "1"', b'pipes": "2"')]:
        (tmp_path / "table").write_bytes(data)
        with (tmp_path / "table").open("rb") as file:
            assert map_table(file) is None


def test_the_file_is_laid_out_as_safetensors():
    data = b"".join(pack_table({"names": Texts.of(["ab"]), "n": np.array([5, 6])}))
    header = json.loads(data[8 : (start := 8 + int.from_bytes(data[:8], "little"))])
    assert header["n"] == {"dtype": "I64", "shape": [2], "data_offsets": [16, 32]}
    assert np.frombuffer(data[start:][16:32], "<i8").tolist() == [5, 6]


def test_a_large_table_is_kept_and_one_that_does_not_fit_is_warned_of(folder, monkeypatch):
    file, table = ep.list_files(folder).peek(), {"n": np.arange(2**21)}
    file.index("large", lambda: table)
    assert file.index("large", dict)["n"][-1] == 2**21 - 1
    monkeypatch.setenv("EPISODEPIPES_CACHE_BYTES", "1e6")
    with pytest.warns(ep.DataWarning, match="indexed again for each run"):
        assert file.index("other", lambda: table) is table


def test_with_no_cache_to_write_to_only_noticeable_work_is_warned_of(folder, monkeypatch):
    file, table = ep.list_files(folder).peek(), {"n": np.arange(2)}
    monkeypatch.setenv("EPISODEPIPES_CACHE", str(folder / "0.npz"))
    monkeypatch.setattr(index, "_lost", 0.0)
    assert file.index("quick", lambda: table) is table
    index.keep("first", table, cost=2)
    with pytest.warns(ep.DataWarning, match="cannot be written"):
        index.keep("second", table, cost=2)


def test_natural_order():
    names = ["", "0", "00", "1", "1.a", "01a", "1a", "1a2", "1a10", "2", "10", "a", "a1", "a.", "a.1", "ab"]
    assert sorted(set(names), key=natural) == names


@pytest.mark.parametrize("stage", [None, ep.select(["action"]), ep.split(0.3, part="train"), ep.shuffle()], ids=str)
@pytest.mark.parametrize("max_errors", [0, 1])
def test_a_second_run_opens_only_what_it_reads(folder, opens, monkeypatch, stage, max_errors):
    def make():
        episodes = ep.open_dataset(folder, max_errors=max_errors)
        return (episodes if stage is None else episodes | stage) | ep.segment(2) | ep.shuffle()

    expected = unindexed(monkeypatch, lambda: (rows(make()), make().state_dict()))
    opens()
    assert len(make()) == len(expected[0]) and len(opens()) == FILES
    assert (make() | ep.batch(2) | ep.collate(["action"], workers=0)).peek() and len(opens()) <= 3
    assert (rows(make()), make().state_dict()) == expected


def test_files_on_a_store_and_chosen_files_have_a_table_too(folder, opens, http, monkeypatch):
    url = http.publish(folder)

    def make():
        return ep.list_files(url) | ep.filter(lambda file: file.number % 3) | ep.read_npz() | ep.segment(2)

    expected = unindexed(monkeypatch, lambda: rows(make()))
    assert rows(make()) == expected and opens()
    assert len(make()) == len(expected) and not opens()
    assert rows(make()) == expected


def replace_keeping_size_and_time(folder):
    status = (folder / "5.npz").stat()
    save(folder / "new", 77, 4)
    os.utime(folder / "new.npz", ns=(status.st_atime_ns, status.st_mtime_ns))
    (folder / "new.npz").replace(folder / "5.npz")


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: save(folder / "5.npz", 5, 30),
        lambda folder: save(folder / "5b.npz", 50),
        lambda folder: (folder / "5.npz").unlink(),
        lambda folder: (folder / "5.npz").rename(folder / "5b.npz"),
        replace_keeping_size_and_time,
    ],
)
def test_a_change_is_noticed_and_costs_only_its_part(folder, opens, monkeypatch, change):
    before = rows(windows(folder))
    change(folder)
    expected = unindexed(monkeypatch, lambda: rows(windows(folder)))
    opens()
    len(pipe := windows(folder))
    assert len(opens()) < FILES
    assert rows(pipe) == expected != before


def test_other_arguments_and_a_damaged_entry_are_noticed(folder, opens, cache_folder):
    expected = rows(windows(folder))
    assert list(windows(folder, keys=["action"]).peek().episode) == ["action"]
    for path in cache_folder.glob("1/index/*/*"):
        path.write_bytes(path.read_bytes()[:-3] + b"\1\1\1")
    opens()
    len(pipe := windows(folder))
    assert len(opens()) == FILES
    assert rows(pipe) == expected


def test_a_file_of_several_episodes_is_refused_though_it_was_indexed_without_that_check(folder):
    save(folder / "7.npz", 7, 6, is_first=np.arange(6) % 3 == 0)
    assert len(windows(folder, layout="npz"))
    for max_errors in (0, 0, 5):
        with pytest.raises(ep.DataError, match=r"7\.npz: holds several episodes"):
            len(windows(folder, max_errors=max_errors))


def test_damaged_files_are_reported_in_every_run(folder, monkeypatch):
    for name in ("3.npz", "17.npz"):
        (folder / name).write_bytes(b"PK")

    def run():
        with pytest.warns(ep.DataWarning) as caught:
            found = rows(pipe := windows(folder, max_errors=2)), pipe.state_dict()
        return found, {str(warning.message) for warning in caught}

    assert unindexed(monkeypatch, run) == run() == run()
    with pytest.raises(ep.DataError, match=r"More than max_errors=1.*17\.npz"):
        len(windows(folder, max_errors=1))
    with pytest.raises(ep.DataError, match=r"/3\.npz: the npz is cut short"):
        len(windows(folder))


@pytest.mark.parametrize("base", [ep.Format, Npz])
def test_a_users_format_is_asked_in_every_run(folder, base):
    class Own(base):
        def open(self, file):
            return ep.Episode.from_arrays({"action": np.zeros(length)})

    for length in (2, 4):
        assert len(ep.list_files(folder) | ep.read(Own()) | ep.segment(2)) == FILES * length // 2


def test_a_file_that_is_replaced_during_a_run_serves_only_if_it_gained_keys(folder):
    len(windows(folder))
    len(pipe := ep.open_dataset(folder) | ep.segment(2))
    save(folder / "0.npz", 0, extra=np.ones(3))
    assert contents(pipe.peek().episode) == {"action": [0, 0, 0], "is_first": [True, False, False]}
    save(folder / "1.npz", 77, 4)
    with pytest.raises(ChangedError, match=r"1\.npz"):
        rows(pipe)


def test_workers_open_the_files_that_they_read(folder, workers):
    len(windows(folder))
    batches = list(windows(folder) | ep.batch(4) | ep.collate(["action"], **workers))
    assert batches and all(batch["action"][:, 0].long().equal(batch["segment_id"][:, 0]) for batch in batches)


def in_processes(count, function):
    ranks = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * count


def test_ranks_and_their_helpers_open_each_file_once_among_them(folder, opens, monkeypatch):
    opens.pause, before = 0.02, resources(["process"])
    in_processes(2, lambda: len(windows(folder)))
    names = opens()
    assert len(names) == len(set(names)) == FILES and len(opens.processes) == 2
    monkeypatch.setattr("episodepipes.chain.together._ALONE", 0)
    monkeypatch.setattr("episodepipes.chain.together.cpu_share", lambda: 3)
    assert len(windows(folder, keys=["action"]))
    names = opens()
    assert len(names) == len(set(names)) == FILES and len(opens.processes) > 1
    assert resources(["process"]) <= before


@pytest.mark.parametrize("suspended", [False, True])
def test_a_slow_maker_is_waited_for_and_a_suspended_one_is_not(monkeypatch, suspended):
    monkeypatch.setattr(index, "_HEARTBEAT", 0.01)
    monkeypatch.setattr(index, "_PATIENCE", 0.3)
    started = multiprocessing.Event()

    def slowly():
        started.set()
        if suspended:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.8)
        return {"by": np.array([1])}

    other = multiprocessing.get_context("fork").Process(target=index.recall_or_make, args=("key", slowly))
    other.start()
    try:
        started.wait()
        assert index.recall_or_make("key", lambda: {"by": np.array([2])})["by"] == (2 if suspended else 1)
    finally:
        other.kill()
        other.join()


@pytest.mark.parametrize(
    ("write", "name"),
    [(made_formats.write_rlds, ""), (made_formats.write_tar, "a.tar"), (made_robots.write_robomimic, "a.hdf5")],
)
def test_a_file_of_many_episodes_is_not_read_to_start_again(tmp_path, monkeypatch, write, name):
    write(tmp_path / name, [4, 6, 5])
    reader = {"": ep.read_rlds, "a.tar": ep.read_tar, "a.hdf5": lambda: ep.read_hdf5(episodes="data/demo_{episode}")}

    def make():
        return ep.list_files(tmp_path, name or "*.tfrecord*") | reader[name]()

    first = [(episode.id, episode.number, contents(episode)) for episode in make()]
    assert [(episode.id, episode.number, contents(episode)) for episode in make()] == first
    plain = ep.File.open

    def refuse_data(file):
        assert file.name.endswith(".json")
        return plain(file)

    monkeypatch.setattr(ep.File, "open", refuse_data)
    assert len(make() | ep.segment(1)) == 15
