"""Arrays that are not per step, and rows that are encoded pictures."""

import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

import episodepipes as ep


def encoded(array, kind):
    Image.fromarray(array).save(data := io.BytesIO(), kind)
    return data.getvalue()


def save(path, entries):
    if path.suffix == ".json":
        path.write_text(json.dumps({key: np.asarray(value).tolist() for key, value in entries.items()}))
    elif path.suffix == ".npz":
        np.savez(path, **entries)
    else:
        with h5py.File(path, "w") as file:
            file.update(entries)
    return path


@pytest.mark.parametrize("suffix", ["npz", "h5", "json"])
def test_an_array_of_no_row_or_one_is_meta_unless_it_is_all_the_actions(tmp_path, suffix):
    entries = {"state": np.zeros((9, 2)), "action/arm": np.arange(9), "action/hand": np.zeros(0), "success": [True]}
    episode = ep.open_dataset(save(tmp_path / f"a.{suffix}", entries)).peek()
    assert (len(episode), set(episode), set(episode.meta)) == (9, {"state", "action/arm"}, {"action/hand", "success"})
    with pytest.raises(ep.DataError, match=r'"action/arm" has 0 .* has 9'):
        ep.open_dataset(save(tmp_path / f"b.{suffix}", {"state": np.ones((9, 2)), "action/arm": np.zeros(0)})).peek()


def test_a_json_log_may_have_more_names_than_steps(tmp_path):
    log = {"names": list("abcdefg"), "texts": ["wave"], "phase": list("xxxyy"), "joints": np.ones((5, 7))}
    episode = ep.open_dataset(save(tmp_path / "a.json", log)).peek()
    assert list(episode) == ["phase", "joints"] and episode.meta["texts"] == ["wave"]


@pytest.mark.parametrize("dtype", [h5py.vlen_dtype(np.uint8), "S200"])
def test_png_rows_in_hdf5_keep_their_depth(tmp_path, dtype):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = file.create_dataset("depth", (3,), dtype)
        for step in range(3):
            data = encoded(np.full((4, 6), 900 + step, np.uint16), "PNG")
            rows[step] = data if dtype == "S200" else np.frombuffer(data, np.uint8)
    assert ep.open_dataset(tmp_path).peek()["depth"][:, 3, 5, 0].tolist() == [900, 901, 902]


@pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore::FutureWarning")
def test_rows_of_bytes_in_zarr_are_pictures_if_they_start_as_such(tmp_path):
    zarr = pytest.importorskip("zarr", "3.1")
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    pictures = [encoded(np.full((8, 8, 3), 64 * step, np.uint8), "JPEG") for step in range(3)]
    for key, rows in {"front": pictures, "blob": [b"a", b"b", b"c"]}.items():
        group.create_array(key, shape=(3,), chunks=(2,), dtype=zarr.dtype.VariableLengthBytes())[:] = np.array(
            rows, object
        )
    episode = ep.open_dataset(tmp_path).peek()
    assert episode["front"][:, 0, 0, 0].tolist() == [0, 64, 128] and episode["blob"][2] == b"c"
