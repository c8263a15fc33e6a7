import os
import pickle

import fsspec
import h5py
import numpy as np
import pytest

import episodepipes as ep
from support import contents, count_bytes, opened, resources

LARGE = np.arange(300 * 16 * 16, dtype=np.int32).reshape(300, 16, 16)
STORAGE = {
    "contiguous": {},
    "a chunk a step": {"chunks": (1, 16, 16)},
    "gzip over steps": {"chunks": (7, 4, 16), "compression": "gzip", "shuffle": True},
    "lzf": {"chunks": (1, 16, 16), "compression": "lzf"},
    "big-endian": {"dtype": ">i4"},
}


def written(path, datasets, user_block=0, **options):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        for name, value in datasets.items():
            file.create_dataset(name, data=value, **options)
    return path


def frames(count, first=0):
    return {f"frame_{first + step}_x": LARGE[step] for step in range(count)}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("cache_bytes", [0, 2**24])
def test_time_major_datasets(tmp_path, storage, cache_bytes):
    path = written(tmp_path / "e.h5", {"obs/image": LARGE}, 512, **STORAGE[storage])
    windows = ep.source([path]) | ep.read_hdf5() | ep.segment(9, stride=5) | ep.shuffle()
    for batch in windows | ep.batch(16) | ep.collate(workers=2, cache_bytes=cache_bytes):
        steps = batch["segment_id"][:, 1:].numpy() + np.arange(9)
        np.testing.assert_array_equal(batch["obs/image"].numpy(), LARGE[steps], strict=True)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"dtype": ">i4"}], ids=str)
@pytest.mark.parametrize("first", [0, 1])
def test_one_dataset_a_frame(tmp_path, options, first, workers):
    path = written(tmp_path / "e.h5", {**frames(12, first), "action": np.arange(12)}, 512, **options)
    episodes = ep.source([path]) | ep.read_hdf5({"image": "frame_{step}_x", "a": "action"})
    batches = episodes | ep.segment(3, stride=1) | ep.shuffle() | ep.batch(4) | ep.collate(**workers)
    assert len(batches) == 3
    for batch in batches:
        np.testing.assert_array_equal(batch["image"].numpy(), LARGE[batch["a"]], strict=True)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_a_frame_that_is_stored_unlike_its_neighbours(tmp_path, options):
    with h5py.File(tmp_path / "e.h5", "w", **options) as file:
        for step in (0, 1, 3, 5, 7, 9):
            file[f"x_{step}"] = np.full(4, step, "<i2")
        file["x_2"], file["x_4"], file["x_6"] = np.full(4, 2, ">i2"), h5py.SoftLink("x_1"), np.full(4, 6, "i1")
        file.create_dataset("x_8", (4,), "<i2")  # never written
    column = opened(tmp_path / "e.h5", ep.read_hdf5({"x": "x_{step}"}))["x"]
    assert column[:].tolist() == [[value] * 4 for value in (0, 1, 2, 3, 1, 5, 6, 7, 0, 9)]


def test_one_group_a_frame(tmp_path):
    datasets = {f"steps/{step:03d}/{name}": value for step in range(11) for name, value in [("x", step), ("t", "go")]}
    reader = ep.read_hdf5({"x": "steps/{step:03d}/x", "text": "/steps/{step:03d}/t"})
    assert contents(opened(written(tmp_path / "e.h5", datasets), reader)) == {"x": list(range(11)), "text": ["go"] * 11}


def test_text_flags_attributes_and_links(tmp_path):
    datasets = {
        "a/done": [False, True],
        "a/text": ["é", "b"],
        "fixed": np.array([b"x", b"\xff\xd8"]),
        "seed": 7,
        "task": "go",
    }
    with h5py.File(written(path := tmp_path / "e.h5", datasets), "a") as file:
        file.attrs["sim"], file["a"].attrs["size"], file.attrs["robot"] = True, [1, 2], np.bytes_(b"arm")
        file["alias"] = h5py.SoftLink("/a/done")
        file.create_dataset("unwritten", (2,), "f4", fillvalue=3)
    episode = opened(path, ep.read_hdf5())
    assert contents(episode) == {
        "a/done": [False, True],
        "a/text": ["é", "b"],
        "alias": [False, True],
        "fixed": [b"x", b"\xff\xd8"],
        "unwritten": [3, 3],
    }
    meta = {key: np.asarray(value).tolist() for key, value in episode.meta.items()}
    assert meta == {"sim": True, "robot": b"arm", "a/size": [1, 2], "seed": 7, "task": "go"}
    assert list(opened(path, ep.read_hdf5(["a"]))) == ["a/done", "a/text"]


def test_odd_but_sound_files(tmp_path):
    with h5py.File(written(path := tmp_path / "e.h5", {"s/0/x": 1, "s/1/y": 2, "obs/a": [1, 2]}), "a") as file:
        file.attrs["env/name"], file["obs"].attrs["rate"], file["gone"] = "lift", 20, h5py.SoftLink("/nowhere")
        file.create_dataset("pairs", (2,), np.dtype(("f4", (3,))))[...] = np.ones((2, 3))
    episode = opened(path, ep.read_hdf5(["/obs/a", "pairs", "env/name"]))
    assert contents(episode) == {"obs/a": [1, 2], "pairs": [[1] * 3] * 2} and episode.meta["env/name"] == "lift"
    episode = opened(path, ep.read_hdf5({"x": "s/{step}/x", "rate": "obs/rate"}))
    assert episode.meta["rate"] == 20
    with pytest.raises(ep.DataError, match='"s/1/x" is missing'):
        episode["x"][:]
    with pytest.raises(ep.DataError, match='"gone" is missing'):
        opened(path, ep.read_hdf5())


def test_a_final_observation(tmp_path):
    path = written(tmp_path / "e.h5", {"obs": [0, 1, 2], "action": [5, 6]})
    with pytest.raises(ep.DataError, match="length_from="):
        opened(path, ep.read_hdf5())
    episode = opened(path, ep.read_hdf5(length_from="action"))
    assert (len(episode), len(episode["obs"])) == (2, 3)


@pytest.mark.parametrize("keys", [{"x": "x"}, {"x": "frame_{step}_x"}])
def test_a_window_costs_its_own_bytes(tmp_path, monkeypatch, keys):
    episode = opened(written(tmp_path / "e.h5", {"x": LARGE, **frames(300)}), ep.read_hdf5(keys))
    episode["x"][100:109]  # which finds the frames
    sizes = count_bytes(monkeypatch)
    episode["x"][100:109]
    assert sum(sizes) == LARGE[:9].nbytes


def test_beside_the_users_own_handle_through_fsspec_and_a_pickle(tmp_path, no_gc):
    path = written(tmp_path / "e.h5", frames(4))
    fsspec.filesystem("memory").pipe_file(url := f"memory://{tmp_path.name}/e.h5", path.read_bytes())
    with h5py.File(path) as own:
        before, handles = resources(), len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE))
        for place in (path, url):
            episode = pickle.loads(pickle.dumps(opened(place, ep.read_hdf5({"x": "frame_{step}_x"}))))
            [batch] = ep.source([[episode]]) | ep.collate()
            np.testing.assert_array_equal(batch["x"][0, 3], own["frame_3_x"])
        assert resources() <= before and len(h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)) == handles


@pytest.mark.parametrize(
    ("datasets", "cause"),
    [
        ({**frames(3), **frames(2, 4)}, '"frame_3_x" is missing'),
        (frames(3, 2), '"frame_1_x" is missing'),
        ({"other": [1]}, "no dataset is named like"),
        (
            {**frames(2), "frame_2_x": LARGE[0, :8]},
            r'"frame_2_x" is int32 \[8, 16\], where the first is int32 \[16, 16\]',
        ),
        ({**frames(2), "frame_2_x": LARGE[0].astype("f4")}, '"frame_2_x" is float32'),
    ],
)
def test_frames_that_do_not_make_a_column(tmp_path, datasets, cause):
    with pytest.raises(ep.DataError, match=rf"e\.h5: {cause}"):
        opened(written(tmp_path / "e.h5", datasets), ep.read_hdf5({"x": "frame_{step}_x"}))["x"][:]


def test_damage_is_named(tmp_path):
    path = written(tmp_path / "e.h5", {"x": LARGE}, chunks=(1, 16, 16), compression="gzip")
    with h5py.File(path) as file:
        place = file["x"].id.get_chunk_info(5).byte_offset
    with open(path, "r+b") as file:
        file.seek(place + 20)
        file.write(bytes(20))
    column = opened(path, ep.read_hdf5())["x"]
    with pytest.raises(ep.DataError, match=r"e\.h5: .*damaged"):
        column[5]
    np.testing.assert_array_equal(column[-1], LARGE[-1])
    for size, cause in [(path.stat().st_size // 2, "cut short"), (0, "empty")]:
        os.truncate(path, size)
        with pytest.raises(ep.DataError, match=rf"e\.h5: .*{cause}"):
            opened(path, ep.read_hdf5())


def test_a_missing_filter_is_not_damage(tmp_path):
    with h5py.File(tmp_path / "e.h5", "w") as file:
        file.create_dataset("x", (4,), "i4", compression=32999, allow_unknown_filter=True)
    with pytest.raises(ep.CodecError, match="filter 32999"):
        list(ep.list_files(tmp_path) | ep.read_hdf5(max_errors=1))


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_other_files_are_not_followed(tmp_path, kind):
    other = written(tmp_path / "other.h5", {"x": [1, 2]})
    with h5py.File(written(tmp_path / "e.h5", {"own": [3, 4]}), "a") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(str(other), "x")
        elif kind == "storage":
            file.create_dataset("x", (2,), "u1", external=[(str(other), 0, 2)])
        else:
            layout = h5py.VirtualLayout((2,), "i8")
            layout[:] = h5py.VirtualSource(str(other), "x", (2,))
            file.create_virtual_dataset("x", layout)
    with pytest.raises(ep.DataError, match='"x" keeps its data in other files'):
        opened(tmp_path / "e.h5", ep.read_hdf5())
    assert contents(opened(tmp_path / "e.h5", ep.read_hdf5(["own"]))) == {"own": [3, 4]}


def test_wrong_names(tmp_path):
    path = written(tmp_path / "e.h5", {"obs/x": [1]})
    for keys, cause in [(["y"], 'no key "y"; it has "obs/x"'), ({"y": "y"}, 'no dataset "y"'), ({"y": "obs"}, "not a")]:
        with pytest.raises(ep.DataError, match=cause):
            opened(path, ep.read_hdf5(keys))
    with pytest.raises(ValueError, match="no other field"):
        ep.read_hdf5({"x": "{episode}/{step}"})


def test_a_shorter_blob_is_not_padded(tmp_path):
    path = written(tmp_path / "e.h5", {"x_0": np.void(b"abcde"), "x_1": np.void(b"ab")})
    with pytest.raises(ep.DataError, match="one shape and dtype"):
        opened(path, ep.read_hdf5({"x": "x_{step}"}))["x"][:]
