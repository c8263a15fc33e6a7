import gc
import gzip
import io
import pickle
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import episodepipes as ep
from episodepipes.extending import Part
from episodepipes.testing import write_tar
from support import contents, count_bytes, plain

X = np.arange(6).reshape(3, 2)


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def png(value):
    return saved(lambda file: Image.new("RGB", (2, 2), (value,) * 3).save(file, "PNG"))


def packed(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return ep.open_dataset(path)


def test_it_gives_what_the_same_files_give_unpacked(tmp_path, monkeypatch):
    write_tar(tmp_path / "0.tar", [9, 30])
    with tarfile.open(tmp_path / "0.tar") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    for episode in ep.open_dataset(tmp_path / "0.tar"):
        name = episode.id.removeprefix("0.tar/")
        (tmp_path / "a.mp4").write_bytes(files[f"{name}.front.mp4"])
        assert np.array_equal(episode["front"][::-2], ep.open_dataset(tmp_path / "a.mp4").peek()["image"][::-2])
        assert np.array_equal(episode["action"][:], np.load(io.BytesIO(files[f"{name}.action.npy"])))
        assert episode.meta["txt"] == files[f"{name}.txt"].decode()
    read = count_bytes(monkeypatch)
    assert len(ep.open_dataset(tmp_path / "0.tar") | ep.segment(3)) == 13 and not sum(read)


def test_each_kind_of_member(tmp_path):
    members = {
        "action.npy": saved(lambda file: np.save(file, np.asfortranarray(X))),
        "goal.npy": saved(lambda file: np.save(file, np.arange(9))),
        "zipped.npy.gz": gzip.compress(saved(lambda file: np.save(file, X))),
        "npz": saved(lambda file: np.savez_compressed(file, state=np.arange(4))),
        "more.pyd": pickle.dumps({"a": X, "name": "n"}),
        "force.pth": saved(lambda file: torch.save(torch.from_numpy(X), file)),
        **{f"wrist_{n}.png": png(n) for n in (10, 8, 9)},
        "first.png": png(1),
        "json": b'{"id": 3}',
        "cls": b"7",
        "other.bin": b"\0",
    }
    named = {"__meta__/a.json": b"", "README": b""} | {f"run.1/a.{field}": data for field, data in members.items()}
    (episode,) = packed(tmp_path / "0.tar", named)
    assert (episode.id, len(episode)) == ("0.tar/run.1/a", 3)
    columns = contents(episode)
    assert np.array(columns.pop("wrist"))[:, 0, 0, 0].tolist() == [8, 9, 10] and columns.pop("state") == [0, 1, 2, 3]
    assert columns == dict.fromkeys(["action", "zipped", "more/a", "force"], X.tolist())
    meta = {"goal": list(range(9)), "more/name": "n", "json": {"id": 3}, "cls": 7, "other": b"\0"}
    assert plain(dict(episode.meta)) == meta | {"first": [[[1] * 3] * 2] * 2}
    assert list(ep.open_dataset(tmp_path, keys=["action", "state"]).peek()) == ["action", "state"]


def test_no_code_runs(tmp_path):
    with pytest.raises(ep.DataError, match=r"a.pyd: the pickle names builtins.print"):
        list(packed(tmp_path / "0.tar", {"a.pyd": pickle.dumps(print)}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, second: data[: second + 600], "cut short"),
        (lambda data, second: data[:second], "cut short"),
        (lambda data, second: data[:second] + b"?" + data[second + 1 :], "damaged"),
        (lambda data, second: gzip.compress(data), "compressed as a whole"),
        (lambda data, second: b"", "empty"),
    ],
)
def test_a_damaged_shard_is_refused_or_skipped(tmp_path, damage, message):
    for name in "01":
        write_tar(tmp_path / f"{name}.tar", [2, 3], size=16)
    with tarfile.open(path := tmp_path / "0.tar") as archive:
        second = archive.getmembers()[3].offset
    path.write_bytes(damage(path.read_bytes(), second))
    with pytest.raises(ep.DataError, match=f"0.tar.*{message}"):
        list(ep.open_dataset(tmp_path))
    with pytest.warns(ep.DataWarning, match=message):
        assert plain(ep.open_dataset(tmp_path, max_errors=1)) == ["1.tar/clip0", "1.tar/clip1"]


def npy(array):
    return saved(lambda file: np.save(file, array))


def test_members_that_lie_apart_are_one_sample(tmp_path):
    members = {f"{name}.{key}.npy": npy(X + at) for key in ("action", "state") for at, name in enumerate("ba")}
    episodes = packed(tmp_path / "0.tar", members)
    assert plain(episodes) == ["0.tar/b", "0.tar/a"]
    assert list(map(contents, episodes)) == [dict.fromkeys(["action", "state"], (X + at).tolist()) for at in (0, 1)]


@pytest.mark.parametrize(
    "oldest_first",
    [
        ["wrist_t-10", "wrist_t-1", "wrist_t0"],
        ["wrist_t-1", "wrist_t+0", "wrist_t+1"],
        ["wrist_-3", "wrist_-2", "wrist_-1"],
        ["wrist--1", "wrist-0", "wrist-1"],
        ["wrist-1", "wrist-2", "wrist-10"],
        ["wrist-t-00", "wrist-t-01", "wrist-t-02"],
        ["-1", "0", "1"],
    ],
)
def test_frames_come_oldest_first(tmp_path, oldest_first):
    members = {f"a.{oldest_first[time]}.png": png(time) for time in (1, 2, 0)}
    (column,) = packed(tmp_path / "0.tar", members).peek().columns.values()
    assert column[:][:, 0, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("{t:03}.cam{c}", "cam{c}"),
        ("{t}_cam{c}", "cam{c}"),
        ("{t:03}.image", "image"),
        ("step{t}_wrist", "step_wrist"),
        ("frame_{t:02}.d435_{c}", "frame.d435_{c}"),
        ("cam_{c}_{t}", "cam_{c}"),
    ],
)
def test_the_number_of_a_frame_may_be_anywhere_in_its_name(tmp_path, name, key):
    frames = {f"a.{name.format(t=t, c=c)}.png": png(t) for t in range(3) for c in range(4)}
    stills = {f"a.cam{c}_goal.png": png(9) for c in range(2)}
    episode = packed(tmp_path / "0.tar", {**frames, **stills, "a.action.npy": npy(np.zeros((3, 2)))}).peek()
    assert set(episode) == {"action", *(key.format(c=c) for c in range(4))} and len(episode.meta) == 2
    assert episode[key.format(c=1)][:][:, 0, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("names", "message"), [(["t-2", "t-1"], "minus or a separator"), (["1", "01"], "one number")])
def test_frames_of_no_clear_order_are_refused(tmp_path, names, message):
    members = {f"a.{name}.png": png(0) for name in names} | {"a.action.npy": npy(X)}
    with pytest.raises(ep.DataError, match=f"{message}.*keys="):
        packed(tmp_path / "0.tar", members).peek()
    assert len(ep.open_dataset(tmp_path, keys=["action"]).peek()) == 3


def test_a_sample_that_is_one_step_is_refused(tmp_path):
    with pytest.raises(ep.DataError, match=r'looks like one step.*length_from="action"'):
        packed(tmp_path / "0.tar", {"a.png": png(0), "a.action.npy": npy(np.zeros(7))}).peek()
    assert len(ep.open_dataset(tmp_path, length_from="action").peek()) == 7


@pytest.mark.parametrize("size", [2**33, 2**60, 2**80, -1024])
@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, tarfile.REGTYPE, b"?"])
def test_a_size_that_a_header_only_claims_is_damage(tmp_path, kind, size):
    header = tarfile.TarInfo("a.action.npy")
    header.type, header.size = kind, size
    (tmp_path / "0.tar").write_bytes(tarfile.TarInfo("a.txt").tobuf() + header.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with pytest.raises(ep.DataError, match="cut short or damaged"):
        list(ep.open_dataset(tmp_path))


def test_a_sample_holds_no_object_for_each_frame(tmp_path):
    members = {
        f"{name}.{cam}_{t}.png": png(t + add)
        for name, add in zip("ab", (0, 100), strict=True)
        for t in range(59, -1, -1)
        for cam in ("left", "top")
    }
    episodes = packed(tmp_path / "0.tar", {"b.txt": b"push", **members})
    before = sum(type(value) is Part for value in gc.get_objects())
    second, first = episodes
    assert sum(type(value) is Part for value in gc.get_objects()) - before < 20
    assert first["left"][:, 0, 0, 0].tolist() == list(range(60))
    second = pickle.loads(pickle.dumps(second))
    assert (second["top"][:, 0, 0, 0].tolist(), second.meta["txt"]) == (list(range(100, 160)), "push")
