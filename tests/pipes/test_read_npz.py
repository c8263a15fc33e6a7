import io
import multiprocessing
import os
import pickle
import zipfile

import numpy as np
import pytest
from fsspec import register_implementation
from fsspec.implementations.memory import MemoryFileSystem

import episodepipes as ep
from support import arrays, in_fork, plain, resources, write_npz

SAVES = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def opened(path, **options):
    return (ep.source([path]) | ep.read_npz(**options)).peek()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def archive(path, compression=zipfile.ZIP_STORED, **members):
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, data in members.items():
            file.writestr(f"{name}.npy", data)
    return path


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


@SAVES
def test_every_kind_of_array_reads_as_np_load_reads_it(tmp_path, save):
    rng = np.random.default_rng(0)
    big = rng.random((5, 200, 100))
    stored = {
        "half": rng.random(5).astype("f2"),
        "flags": rng.random((5, 2)) > 0.5,
        "u16": np.arange(5, dtype="u2"),
        "big": big,
        "fortran": np.asfortranarray(big),
        "swapped": big.astype(">f8"),
        "hollow": np.zeros((5, 0)),
        "text": np.array(list("abcdé")),
        "obs/größe": np.arange(5),
        "when": np.arange(5).astype("M8[s]"),
        "record": np.zeros(5, [(f"field_{n}", "f4") for n in range(40)]),
        "objects": np.array([{"k": n} for n in range(5)]),
    }
    save(tmp_path / "e.npz", **stored, seed=7, task="walk", info={"goal": np.ones(2), "by": None})
    episode = opened(tmp_path / "e.npz")
    assert list(episode) == list(stored) and len(episode) == 5
    for key, array in stored.items():
        for index in (slice(None), [0, 1, 4], slice(2, 4)):
            np.testing.assert_array_equal(episode[key][index], array[index])
    assert (episode.meta["seed"], episode.meta["task"]) == (7, "walk")
    assert plain(episode.meta["info"]) == {"goal": [1, 1], "by": None}


def test_an_archive_zipped_again_by_hand_reads_the_same(tmp_path):
    path = archive(tmp_path / "e.npz", zipfile.ZIP_DEFLATED, x=npy(np.arange(3)), **{"__MACOSX/._x": b"junk"})
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("README.txt", "notes")
        file.mkdir("folder")
        file.comment = b"a comment"
    assert list(opened(path)) == ["x"] and opened(path)["x"][:].tolist() == [0, 1, 2]


def test_a_name_in_the_code_page_of_old_zips(tmp_path):
    np.savez(path := tmp_path / "0.npz", **{"h?he": np.arange(3), "größe": np.arange(3)})
    path.write_bytes(path.read_bytes().replace(b"h?he", "höhe".encode("cp437")))
    episode = (ep.list_files(tmp_path, "*.npz") | ep.read_npz()).peek()
    assert list(episode) == list(np.load(path)) == ["höhe", "größe"] and episode["höhe"][2] == 2


def test_lengths(tmp_path):
    path = tmp_path / "17.npz"
    np.savez(path, image=np.arange(6), action=np.arange(5), goal=np.ones(3))
    with pytest.raises(
        ep.DataError, match=r'(?s)17.npz: "goal" has 3 steps but "image" has 6; pass length_from=.*meta='
    ):
        opened(path)
    with pytest.raises(ep.DataError, match='"action" has 5 steps but "image" has 6; pass length_from="action"'):
        opened(path, length_from="image")
    episode = opened(path, length_from="action")
    assert (len(episode), len(episode["image"]), episode.meta["goal"].shape) == (5, 6, (3,))
    assert list(opened(path, keys=["image"], meta=["goal"])) == ["image"]
    with pytest.raises(ep.DataError, match=r'17.npz: no key "obs"; it has "image", "action", "goal"'):
        opened(path, keys=["obs"])


def header_claiming(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(16)


DAMAGE = {
    "the file is empty": lambda path: path.write_bytes(b""),
    "holds no arrays": lambda path: np.savez(path),
    "holds nothing with a time axis": lambda path: np.savez(path, seed=1),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "not an npz archive": lambda path: path.write_text("<html>Not found</html>"),
    "single array from np.save": lambda path: path.write_bytes(npy(np.ones(3))),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    '"x": its zip header is damaged': lambda path: flip(path, 1),
    '"x": not an npy array': lambda path: archive(path, x=b"just some text here"),
    '"x": the npy header is damaged': lambda path: archive(path, x=npy(np.ones(2)).replace(b"shape", b"sh(pe")),
    '"x": its header claims 8,000,000,000,000 bytes, past the limit of 17,179,869,184': lambda path: archive(
        path, x=header_claiming((10**12,))
    ),
    '"x": its header claims 800 bytes, but it holds 16': lambda path: archive(path, x=header_claiming((100,))),
    '"x": it is damaged: it claims a shape of .2, True': lambda path: archive(path, x=header_claiming((2, True))),
    "compressed otherwise": lambda path: archive(path, zipfile.ZIP_LZMA, x=npy(np.ones(2))),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_named_with_the_cause(tmp_path, cause):
    files = write_npz(tmp_path, 3, 3)
    DAMAGE[cause](tmp_path / "1.npz")
    with pytest.raises(ep.DataError, match=f"^{tmp_path}/1.npz: .*{cause}"):
        list(files | ep.read_npz())


def test_the_size_limit_can_be_set(tmp_path):
    np.savez(tmp_path / "e.npz", x=np.zeros(100))
    assert len(opened(tmp_path / "e.npz", max_bytes=800)) == 100
    with pytest.raises(ep.DataError, match="past the limit of 799"):
        opened(tmp_path / "e.npz", max_bytes=799)


@SAVES
def test_no_flipped_byte_changes_the_data_silently(tmp_path, save):
    save(tmp_path / "good.npz", x=np.arange(9), y=np.ones((9, 2), "f2"))
    good = (tmp_path / "good.npz").read_bytes()
    for offset in range(len(good)):
        path = tmp_path / f"{offset}.npz"
        path.write_bytes(good)
        flip(path, offset)
        try:
            episode = opened(path)
            found = {key: episode[key][:].tolist() for key in episode}
        except ep.DataError as error:
            assert str(path) in str(error)
        else:
            assert found == {"x": list(range(9)), "y": [[1, 1]] * 9}, offset


def test_a_wrong_checksum(tmp_path):
    for name, rows in [("small", 100), ("large", 100_000)]:
        np.savez(tmp_path / f"{name}.npz", x=np.zeros(rows))
        flip(tmp_path / f"{name}.npz", 500)
    for name, options, index in [("small", {}, 0), ("large", {}, slice(None)), ("large", {"verify": True}, 0)]:
        with pytest.raises(ep.DataError, match=f'{name}.npz: "x": its checksum is wrong'):
            opened(tmp_path / f"{name}.npz", **options)["x"][index]


class Evil:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickled_member_runs_nothing(tmp_path):
    np.savez(tmp_path / "e.npz", x=np.zeros(2), info=Evil(tmp_path / "ran"))
    with pytest.raises(ep.DataError, match=r'e.npz: "info": the pickle names \w+.mkdir'):
        opened(tmp_path / "e.npz").meta["info"]
    assert os.listdir(tmp_path) == ["e.npz"]


class Metered(MemoryFileSystem):
    """Counts the bytes that are read, and fails on demand."""

    protocol = "metered"
    count, error = 0, None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("metered://"))

    def _open(self, path, mode="rb", **options):
        return MeteredFile(self.store[self._strip_protocol(path)].getvalue())


class MeteredFile(io.BytesIO):
    def read(self, size=-1):
        if Metered.error:
            raise Metered.error
        data = super().read(size)
        Metered.count += len(data)
        return data

    def readinto(self, buffer):
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@pytest.fixture
def metered(tmp_path, monkeypatch):
    register_implementation("metered", Metered, clobber=True)
    monkeypatch.setattr(Metered, "count", 0)
    write_npz(tmp_path, 1000, side=64, save=np.savez)
    MemoryFileSystem().pipe_file(f"/{tmp_path.name}/0.npz", (tmp_path / "0.npz").read_bytes())
    return ep.list_files(f"metered://{tmp_path.name}")


def test_sixteen_steps_of_a_long_uncompressed_file_cost_about_their_bytes(metered):
    windows = metered | ep.read_npz() | ep.segment(16) | ep.take(30, 31)
    assert len(windows) == 1 and Metered.count < 5_000
    batch = (windows | ep.batch(1) | ep.collate(["image"])).peek()
    np.testing.assert_array_equal(batch["image"][0], arrays(0, 1000, 64)["image"][480:496])
    assert 16 * 12_288 <= Metered.count < 16 * 12_288 + 5_000


def test_headers_are_read_once_even_if_files_are_shuffled(metered):
    pipe = metered | ep.shuffle() | ep.read_npz() | ep.segment(16)
    list(pipe)
    Metered.count = 0
    assert len(list(pipe)) == 63 and Metered.count == 0


def test_an_io_error_is_never_skipped(metered, monkeypatch):
    monkeypatch.setattr(Metered, "error", ConnectionResetError("dropped"))
    with pytest.raises(ep.StorageError, match=r"0\.npz: cannot be read.*dropped"):
        list(metered | ep.read_npz(max_errors=9))


@pytest.mark.parametrize("before", [ep.take(9), ep.shuffle_buffer(1)], ids=["index", "stream"])
def test_damaged_files_are_skipped_within_a_budget_and_reported(tmp_path, before):
    write_npz(tmp_path, 2, 2, 2)
    for name in ("0.npz", "2.npz"):
        (tmp_path / name).write_bytes(b"")
    files = ep.list_files(tmp_path) | before
    pipe = files | ep.read_npz(max_errors=2) | ep.segment(2)
    for _ in range(2):
        with pytest.warns(ep.DataWarning, match="Skipped .*npz: the file is empty"):
            assert plain(pipe) == [(1, 0)] and len(pipe.skipped) == 2


@pytest.mark.filterwarnings("ignore::episodepipes.DataWarning")
@pytest.mark.parametrize("before", [ep.take(9), ep.shuffle_buffer(1)], ids=["index", "stream"])
@pytest.mark.parametrize(
    ("budget", "message"), [(1, "More than max_errors=1 files"), (9, "None of the 2 files can be opened")]
)
def test_a_reader_that_always_fails_is_an_error_not_an_empty_epoch(tmp_path, before, budget, message):
    for name in ("0.npz", "1.npz"):
        (tmp_path / name).touch()
    with pytest.raises(ep.DataError, match=message):
        list(ep.list_files(tmp_path) | before | ep.read_npz(max_errors=budget))


@SAVES
def test_two_forked_children_read_different_members_at_once(tmp_path, save):
    episode = (write_npz(tmp_path, 300, side=32, save=save) | ep.read_npz()).peek()
    wanted, context = arrays(0, 300, 32), multiprocessing.get_context("fork")
    barrier = context.Barrier(2)

    def read(key):
        barrier.wait()
        assert all(np.array_equal(episode[key][step], wanted[key][step]) for step in range(300))

    children = [context.Process(target=read, args=(key,)) for key in wanted]
    with episode.file.open() as stream:
        stream.seek(1)
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert stream.tell() == 1  # a shared position shows here even if the children happened to take turns
    assert [child.exitcode for child in children] == [0, 0]
    assert in_fork(lambda: episode["x"][7]) == episode["x"][7] == 7


def test_an_episode_holds_no_handles_and_pickles_small(tmp_path):
    before = resources()
    episode = (write_npz(tmp_path, 300, side=32) | ep.read_npz()).peek()
    assert episode["image"][:].shape == (300, 32, 32, 3) and resources() <= before
    assert len(data := pickle.dumps(episode)) < 3000 and pickle.loads(data)["x"][5] == 5


@SAVES
def test_a_file_that_changes_or_vanishes_is_an_error(tmp_path, save):
    first, second = write_npz(tmp_path, 100, 100, side=64, save=save) | ep.read_npz()
    save(tmp_path / "0.npz", **arrays(5, 101, 64))
    (tmp_path / "1.npz").unlink()
    with pytest.raises(ep.StorageError, match=r"0\.npz: the file changed after it was listed"):
        first["image"][3]
    with pytest.raises(ep.StorageError, match=r"1\.npz: cannot be read: no such file"):
        second["image"][3]


def test_an_array_of_no_bytes_is_not_taken_for_a_cache_that_is_too_small(tmp_path):
    np.savez(tmp_path / "e.npz", x=np.zeros((40, 0)))
    batches = ep.list_files(tmp_path) | ep.read_npz() | ep.segment(1) | ep.batch(1) | ep.collate()
    assert [batch["x"].shape for batch in batches] == [(1, 1, 0)] * 40
