"""Trimming, choosing windows, rates, merging, relative fields and borrowed statistics."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import episodepipes as ep
from episodepipes.cli.main import main
from episodepipes.testing.made_robots import write_lerobot
from support import Counted, check_resumes, contents, plain


def episode(length, first=0, fps=10, id="a", **more):
    arrays = {"x": first + np.arange(length + 1), "a": -first - np.arange(length), **more}
    return ep.Episode.from_arrays(arrays, id=id, length_from="a", meta={"fps": fps})


def one_batch(episodes, fields, length=None, **options):
    return plain((ep.source(episodes) | ep.segment(length) | ep.batch(99) | ep.collate(fields, **options)).peek())


@pytest.mark.parametrize("some", [slice(1, 4), slice(-2, None), slice(None), slice(3, 99), slice(4, 2)])
def test_a_slice_of_an_episode(some):
    counted, steps = Counted(np.arange(6)), list(range(6))[some]
    part = episode(6, image=counted)[some]
    assert (len(part), part.meta["fps"], counted.seen) == (len(steps), 10, [])
    assert part["image"][:].tolist() == steps == part["x"][:-1].tolist() and len(part["x"]) == len(steps) + 1
    with pytest.raises(ValueError, match="no step"):
        part[::2]


def test_no_offset_reaches_what_was_trimmed():
    batch = one_batch([episode(6)[2:4]], {"a": ep.Field("a", [-1, 1], pad="edge"), "x": ep.Field("x", 1)})
    assert (batch["a"], batch["x"], batch["segment_id"]) == ([[-2, -3], [-2, -3]], [3, 4], [[0, 2], [0, 3]])


def moving(episode):
    return episode["a"][:] % 3 != 0


@pytest.mark.parametrize("where", ["moving", moving])
def test_windows_are_kept_by_their_first_step(where):
    images = [Counted(np.zeros(n)) for n in (7, 5)]
    made = [episode(len(image), 9 * n, image=image) for n, image in enumerate(images)]
    episodes = ep.source(made) | ep.derive("moving", lambda a: a % 3 != 0, "a")
    windows, expected = episodes | ep.segment(2, 1, where=where), [(0, 1), (0, 2), (0, 4), (0, 5), (1, 1), (1, 2)]
    assert plain(windows) == expected == sorted(plain(windows | ep.shuffle(lanes=2))) and len(windows) == 6
    assert plain(episodes | ep.shuffle_buffer(1) | ep.segment(2, 1, where=where)) == expected
    assert set(plain(episodes | ep.sample(2, where=where) | ep.take(200))) == set(expected)
    assert not any(image.seen for image in images)
    check_resumes(lambda: windows | ep.shuffle())
    with pytest.raises(ep.StateError):
        (episodes | ep.segment(2, 1, where=lambda one: ~moving(one))).load_state_dict(windows.state_dict())


def test_windows_are_as_likely_as_their_weights():
    episodes = ep.source([episode(3, weight=[1, 0, 2.0]), episode(1, weight=[5.0])])
    seen = Counter(plain(episodes | ep.sample(None, where="weight") | ep.take(8000)))
    assert seen == pytest.approx({(0, 0): 1000, (0, 2): 2000, (1, 0): 5000}, rel=0.1)
    for rule, message in [("a", "not negative"), (lambda _: [1], "3 steps"), (lambda one: np.zeros(len(one)), "none")]:
        with pytest.raises(ep.DataError, match=message):
            (episodes | ep.sample(None, where=rule)).peek()


@pytest.mark.parametrize(("source", "fps"), [(30, 10), (10, 30), (15, 10), (10, 25), (29.97, 5), (10, 10)])
def test_resampling_against_numpy(source, fps):
    old = episode(31, fps=source, y=np.arange(31.0) ** 2, reward=np.arange(31), done=np.arange(31) == 30)
    new = (ep.source([old]) | ep.resample(fps, interpolate=["y"])).peek()
    times, then = np.arange(len(new)) / fps, np.arange(31) / source
    assert new.meta["fps"] == fps and times[-1] <= then[-1] + 1e-9 < times[-1] + 1 / fps
    assert new["x"][:].tolist() == [*np.abs(times[:, None] - then).round(9).argmin(1), 31]
    assert np.allclose(new["y"][:], np.interp(times, then, old["y"][:]))
    assert new["reward"][:].sum() == 465 and np.flatnonzero(new["done"][:]).tolist() == [len(new) - 1]


def test_a_rate_must_be_known():
    plain_ones = ep.source([ep.Episode.from_arrays({"x": range(4)})])
    for stages in (ep.resample(5), ep.batch(1) | ep.collate([ep.Field("x", seconds=0.1)])):
        with pytest.raises(ep.DataError, match=r"has no rate.*source="):
            (plain_ones | stages).peek()
    assert len((plain_ones | ep.resample(5, source=10)).peek()) == 2


def test_seconds_go_by_each_episodes_rate():
    fields = {"x": ep.Field("x", seconds=[-0.1, 0.2], mask="real"), "a": ep.Field("a", seconds=0.1, pad="edge")}
    batch = one_batch([episode(3, 1, fps=10), episode(5, 11, fps=20)], fields)
    assert batch["x"] == [[0, 3], [1, 4], [2, 0], [0, 15], [0, 16], [11, 0], [12, 0], [13, 0]]
    assert batch["a"] == [-2, -3, -3, -13, -14, -15, -15, -15] and batch["real"] == (np.array(batch["x"]) > 0).tolist()
    with pytest.raises(ValueError, match="no offsets"):
        ep.Field("x", 1, seconds=0.1)


def test_merged_datasets_stay_apart():
    one = ep.source([episode(2, id="0"), episode(1, id="1")])
    both = ep.merge({"lab": one, "home": one | ep.shuffle()})
    assert sorted(plain(both)) == ["home/0", "home/1", "lab/0", "lab/1"] and len(both) == 4
    batch = (both | ep.segment(None) | ep.batch(6) | ep.collate(["a"])).peek()
    assert batch["source"].tolist() == [0] * 3 + [1] * 3 and len(batch["segment_id"].unique(dim=0)) == 6
    check_resumes(lambda: ep.merge([one, one | ep.shuffle()]) | ep.segment(None) | ep.shuffle())


RNG = np.random.default_rng(0)
ACTIONS, STATES = RNG.random((6, 3)), RNG.random((6, 2))
ARM = ep.Episode.from_arrays({"action": ACTIONS, "state": STATES})


@pytest.mark.parametrize("time_first", [False, True])
def test_chunks_relative_to_the_state_at_the_windows_start(time_first):
    field = ep.Field("action", [0, 2], relative_to="state", absolute=[-1])
    batch = one_batch([ARM], {"chunk": field}, 3, time_first=time_first)
    assert batch.keys() == {"chunk", "mask", "segment_id"}
    chunks = np.swapaxes(batch["chunk"], 0, 1) if time_first else np.array(batch["chunk"])
    for row, t, place in np.ndindex(2, 3, 2):
        step = 3 * row + t + 2 * place
        assert (chunks[row, t, place] == (ACTIONS[step] - [*STATES[3 * row], 0] if step < 6 else 0)).all()
    with pytest.raises(ep.DataError, match="cover what the second lacks"):
        one_batch([ARM], [ep.Field("action", relative_to="state")])


@pytest.mark.parametrize(("pad", "steps"), [("edge", 6), ("zero", 4)])
def test_statistics_of_a_field_are_for_each_offset(pad, steps):
    fields = {"chunk": ep.Field("action", [0, 2], pad=pad, relative_to="state", absolute=[2])}
    found, chunks = ep.stats(ep.source([ARM]), fields), np.array(one_batch([ARM], fields)["chunk"])[:steps]
    assert np.allclose(found["chunk"].mean, chunks.mean(0)) and np.allclose(found["chunk"].std, chunks.std(0))
    scaled = ep.normalize(found, unscaled={"chunk": [-1]})
    normal = scaled.forward("chunk", chunks)
    assert np.allclose(normal[..., :2].std(0), 1) and np.allclose(normal[..., 2], chunks[..., 2])
    assert np.allclose(scaled.inverse("chunk", normal), chunks, atol=1e-6)


def test_statistics_from_lerobot_openpi_and_a_dict(tmp_path):
    openpi = {"norm_stats": {"action": {"mean": [1, 2], "std": [2, 4], "q01": [0, 1], "q99": [4, 1]}}}
    lerobot = {"image": {"mean": [[[0.5]]] * 3, "std": [[[0.25]]] * 3, "count": [9]}, "r": {"min": [0], "max": [4]}}
    for name, content in (("a", openpi), ("b", lerobot)):
        (tmp_path / name).write_text(json.dumps(content))
    for found in (ep.Stats.load(tmp_path / "a"), openpi["norm_stats"]):
        assert ep.normalize(found).forward("action", np.array([3, 4])).tolist() == [1, 0.5]
        assert ep.normalize(found, "quantiles").forward("action", np.array([4, 1])).tolist() == [1, 0]
        with pytest.raises(ValueError, match='lack what by="range" needs'):
            ep.normalize(found, "range")
    scaled = ep.normalize(ep.Stats.load(tmp_path / "b"), {"image": "std", "r": "range"})
    assert (scaled.forward("image", np.full((8, 8, 3), 255, np.uint8)) == 2).all()
    assert scaled.forward("r", torch.tensor([0, 3])).tolist() == [-1, 0.5]
    with pytest.raises(ValueError, match="not whole"):
        scaled.stats.save(tmp_path / "c")
    with pytest.raises(ValueError, match="unscaled has"):
        ep.normalize(openpi["norm_stats"], unscaled={"action": [2]})


def test_a_description_follows_renaming(tmp_path):
    write_lerobot(tmp_path, [4, 6])
    info = json.loads((path := tmp_path / "meta/info.json").read_text())
    info["features"]["action"]["names"] = {"motors": ["x", "y"]}
    path.write_text(json.dumps(info))
    (tmp_path / "meta/stats.json").write_text('{"action": {"mean": [1, 2], "std": [1, 1]}}')
    found = ep.describe(episodes := ep.open_dataset(tmp_path) | ep.rename({"action": "move"}))
    assert found.keys["move"] == ((2,), np.float32, ["x", "y"]) and found.stats["move"].mean.tolist() == [1, 2]
    assert "2 episodes, 10 steps, 20 a second, 2 tasks" in str(found) and episodes.epoch == 0
    bare = ep.describe(ep.source([ARM]))
    assert (bare.fps, bare.tasks, bare.stats, bare.cameras) == (None, [], None, [])


def test_a_pipe_is_indexed_like_a_list():
    pipe = ep.source(range(9)) | ep.shuffle()
    pipe.set_epoch(3)
    found = [pipe[2], pipe[-1], list(pipe[1:7:2]), list(pipe[::-1])]
    listed = list(pipe)
    assert found == [listed[2], listed[-1], listed[1:7:2], listed[::-1]] and "shuffle" in repr(pipe)
    with pytest.raises(IndexError, match="9 items"):
        pipe[9]
    with pytest.raises(TypeError, match="can seek"):
        (pipe | ep.shuffle_buffer(2))[:2]
    with pytest.raises(TypeError, match="takes the place of a DataLoader"):
        list(DataLoader(pipe))


def test_a_group_stands_for_its_keys(tmp_path, capsys):
    nested = ep.Episode.from_arrays({"obs": {"a": [1, 2], "b": [3, 4]}, "c": [np.nan, 0]})
    batch = one_batch([nested], {"obs": "obs", "next": ep.Field("obs", 1, mask="real")}, nested=True)
    assert (batch["obs"], batch["next"]) == ({"a": [1, 2], "b": [3, 4]}, {"a": [2, 0], "b": [4, 0]})
    assert batch["real"] == [True, False]
    np.savez(tmp_path / "0.npz", **contents(nested))
    for command in (["check"], ["bench", "--seconds", "0.01"], ["view", "-o", str(tmp_path / "a.png")]):
        assert main([*command, str(tmp_path), "--keys", "obs"]) == 0, capsys.readouterr()


@pytest.mark.parametrize("fps", [5, 15, 25])
def test_a_time_halfway_between_two_steps_reads_the_earlier(fps):
    episode = ep.source([ep.Episode.from_arrays({"x": np.arange(40)}, meta={"fps": fps})])
    chunk = ep.Field("x", seconds=[k / (2 * fps) for k in range(-20, 20)])
    batch = (episode | ep.segment(None) | ep.take(10, 11) | ep.batch(1) | ep.collate([chunk])).peek()
    assert batch["x"][0].tolist() == np.arange(20).repeat(2).tolist()
