"""Every reader and recipe gives from a store what it gives from a disk, and downloads only what it must."""

import gc
import itertools
import pickle
import shutil
import weakref

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import episodepipes as ep
from episodepipes.base.progress import SlowProgress
from episodepipes.recipes import diamond, dreamer, genrl, gr1, minerl
from episodepipes.storage.file import blocks_on_disk
from episodepipes.storage.remote.chunks import blocks_of
from episodepipes.testing.made_research import write_diamond, write_genrl, write_gr1, write_minerl, write_mp4
from servers import is_download
from support import in_fork, plain, resources, write_lmdb
from videos import painted

pytestmark = pytest.mark.integration

STEPS = 60


def noise(number, steps=STEPS, side=48):
    return np.random.default_rng(number).integers(0, 256, (steps, side, side, 3), np.uint8)


def write_h5(path, image, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("image", data=image, **options)
        file["x"] = image[:, 0, 0, 0]


def write_frames(path, image):
    with h5py.File(path, "w") as file:
        for step, frame in enumerate(image):
            file[f"frame_{step}"] = frame


FORMATS = {
    "npz": (lambda path, a: np.savez(path, image=a, x=a[:, 0]), ep.read_npz),
    "z.npz": (lambda path, a: np.savez_compressed(path, image=a, x=a[:, 0]), ep.read_npz),
    "pt": (lambda path, a: torch.save({"image": torch.from_numpy(a), "x": list(range(STEPS))}, path), ep.read_torch),
    "h5": (write_h5, ep.read_hdf5),
    "z.h5": (lambda path, a: write_h5(path, a, chunks=(4, 24, 48, 3), compression="gzip"), ep.read_hdf5),
    "frames.h5": (write_frames, lambda **options: ep.read_hdf5({"image": "frame_{step}"}, **options)),
    "mp4": (lambda path, a: write_mp4(path, a.repeat(3, 1).repeat(3, 2)), ep.read_video),
    "parquet": (lambda path, a: pq.write_table(pa.table({"x": list(a.reshape(STEPS, -1))}), path), ep.read_table),
    "csv": (lambda path, a: path.write_text("x\n" + "\n".join(map(str, a[:, 0, 0, 0]))), ep.read_table),
}


def written(folder, kind, count=3):
    for number in range(count):
        FORMATS[kind][0](folder / f"{number}.{kind}", noise(number))
    return FORMATS[kind][1]


def windows(episodes, **options):
    return episodes | ep.segment(5) | ep.shuffle() | ep.batch(4) | ep.collate(**options)


def assert_same(ours, theirs):
    count = 0
    for count, (one, other) in enumerate(zip(ours, theirs, strict=True), 1):  # noqa: B007
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert count


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", FORMATS)
def test_a_format_is_downloaded_once_and_then_not_at_all(cloud, tmp_path, kind):
    reader, url = written(tmp_path, kind), cloud.publish(tmp_path)
    for most in (size_of(tmp_path), 0):
        assert_same(windows(cloud.files(url) | reader(), workers=2), windows(ep.list_files(tmp_path) | reader()))
        assert most / 2 <= cloud.proxy.downloaded() <= most


@pytest.mark.parametrize("kind", FORMATS)
def test_the_index_alone_serves_a_second_start(s3, tmp_path, kind, cache_folder):
    reader, url = written(tmp_path, kind), s3.publish(tmp_path)
    assert len(s3.files(url) | reader() | ep.segment(5)) == 36
    shutil.rmtree(cache_folder / "1/blocks")
    s3.proxy.set()
    assert len(s3.files(url) | reader() | ep.segment(5)) == 36
    requests = s3.proxy.set()
    assert len(requests) == 1 and "list-type" in requests[0][1]


@pytest.mark.parametrize("kind", ["z.npz", "mp4"])
def test_a_damaged_index_is_made_again(s3, tmp_path, kind, cache_folder):
    reader, url = written(tmp_path, kind), s3.publish(tmp_path)
    list(s3.files(url) | reader())
    for path in cache_folder.glob("1/index/*/*"):
        path.write_bytes(path.read_bytes()[:12] + b"\7" + path.read_bytes()[13:])
    assert [len(episode) for episode in s3.files(url) | reader()] == [STEPS] * 3


@pytest.mark.parametrize("kind", ["npz", "z.npz", "pt", "h5", "z.h5", "frames.h5", "mp4", "parquet"])
def test_what_a_column_says_it_needs_is_all_that_it_reads(http, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("episodepipes.storage.remote.stream._SMALL", 0)
    reader = written(tmp_path, kind, 1)
    episode = (http.files(http.publish(tmp_path)) | reader() | ep.subsample(2, offset=0, sum=[])).peek()
    column = episode[next(iter(episode))]
    spans = column._needs_(10, 20)[0]
    for file, start, stop in spans:
        blocks_on_disk(file).fetch(blocks_of(start, min(stop, file.size)))
    http.proxy.set()
    assert len(column[10:20]) == 10 and spans
    assert http.proxy.downloaded() == 0


def test_a_window_of_a_large_npz_costs_about_its_own_bytes(cloud, tmp_path):
    np.savez(tmp_path / "0.npz", image=(image := noise(0, 500, 157)), reward=np.arange(500))
    assert size_of(tmp_path) > 36e6
    window = cloud.files(cloud.publish(tmp_path)) | ep.read_npz() | ep.segment(16) | ep.take(7, 8)
    (batch,) = window | ep.batch(1) | ep.collate()
    assert np.array_equal(batch["image"][0], image[112:128])
    assert cloud.proxy.downloaded() < 1.5e6


def test_files_are_opened_and_fetched_side_by_side_with_neighbours_merged(http, tmp_path):
    reader = written(tmp_path, "npz", 12)
    files = http.files(http.publish(tmp_path))
    assert len(files) == 12
    batches = files | reader() | ep.segment(5) | ep.batch(12) | ep.collate(workers=0)  # a batch is one file
    http.proxy.set(delay=0.3)
    assert len(batches) == 12
    http.proxy.set(delay=0.3)
    assert http.proxy.most_at_once > 4
    assert len(list(batches)) == 12
    requests = http.proxy.set()
    assert http.proxy.most_at_once > 4 and len(requests) == 12


def test_a_batch_that_nobody_saw_coming_fetches_its_rows_side_by_side(http, tmp_path):
    reader = written(tmp_path, "z.npz", 8)
    dataset = (http.files(http.publish(tmp_path)) | reader() | ep.batch(8) | ep.collate()).dataset()
    assert len(list(http.files(http.publish(tmp_path)) | reader())) == 8
    http.proxy.set(delay=0.3)
    assert len(dataset[0]["image"]) == 8
    http.proxy.set()
    assert http.proxy.most_at_once > 4


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("rows", [1, 12], ids=["one file", "several"])
def test_a_download_in_the_middle_of_a_read_does_not_disturb_it(http, tmp_path, kind, rows):
    reader = written(tmp_path, kind)
    local, distant = (
        files | reader() | ep.segment(20) | ep.shuffle() | ep.batch(rows) | ep.collate(workers=0)
        for files in (ep.list_files(tmp_path), http.files(http.publish(tmp_path)))
    )
    assert_same(distant.dataset(), local)


def test_a_download_in_the_middle_of_matching_times_does_not_wait_for_itself(http, tmp_path, cache_folder):
    np.savez(tmp_path / "0.a.npz", t=np.arange(STEPS))
    np.savez(tmp_path / "0.b.npz", t=np.arange(STEPS), image=noise(0))
    joining = ep.join("0.b.npz", ep.read_npz(), align="nearest", on=("t", "t"), tolerance=0)
    episodes = ep.source(list(http.files(http.publish(tmp_path), "*.a.npz") | ep.read_npz() | joining))
    shutil.rmtree(cache_folder / "1/blocks")
    batches = (episodes | ep.segment(5) | ep.batch(2) | ep.collate(["image"])).dataset()
    assert np.array_equal(batches[0]["image"].flatten(0, 1), noise(0)[:10])


def test_looking_ahead_moves_no_state_and_leaves_nothing_running(http, tmp_path, workers):
    reader = written(tmp_path, "npz")
    local, distant = (
        files | reader() | ep.segment(5) | ep.shuffle_buffer(7) | ep.batch(4) | ep.collate(**workers)
        for files in (ep.list_files(tmp_path), http.files(http.publish(tmp_path)))
    )
    distant.peek()
    before = resources()
    for _ in range(2):
        assert_same(itertools.islice(distant, 3), itertools.islice(local, 3))
        assert distant.state_dict() == local.state_dict()
    assert resources(["thread", "process"]) <= before


def test_a_forked_child_leaves_its_parents_connections_alone(cloud, tmp_path):
    written(tmp_path, "npz")
    url = cloud.publish(tmp_path)

    def requests_of_a_listing():
        cloud.proxy.set()
        assert len(cloud.files(url)) == 3
        return len(cloud.proxy.set())

    usual, driver = requests_of_a_listing(), weakref.ref(cloud.files(url).peek()._remote.filesystem)
    survived = in_fork(lambda: (gc.collect(), driver() is not None)[1])
    assert requests_of_a_listing() == usual and survived


def test_a_long_first_start_shows_progress(http, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(SlowProgress, "patience", 0)
    reader = written(tmp_path, "npz")
    assert len(http.files(http.publish(tmp_path)) | reader() | ep.segment(5))
    assert "Opening" in (shown := capsys.readouterr().err) and "3/3" in shown


def test_readers_take_urls_with_storage_options(cloud, tmp_path):
    written(tmp_path, "npz", 1)
    write_lmdb(tmp_path / "base", {"x_0": 5, "x_1": 6})
    url, options = cloud.publish(tmp_path), {"storage_options": cloud.options}
    assert len((ep.source([f"{url}/0.npz"]) | ep.read_npz(**options)).peek()) == STEPS
    assert [file.id for file in cloud.files(f"{url}/0.npz")] == ["0.npz"]
    for path in ("base", "base/data.mdb"):
        assert (ep.source([f"{url}/{path}"]) | ep.read_lmdb({"x": "x_{step}"}, **options)).peek()["x"][1] == 6


def test_names_are_literal(cloud, tmp_path):
    names = ["a [1]/é #2?.npz", "a 1/100%.npz", "a1/x+y&z.npz"]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir()
        np.savez(tmp_path / name, x=[number])
        (tmp_path / name).with_suffix(".csv").write_text(f"y\n{number}\n")
    url = cloud.publish(tmp_path)
    for pattern in ("**/*.npz", "*/*.npz"):
        episodes = cloud.files(url, pattern) | ep.read_npz() | ep.join(".csv", ep.read_table())
        assert {e.id: (e["x"][0], e["y"][0]) for e in episodes} == {name: (n, n) for n, name in enumerate(names)}


def test_a_bucket_that_the_parent_listed_is_read_in_a_fork_and_after_pickling(cloud, tmp_path):
    reader = written(tmp_path, "z.npz")
    episodes = list(cloud.files(cloud.publish(tmp_path)) | reader())
    assert in_fork(lambda: episodes[0]["image"][7].tolist()) == noise(0)[7].tolist()
    assert np.array_equal(pickle.loads(pickle.dumps(episodes[1]))["image"][7], noise(1)[7])
    options = {"workers": 2, "executor": "processes"}
    assert_same(windows(ep.source(episodes), **options), windows(ep.list_files(tmp_path) | reader()))


def _yaw(tick):
    return tick["custom_action"]["cameraYaw"]


RECIPES = {
    "gr1": (lambda folder: write_gr1(folder, [20, 15]), lambda url, **o: gr1.windows(url, batch_size=5, **o)),
    "genrl": (
        lambda folder: write_genrl(folder, [40] * 3),
        lambda url, **o: genrl.sequences(url, batch_size=4, length=8, **o) | ep.take(5),
    ),
    "diamond.sample": (
        lambda folder: write_diamond(folder, [12] * 2),
        lambda url, **o: (
            diamond.sample(f"{url}/low_res", batch_size=2, seq_length=4, full_res=f"{url}/full_res", **o) | ep.take(5)
        ),
    ),
    "diamond.traverse": (
        lambda folder: write_diamond(folder, [12] * 2),
        lambda url, **o: diamond.traverse(f"{url}/low_res", batch_size=2, chunk_size=5, **o),
    ),
    "minerl.sequences": (
        lambda folder: write_minerl(folder, [30] * 2),
        lambda url, **o: minerl.sequences(url, batch_size=2, max_sequence_len=8, actionables={"yaw": _yaw}, **o),
    ),
    "minerl.transitions": (
        lambda folder: write_minerl(folder, [30] * 2),
        lambda url, **o: minerl.transitions(url, batch_size=16, nsteps=3, gamma=0.9, **o),
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_the_batches_and_state_that_it_gives_locally(cloud, tmp_path, name):
    write, recipe = RECIPES[name]
    write(tmp_path)
    distant, local = recipe(cloud.publish(tmp_path), storage_options=cloud.options, workers=2), recipe(tmp_path)
    assert distant.state_dict() == local.state_dict()
    assert_same(distant, local)
    assert cloud.proxy.downloaded() <= size_of(tmp_path)


def test_corrupt_videos_are_deleted_by_their_literal_names(s3, tmp_path):
    write_mp4(tmp_path / "a1.mp4", painted(10))
    (tmp_path / "a[1].mp4").write_bytes(b"not a video")
    url = s3.publish(tmp_path)
    assert list(dreamer.corrupt_videos(url, delete=True, storage_options=s3.options)) == [f"{url}/a[1].mp4"]
    assert [file.id for file in s3.files(url)] == ["a1.mp4"]


def test_a_changed_file_is_noticed(cloud, tmp_path):
    path = tmp_path / "0.npz"
    np.savez(path, image=noise(0), other=noise(1))
    url = cloud.publish(tmp_path)
    old = (cloud.files(url) | ep.read_npz()).peek()
    assert np.array_equal(old["image"][:5], noise(0)[:5])
    np.savez(path, image=noise(2), other=noise(1))  # of the same size
    cloud.replace(url, path)
    with pytest.raises(ep.StorageError, match=r"0\.npz: the file changed"):
        old["image"][30]
    assert np.array_equal(old["other"][30], noise(1)[30])
    assert np.array_equal((cloud.files(url) | ep.read_npz()).peek()["image"][:5], noise(2)[:5])


def test_a_file_with_no_version_is_cached_only_for_its_listing(http, tmp_path):
    (tmp_path / "0.csv").write_text("x\n1\n")
    for value in (1, 2):
        (tmp_path / "0.csv").write_text(f"x\n{value}\n")
        http.proxy.set(strip=["etag", "last-modified"])
        assert plain((http.files(http.publish(tmp_path)) | ep.read_table()).peek()["x"][:]) == [value]
        assert sum(is_download(*request[:2]) for request in http.proxy.set()) == 1
