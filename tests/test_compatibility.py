"""What a release has offered goes on working. The files in saved/ were written by version 1, and never change."""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import api
import episodepipes as ep
from episodepipes.testing import episodes

SAVED = Path(__file__).parent / "saved/1"


def test_the_public_names_and_signatures_are_those_of_the_manual():
    """After an addition, run tests/api.py. Anything else that it would change breaks users' programs."""
    assert api.page() == api.PAGE.read_text()


def test_the_notes_of_an_npz_file_open():
    episode = ep.open_dataset(SAVED / "noted.npz").peek()
    assert episode.meaning("hand").poses == (ep.Pose(position=0, rotation=3, form="rotvec"),)
    assert (episode.meaning("hand").unit, episode["latent"].dtype.name) == ("m", "bfloat16")


def test_the_notes_of_an_lmdb_open():
    episode = (ep.source([SAVED / "noted.mdb"]) | ep.read_lmdb({"hand": "{episode}/{step}"})).peek()
    assert episode.meaning("hand").poses == (ep.Pose(position=0, rotation=3, form="rotvec"),)


class Every(ep.Stream):
    def __init__(self, step):
        self.step = step

    def run(self, items, context):
        return islice(items, 0, None, self.step)


def chains():
    some = ep.source(episodes(9, 14, 7, 11))
    windows = some | ep.segment(3, 2, pad="end")
    flat = ep.source([ep.Episode.from_arrays({"x": range(30), "done": np.arange(30) % 7 == 6}, id="log")])
    return {
        "shuffle": windows | ep.shuffle(1),
        "lanes": windows | ep.shuffle(2, lanes=2, span=4),
        "buffer": windows | ep.filter(lambda window: window.start) | ep.shuffle_buffer(4, 3),
        "sample": some | ep.sample(3, "episodes", seed=4) | ep.take(12),
        "mix": ep.mix([windows | ep.shuffle(), some | ep.segment(7)], [3, 1], seed=5),
        "repeat": some | ep.split(0.4, part="train") | ep.segment(7) | ep.shuffle() | ep.repeat(3),
        "mix of tiny weights": ep.mix([windows, *[some | ep.segment(7)] * 3], [900, 1, 2, 3], until="never")
        | ep.take(250, 290),
        "mix of varying length": ep.mix([some | ep.shuffle() | ep.take(2) | ep.segment(1), windows]),
        "own stage": windows | ep.shuffle() | Every(2),
        "batches": windows | ep.shard(rank=1, world_size=2) | ep.batch(2) | ep.shuffle(),
        "own stage with its arguments": windows | ep.shuffle() | Every(3),
        "cut": flat | ep.cut(ends="done") | ep.segment(2) | ep.shuffle(),
        "merge": ep.merge({"lab": some, "home": some | ep.take(2)}) | ep.segment(4) | ep.shuffle(),
        "resample": some | ep.resample(4, source=10) | ep.segment(1) | ep.shuffle(),
        "where": some | ep.segment(2, where=lambda episode: episode["step"][:] % 3 > 0) | ep.shuffle(),
        "sample by weight": some | ep.sample(2, where="step", seed=1) | ep.take(12),
        "consecutive": some | ep.shuffle() | ep.consecutive(3) | ep.batch(2),
    }


def rest(pipe):
    rows = (row for item in pipe for row in (item if isinstance(item, list) else [item]))
    return [f"{row.episode.id}:{row.start}" for row in rows]


@pytest.mark.parametrize("name", chains())
def test_a_pipes_state(name):
    states = {name: one for path in SAVED.glob("*_states.json") for name, one in json.loads(path.read_text()).items()}
    saved, pipe = states[name], chains()[name]
    pipe.load_state_dict(saved["state"])
    assert rest(pipe) == saved["rest"].split() != []


def test_a_state_that_noted_other_arguments_is_refused():
    state = json.loads((SAVED / "curating_states.json").read_text())["own stage with its arguments"]["state"]
    with pytest.raises(ep.StateError, match="Every: step was 3, and is 2"):
        chains()["own stage"].load_state_dict(state)


def check_buffer(buffer):
    found = [{key: episode[key][:].tolist() for key in episode} for episode in buffer.episodes()]
    assert [episode["obs/x"] for episode in found] == [[0, 1, 2, 3], [100, 101, 102], [10, 11]]
    assert [episode["reward"] for episode in found] == [[0, 0.5, 1], [0, 0.5], [0]]
    assert [episode["is_terminal"][-1] for episode in found] == [True, False, False]


def test_a_buffers_folder(tmp_path):
    with ep.ReplayBuffer(100, directory=shutil.copytree(SAVED / "replay", tmp_path / "replay")) as buffer:
        check_buffer(buffer)


def test_a_buffers_state():
    (buffer := ep.ReplayBuffer(100)).load_state_dict(torch.load(SAVED / "replay_state.pt"))
    check_buffer(buffer)
    assert buffer.priorities(0.5).importance([[0, 0], [0, 1]], 1).tolist() == [1, 0.5]


def test_a_buffers_state_with_steps_that_are_still_new():
    """Two environments took six steps each, and the first four of the twelve were drawn."""
    (buffer := ep.ReplayBuffer(100, writable=["latent"])).load_state_dict(torch.load(SAVED / "replay_state_newest.pt"))
    pipe = buffer | ep.sample(2, buffer.newest_first()) | ep.batch(4) | ep.collate(["x", "latent"])
    batch = next(iter(pipe))
    assert sorted(batch["x"].tolist()) == [[2, 3], [4, 5], [102, 103], [104, 105]]
    assert [episode["latent"][:].tolist() for episode in buffer.episodes()] == [[1, 1, 0, 0, 0, 0]] * 2


def test_statistics():
    found = ep.Stats.load(SAVED / "stats.json")["action"]
    values = np.concatenate([episode["action"][:] for episode in episodes(3, 5)]).astype(float)
    wanted = values.mean(0), values.std(0), values.min(0), values.max(0), np.median(values, 0)
    np.testing.assert_allclose([found.mean, found.std, found.min, found.max, found.quantiles[0.5]], wanted)
    assert (found.samples, found.rank_error) == (8, 0)


def test_statistics_of_each_offset():
    fields = {"chunk": ep.Field("step", range(2), pad="edge")}
    scaled = ep.normalize(ep.Stats.load(SAVED / "stats_of_offsets.json"))
    batch = (ep.source(episodes(3, 5)) | ep.segment(None) | ep.batch(8) | ep.collate(fields) | scaled).peek()
    chunks = np.array([[0, 1, 2, 0, 1, 2, 3, 4], [1, 2, 2, 1, 2, 3, 4, 4]]).T
    np.testing.assert_allclose(batch["chunk"], (chunks - chunks.mean(0)) / chunks.std(0), atol=1e-6)


def test_a_sidecar(tmp_path):
    """Its job trimmed the first step off, and kept bfloat16 for every two steps, and frames with each codec."""
    pytest.importorskip("ml_dtypes")
    copy = shutil.copytree(SAVED / "sidecar", tmp_path / "copy")
    episodes = ep.open_dataset(copy / "data", sidecar=copy / "side")
    assert len(episodes | ep.segment(1)) == 11
    for number, episode in enumerate(episodes):
        values, rest = np.arange(len(episode))[1:] + 100 * number, episode[1:]
        assert rest["latent"].dtype.name == "bfloat16"
        assert rest["latent"][:].tolist() == values[::2].repeat(2)[: len(rest)].tolist()
        for key in ("jpeg", "zstd"):
            assert np.array_equal(rest[key][:, 0, 0, 0], values) and rest.meaning(key).kind == "picture"
    in_memory = ep.source([ep.Episode.from_arrays({"x": np.arange(3, dtype="i4")}, id="x")])
    assert (in_memory | ep.sidecar(copy / "values", ["y"])).peek()["y"][:].tolist() == [0, -1, -2]


def test_a_written_lerobot_dataset():
    written = ep.open_dataset(SAVED / "lerobot")
    assert ep.describe(written).fps == 10
    for found, wanted in zip(written, episodes(3, 2), strict=True):
        assert list(found["task"][:]) == ["wave"] * len(wanted)
        for key in ("action", "image"):
            np.testing.assert_array_equal(found[key][:], wanted[key][:], strict=True)


def test_a_written_lerobot_v2_dataset():
    (found,) = ep.open_dataset(SAVED / "lerobot_v2")
    np.testing.assert_array_equal(found["state"][:], np.float32([0.1, 0.2, 0.3]), strict=True)
    np.testing.assert_array_equal(found.meta["goal"], np.float32([0.1, np.nan]), strict=True)
    assert (len(found), found.meta["raw"], found["task"][0]) == (2, b"\xff", "wave")
