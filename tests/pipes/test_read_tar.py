import gzip
import io
import pickle
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import episodepipes as ep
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
