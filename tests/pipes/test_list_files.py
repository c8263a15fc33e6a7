import fsspec
import numpy as np
import pytest

import episodepipes as ep
from support import plain, write_npz


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def ids(*arguments, **options):
    return [file.id for file in ep.list_files(*arguments, **options)]


def test_order_and_patterns(tmp_path):
    touch(tmp_path, "10.npz", "2.npz", "2.npz.lck", "b10/1.npz", "b9/1.npz", "b9/c/1.npz")
    assert ids(tmp_path, "**/*.npz") == ["2.npz", "10.npz", "b9/1.npz", "b9/c/1.npz", "b10/1.npz"]
    assert ids(tmp_path, "*/*.npz") == ["b9/1.npz", "b10/1.npz"]
    assert ids(f"file://{tmp_path}/", "*.npz", sort_key=str) == ["10.npz", "2.npz"]
    assert ids(tmp_path / "2.npz") == ["2.npz"]


def test_hidden_files_must_be_asked_for(tmp_path):
    touch(tmp_path, ".data/1.npz", ".data/._1.npz", ".data/.ipynb_checkpoints/1.npz")
    assert ids(tmp_path / ".data", "**/*.npz") == ["1.npz"] and ids(tmp_path, ".data/*.npz") == [".data/1.npz"]


@pytest.mark.parametrize("name", ["run[1]", "a b é", "x::y", "50%", "{step}", "a*"])
def test_the_folder_is_taken_literally(tmp_path, name):
    write_npz(tmp_path / "run1", 9)
    assert [len(episode) for episode in write_npz(tmp_path / name, 3) | ep.read_npz()] == [3]


def test_linked_folders_are_entered_but_not_in_circles(tmp_path):
    touch(tmp_path, "elsewhere/1.npz", "data/2.npz")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/again").symlink_to(tmp_path / "data")
    assert ids(tmp_path / "data") == ["2.npz", "more/1.npz"]


def test_a_broken_link_is_an_error(tmp_path):
    (tmp_path / "1.npz").symlink_to(tmp_path / "gone")
    with pytest.raises(ep.StorageError, match=r"1\.npz: cannot be read: no such file"):
        ids(tmp_path)


def test_no_match_says_what_is_there(tmp_path):
    touch(tmp_path, "a.NPZ", "deeper/b.npz")
    with pytest.raises(ep.StorageError, match=rf'{tmp_path}: no file matches "\*.npz"; it holds "a.NPZ".*subfolders'):
        ids(tmp_path, "*.npz")
    with pytest.raises(ep.StorageError, match="absent: cannot be read: no such file or folder"):
        ids(tmp_path / "absent")


def test_a_local_file_is_a_path(tmp_path):
    assert np.load(write_npz(tmp_path, 2).peek())["x"].tolist() == [0, 1]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_another_file_system_gives_the_same_batches(tmp_path, save, workers):
    local = write_npz(tmp_path / "data", 30, 40, side=64, save=save)
    url = f"memory://{tmp_path.name}/data"
    fsspec.filesystem("memory").put(str(tmp_path / "data"), url, recursive=True)
    stages = ep.read_npz() | ep.segment(7) | ep.batch(4)
    remote = ep.list_files(url, "*.npz") | stages | ep.collate(**workers)
    for got, wanted in zip(remote, local | stages | ep.collate(), strict=True):
        assert got["image"].equal(wanted["image"]) and plain(got["x"]) == plain(wanted["x"])
    assert len(next(iter(ep.source([f"{url}/1.npz"]) | ep.read_npz()))) == 40
    assert (local | stages).state_dict() == remote.state_dict() | {"epoch": 0}


def test_storage_options_reach_the_driver(tmp_path):
    import shutil

    write_npz(tmp_path / "data", 3)
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path)
    episode = (ep.list_files("zip://data", storage_options={"fo": archive}) | ep.read_npz()).peek()
    assert (episode.id, episode["x"][:].tolist()) == ("0.npz", [0, 1, 2])


def test_a_remote_file_that_is_replaced_is_an_error_unless_the_array_is_the_same(tmp_path):
    def upload(**members):
        with fsspec.open(f"memory://{tmp_path.name}/0.npz", "wb") as file:
            np.savez(file, **members)

    upload(x=np.arange(100_000))
    episode = (ep.list_files(f"memory://{tmp_path.name}") | ep.read_npz()).peek()
    upload(y=np.zeros(100_000), x=np.arange(100_000))
    assert episode["x"][:4].tolist() == [0, 1, 2, 3]  # the same array, at another place
    upload(x=np.arange(100_000) + 1)
    with pytest.raises(ep.StorageError, match="changed after it was listed"):
        episode["x"][:4]
