from contextlib import nullcontext

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.testing import made_formats, made_research, made_robots
from support import write_lmdb, write_npz
from videos import write_video


def videos(folder, lengths):
    for number, length in enumerate(lengths):
        write_video(folder / f"{number}.mp4", length)


def tables(folder, lengths):
    for number, length in enumerate(lengths):
        (folder / f"{number}.csv").write_text("reward\n" + "1\n" * length)


def final_observations(folder, lengths):
    for number, length in enumerate(lengths):
        np.savez(folder / f"{number}.npz", obs=np.zeros(length + 1), action=np.zeros(length))


def torch_files(folder, lengths):
    for number, length in enumerate(lengths):
        torch.save({"obs": torch.zeros(length)}, folder / f"run {number}.pt")


@pytest.mark.parametrize(
    ("write", "key"),
    [
        (made_research.write_genrl, "observation"),
        (made_research.write_gr1, "rgb_static"),
        (made_research.write_diamond, "obs"),
        (made_research.write_minerl, "pov"),
        (made_robots.write_lerobot, "observation.images.top"),
        (made_robots.write_calvin, "rgb_static"),
        (lambda folder, lengths: made_robots.write_robomimic(folder / "a.h5", lengths), "obs/image"),
        (lambda folder, lengths: (videos(folder, lengths), tables(folder, lengths)), "reward"),
        (videos, "image"),
        (tables, "reward"),
        (final_observations, "action"),
        (torch_files, "obs"),
    ],
)
def test_each_layout(tmp_path, write, key):
    (folder := tmp_path / "données [1]").mkdir()
    write(folder, [4, 6])
    unread = write is made_research.write_diamond  # its large frames, which only DIAMOND's recipe joins
    with pytest.warns(ep.DataWarning, match='left out: "full_res/') if unread else nullcontext():
        episodes = ep.open_dataset(folder)
    assert [(episode.number, len(episode), len(episode[key][:])) for episode in episodes] == [(0, 4, 4), (1, 6, 6)]


def test_it_says_what_it_looked_for(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ep.DataError, match=r'holds "notes.txt", and none of: meta/info.json \(lerobot\);.*\*.npz'):
        ep.open_dataset(tmp_path)
    write_lmdb(tmp_path, {"image-001": b""})
    with pytest.raises(ep.DataError, match=r'give read_lmdb its key templates; it has keys such as "image-001"'):
        ep.open_dataset(tmp_path)


def test_two_layouts_need_a_choice(tmp_path):
    write_npz(tmp_path, 3)
    videos(tmp_path, [5])
    (tmp_path / "0.mp4").rename(tmp_path / "a.mp4")  # or the two would be joined
    with pytest.raises(ep.DataError, match=r"holds npz \(0.npz\) and video \(a.mp4\)"):
        ep.open_dataset(tmp_path)
    assert [len(ep.open_dataset(tmp_path, layout=layout).peek()) for layout in ("npz", "video")] == [3, 5]


def test_a_damaged_first_file_is_skipped_only_on_request(tmp_path):
    final_observations(tmp_path, [3, 4])
    (tmp_path / "0.npz").write_bytes(b"PK")
    with pytest.raises(ep.DataError, match=r"0\.npz"):
        list(ep.open_dataset(tmp_path))
    with pytest.warns(ep.DataWarning, match=r"0\.npz"):
        assert [len(episode) for episode in ep.open_dataset(tmp_path, max_errors=1)] == [4]


def test_a_state_is_refused_once_a_file_is_renamed(tmp_path):
    write_npz(tmp_path, 3, 3)
    state = ep.open_dataset(tmp_path).state_dict()
    (tmp_path / "0.npz").rename(tmp_path / "2.npz")
    with pytest.raises(ep.StateError):
        ep.open_dataset(tmp_path).load_state_dict(state)


def test_an_odd_first_file_does_not_set_the_rule(tmp_path):
    for number, rows in enumerate([5, 6, 6, 6]):
        np.savez(tmp_path / f"{number}.npz", obs=np.zeros(rows), action=np.zeros(5))
    assert [len(episode["obs"]) for episode in ep.open_dataset(tmp_path)] == [5, 6, 6, 6]
    assert "0.npz on>" in str(ep.open_dataset(tmp_path))


@pytest.mark.parametrize("write", [made_robots.write_lerobot, made_formats.write_rlds, made_formats.write_zarr])
def test_a_dataset_opens_beside_the_recordings_that_it_was_made_from(write, tmp_path):
    write(tmp_path / "set", [3, 4])
    (tmp_path / "raw.bag").write_text("a recording")
    with pytest.warns(ep.DataWarning, match="raw.bag"):
        assert list(map(len, ep.open_dataset(tmp_path))) == [3, 4]
