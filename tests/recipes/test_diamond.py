import shutil
from collections import Counter

import fsspec
import h5py
import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.recipes import diamond
from episodepipes.testing.made_research import write_diamond
from support import check_resumes

LENGTHS = [7, 11, 2, 10, 4, 3, 6, 5, 8, 9, 12]


@pytest.fixture(scope="module")
def csgo(tmp_path_factory):
    write_diamond(folder := tmp_path_factory.mktemp("csgo"), LENGTHS, full_size=48)
    return folder


def save(folder, id, length, **extra):
    """An Atari episode, whose actions name their episode and step."""
    episode = {
        "obs": torch.randint(0, 256, (length, 3, 4, 4), dtype=torch.uint8),
        "act": 1000 * id + torch.arange(length),
        "rew": torch.ones(length),
        "end": (torch.arange(length) == length - 1).byte(),
        "trunc": torch.zeros(length).byte(),
        "info": {},
    }
    folder.mkdir(exist_ok=True)
    torch.save(episode | extra, folder / f"{id}.pt")


def expected(folder, id, start, length, bgr=True):
    """By torch and h5py alone."""
    stored = torch.load(next(folder.rglob(f"{id}.pt")))
    steps = len(stored["obs"])
    with h5py.File(folder / "full_res" / stored.pop("info")["original_file_id"]) as file:
        frames = torch.from_numpy(np.stack([file[f"frame_{t}_x"][:] for t in range(steps)]))
    stored["full_res"] = (frames.flip(3) if bgr else frames).permute(0, 3, 1, 2)
    stored["mask_padding"] = torch.ones(steps, dtype=torch.bool)
    row = {"segment_id": torch.tensor([id, start])}
    for key, values in stored.items():
        values = values.div(255).mul(2).sub(1) if key in ("obs", "full_res") else values
        zero = torch.zeros_like(values[0])
        row[key] = torch.stack([values[t] if 0 <= t < steps else zero for t in range(start, start + length)])
    return row


def checked_ids(folder, batches, length, bgr=True):
    ids = []
    for batch in batches:
        for row, (id, start) in enumerate(batch["segment_id"].tolist()):
            found = {key: values[row] for key, values in batch.items()}
            torch.testing.assert_close(found, expected(folder, id, start, length, bgr), rtol=0, atol=0)
            ids.append((id, start))
    return ids


@pytest.mark.parametrize("bgr", [True, False])
def test_traverse(csgo, workers, bgr):
    options = {"full_res": csgo / "full_res", "full_res_bgr": bgr, **workers}
    batches = diamond.traverse(csgo / "low_res", batch_size=4, chunk_size=5, **options)
    starts = [(id, start) for id, length in enumerate(LENGTHS) for start in range(0, length - 1, 5)]
    assert checked_ids(csgo, batches, 5, bgr) == starts and len(batches) == -(-len(starts) // 4)


def test_chunks_of_one_step_lose_none(csgo):
    assert sum(len(batch["obs"]) for batch in diamond.traverse(csgo / "low_res", batch_size=9, chunk_size=1)) == 77


def test_ranks_see_every_chunk_once_in_equally_many_batches(csgo):
    ranks = [
        list(diamond.traverse(csgo / "low_res", batch_size=2, chunk_size=4, rank=r, world_size=4)) for r in range(4)
    ]
    assert len({len(batches) for batches in ranks}) == 1
    real = sum(int(batch["mask_padding"].sum()) for batches in ranks for batch in batches)
    assert real == sum(length - (length % 4 == 1) for length in LENGTHS)


@pytest.mark.parametrize("beyond", [False, True])
def test_sample(csgo, beyond):
    options = {"can_sample_beyond_end": beyond, "full_res": csgo / "full_res"}
    ids = checked_ids(csgo, diamond.sample(csgo / "low_res", batch_size=8, seq_length=6, **options) | ep.take(5), 6)
    assert any(start < 0 for _, start in ids)
    assert any(start + 6 > LENGTHS[id] for id, start in ids) == beyond


def drawn(folder, **options):
    return diamond.sample(folder, batch_size=6000, **options).peek()["segment_id"].T.tolist()


@pytest.mark.parametrize(("beyond", "shares"), [(False, {-1: 1, 0: 2, 1: 3}), (True, {-1: 1, 0: 2, 1: 2, 2: 1})])
def test_starts_are_a_uniform_step_at_a_uniform_place(tmp_path, beyond, shares):
    save(tmp_path, 0, 3)
    counts = Counter(drawn(tmp_path, seq_length=2, can_sample_beyond_end=beyond)[1])
    assert counts == pytest.approx({start: 1000 * share for start, share in shares.items()}, abs=130)


@pytest.mark.parametrize(
    ("weights", "shares"),
    [
        (None, [1, 1, 2, 4, 2]),
        ([0.4, 0.6], [2] * 5),
        ([0.8, 0, 0.2], [8, 0, 2 / 3, 2 / 3, 2 / 3]),
        ([1] * 6, [1, 1, 2, 4, 2]),
    ],
)
def test_weights(tmp_path, weights, shares):
    for id, length in enumerate([2, 2, 4, 8, 4]):
        save(tmp_path, id, length)
    counts = np.bincount(drawn(tmp_path, seq_length=2, sample_weights=weights)[0])
    assert counts == pytest.approx(600 * np.array(shares), abs=130)


def test_atari_and_the_fork(tmp_path):
    save(tmp_path / "atari", 0, 3, info={"final_observation": torch.ones(3, 4, 4)})
    save(tmp_path / "atari", 1, 2)
    (tmp_path / "atari/2.tmp").write_bytes(b"half")
    [batch] = diamond.traverse(tmp_path / "atari", batch_size=2, chunk_size=3)
    assert list(batch) == ["obs", "act", "rew", "end", "trunc", "mask_padding", "segment_id"]
    assert batch["act"].tolist() == [[0, 1, 2], [1000, 1001, 0]]
    assert diamond.episodes(tmp_path / "atari").peek().meta["info/final_observation"].shape == (3, 4, 4)
    save(tmp_path / "fork", 0, 2, states=torch.ones(2, 5, 6), ego_state=torch.ones(2, 4))
    [batch] = diamond.traverse(tmp_path / "fork", batch_size=2, chunk_size=3)
    assert batch["states"].sum((2, 3)).tolist() == [[30, 30, 0]] and batch["ego_state"].shape == (1, 3, 4)


def test_make_segment_and_its_collation(csgo):
    found = list(diamond.episodes(csgo / "low_res", full_res=csgo / "full_res"))
    batch = diamond.collate_segments([diamond.make_segment(found[10], 9, 14), diamond.make_segment(found[2], -2, 3)])
    assert checked_ids(csgo, [batch], 5) == [(10, 9), (2, -2)]
    for start, stop, options in [(2, 4, {}), (-3, 0, {}), (1, 1, {}), (0, 3, {"should_pad": False})]:
        with pytest.raises(ValueError, match="its 2 steps"):
            diamond.make_segment(found[2], start, stop, **options)


def test_through_fsspec_and_resuming(csgo, tmp_path):
    fsspec.filesystem("memory").put(f"{csgo}/", url := f"memory://{tmp_path.name}", recursive=True)
    options = {"batch_size": 3, "seq_length": 2, "workers": 0}
    remote = diamond.sample(f"{url}/low_res", full_res=f"{url}/full_res", **options) | ep.take(2)
    assert len(checked_ids(csgo, remote, 2)) == 6
    check_resumes(lambda: diamond.sample(csgo / "low_res", **options) | ep.take(2))


def test_lost_episodes_are_reported(tmp_path):
    def listed(*lengths):
        torch.save({"lengths": np.array(lengths, np.int64), "counter_end": Counter({0: 3})}, tmp_path / "info.pt")
        return [episode.number for episode in diamond.episodes(tmp_path)]

    save(tmp_path, 0, 3)
    save(tmp_path, 1, 4)
    assert listed(3, 4) == listed(2) == [0, 1]  # the second is from a run that was killed
    with pytest.raises(ep.DataError, match=r"info\.pt: lists 5 steps for 2\.pt, which is missing"):
        listed(3, 4, 5)
    with pytest.raises(ep.DataError, match=r"lists 5 steps for 1\.pt, which has 4"):
        listed(3, 5)
    save(tmp_path, 4, 4)
    with pytest.raises(ep.DataError, match=r"2 episodes are missing, from 2\.pt on.*max_errors=2"):
        listed(3, 4)
    with pytest.warns(ep.DataWarning, match="2 episodes are missing"):
        assert [episode.number for episode in diamond.episodes(tmp_path, max_errors=2)] == [0, 1, 4]
    save(tmp_path / "test", 0, 3)
    with pytest.raises(ep.DataError, match="give the folder of one split"):
        listed(3, 4)


def test_a_recording_that_is_absent_or_short(csgo, tmp_path):
    full = shutil.copytree(csgo / "full_res", tmp_path / "full_res")
    with h5py.File(full / "1-200/hdf5_dm_2.hdf5", "a") as file:
        del file["frame_10_x"]
    with pytest.raises(ep.DataError, match=r"1\.pt has 11 steps but .*hdf5_dm_2\.hdf5 has 10"):
        len(diamond.traverse(csgo / "low_res", batch_size=2, chunk_size=3, full_res=full))
    (full / "1-200/hdf5_dm_1.hdf5").unlink()
    with pytest.raises(ep.DataError, match=r'0\.pt has no partner: "1-200/hdf5_dm_1\.hdf5"'):
        diamond.traverse(csgo / "low_res", batch_size=2, chunk_size=3, full_res=full)
