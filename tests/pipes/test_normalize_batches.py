"""Statistics of chunks and of several robots, and the kinds of array that they scale."""

import json
import subprocess
import sys

import numpy as np
import pytest

import episodepipes as ep

CHUNK = ep.Field("action", range(3), pad="edge")
ALIKE = ep.conform({"action": (4,)})


def robot(size, centre):
    values = np.float32(np.random.default_rng(size).normal(centre, 1, (2, 7, size)))
    return ep.source([ep.Episode.from_arrays({"action": one, "state": one + 1}) for one in values])


def read(episodes, fields, **options):
    return episodes | ep.segment(None) | ep.batch(99) | ep.collate(fields, **options)


def test_padding_stays_zero_under_a_mask_of_any_offsets_and_is_refused_without_one():
    both = ep.merge([robot(4, 10), robot(2, 20)]) | ALIKE
    scaled = ep.normalize(ep.stats(both, ["action"]))
    with pytest.raises(ep.DataError, match='Add "action_mask"'):
        (read(both, ["action"]) | scaled).peek()
    stacks = [ep.Field(key, [-1, 0], pad="edge", stack=True) for key in ("action", "action_mask")]
    for fields in ([CHUNK, "action_mask"], stacks):
        found = (read(both, fields) | scaled).peek()["action"]
        assert found.equal(read(both | scaled, fields).peek()["action"]) and not found[14:, ..., -2:].any()


def test_a_missing_camera_stays_black_and_one_that_was_only_resized_needs_no_mask():
    seeing = ep.source([ep.Episode.from_arrays({"image": np.full((2, 6, 6, 3), 150, np.uint8)})])
    scaled, shapes = ep.normalize({"image": {"mean": 100, "std": 50}}), {"image": (4, 4, 3)}
    assert (read(seeing | ep.conform(shapes), ["image"]) | scaled).peek()["image"].unique().tolist() == [1]
    both = ep.merge([seeing, robot(2, 0)]) | ep.conform(shapes, optional=["image"])
    found = (read(both, [ep.Field("image", [-1, 0], pad="edge"), "image_mask"]) | scaled).peek()["image"]
    assert (found[:2] == 1).all() and not found[2:].any()


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("measured", [ALIKE, ep.select("action")])
def test_each_source_has_its_own_statistics(time_first, measured):
    robots, fields = [robot(4, 10), robot(2, 20)], [CHUNK, "action_mask"]
    scaled = ep.normalize([ep.stats(one | measured, [CHUNK]) for one in robots], unscaled={"action": [-1]})
    rows = ep.mix([one | ALIKE | ep.segment(1) for one in robots]) | ep.batch(28)
    raw = rows | ep.collate(fields, time_first=time_first, source="robot")
    batch = (raw | scaled).peek()
    found, stored = (one["action"].squeeze(0 if time_first else 1) for one in (batch, raw.peek()))
    for source, size in enumerate((4, 2)):
        own = batch["robot"] == source
        assert np.allclose(found[own][..., : size - 1].mean(0), 0, atol=1e-4)
        assert np.allclose(found[own][..., : size - 1].std(0, correction=0), 1, atol=1e-4)
        assert found[own][..., size - 1 :].equal(stored[own][..., size - 1 :])
    assert np.allclose(scaled.inverse("action", found, batch["robot"]), stored, atol=1e-5)
    assert np.allclose(scaled.inverse("action", found[batch["robot"] == 0], 0), stored[batch["robot"] == 0], atol=1e-5)


def test_a_list_of_statistics_must_fit_the_pipe():
    one = robot(2, 0)
    scaled = ep.normalize([ep.stats(one, ["action"])] * 2)
    with pytest.raises(TypeError, match="after collate"):
        one | scaled
    with pytest.raises(ValueError, match="2 statistics for 3 sources"):
        read(ep.merge([one] * 3), ["action"]) | scaled
    with pytest.raises(ep.DataError, match="as after mix"):
        (read(one, ["action"]) | scaled).peek()
    with pytest.raises(TypeError, match="source="):
        scaled.inverse("action", np.zeros(2))


@pytest.mark.parametrize("order", [(1, 0, 2), (1, 2, 0), (0, 2, 1)])
def test_statistics_in_another_order_than_the_sources_are_refused(order):
    whole = robot(2, 0)
    robots = [whole | ep.take(1), whole | ep.select("action"), robot(2, 9)]
    each = [ep.stats(one | ep.select("action"), ["action"]) for one in robots]
    for batches in read(ep.merge(robots), ["action"]), read_mixed(robots):
        with pytest.raises(ValueError, match="measured on source"):
            batches | ep.normalize([each[k] for k in order])
        for sound in each, [each[1]] * 3, [each[1], each[1], each[2]]:
            assert "action" in (batches | ep.normalize(sound)).peek()


def read_mixed(robots):
    return ep.mix([one | ep.segment(None) for one in robots]) | ep.batch(9) | ep.collate(["action"])


def test_saved_statistics_know_their_source(tmp_path):
    for name in "ab":
        np.savez(tmp_path / f"{name}.npz", action=np.arange(5.0))
        ep.stats(ep.open_dataset(tmp_path / f"{name}.npz"), ["action"]).save(tmp_path / f"{name}.json")
    a, b = (ep.Stats.load(tmp_path / f"{name}.json") for name in "ab")
    batches = read_mixed([ep.open_dataset(tmp_path / "a.npz"), ep.list_files(tmp_path, "a.npz") | ep.read_npz()])
    batches | ep.normalize([a, b])
    with pytest.raises(ValueError, match="place 1 of the list were measured on source 0"):
        batches | ep.normalize([b, a])


def test_masked_steps_of_a_chunk_are_not_counted():
    one = robot(2, 5)
    found = ep.stats(one | ALIKE, [ep.Field("action", range(3), pad="edge", mask="real")])["action"]
    values = np.stack([episode["action"][:] for episode in one])
    assert np.allclose(found.mean[:, :2], [values[:, offset:].mean((0, 1)) for offset in range(3)]) and found.size == 2
    cells = np.concatenate([values[:, offset:].reshape(-1, 2) for offset in range(3)])
    assert np.allclose(found.pooled.std[:2], cells.std(0))


def test_statistics_for_openpi_are_pooled_over_the_chunk(tmp_path):
    one, path = robot(2, 5), tmp_path / "norm_stats.json"
    fields = {"state": "state", "action": ep.Field("action", range(3), pad="edge", relative_to="state")}
    ep.stats(one | ALIKE, fields).save(path)
    ep.Stats.load(path).save(path, format="openpi")
    saved, batch = json.loads(path.read_text()), read(one, fields).peek()
    assert list(saved) == ["norm_stats"] and list(saved["norm_stats"]) == ["state", "actions"]
    for name, entry in zip(fields, saved["norm_stats"].values(), strict=True):
        rows = batch[name].reshape(-1, 2).double().numpy()
        assert list(entry) == ["mean", "std", "q01", "q99"]
        assert np.allclose(list(entry.values()), [rows.mean(0), rows.std(0), *np.quantile(rows, [0.01, 0.99], 0)])
    with pytest.raises(ValueError, match='openpi has no use for these statistics of "chunk"'):
        ep.stats(one, {"chunk": CHUNK}).save(path, format="openpi")


@pytest.mark.parametrize("library", ["numpy", "torch", pytest.param("jax.numpy", marks=pytest.mark.integration)])
def test_the_callers_kind_of_array_comes_back(library):
    make, one = pytest.importorskip(library).asarray, robot(2, 5)
    stats, values = ep.stats(one, ["action"]), make(one.peek()["action"][:2].copy())
    wanted = (np.asarray(values) - stats["action"].mean) / stats["action"].std
    for scaled, source in ((ep.normalize(stats), None), (ep.normalize([stats] * 2), make([1, 0]))):
        found = scaled.forward("action", values, source)
        back = scaled.inverse("action", found, source)
        assert type(found) is type(back) is type(values) and found.dtype == back.dtype == values.dtype
        assert np.allclose(found, wanted, atol=1e-5) and np.allclose(back, values)
    assert type((ep.source([{"action": values}]) | ep.normalize(stats)).peek()["action"]) is type(values)


@pytest.mark.integration
def test_scaling_arrays_imports_no_torch():
    script = """
import sys, episodepipes as ep
one = ep.source([ep.Episode.from_arrays({"x": [[1.0], [4.0]]})])
scaled = ep.normalize(ep.stats(one, ["x"]))
batch = (ep.source([{"x": one.peek()["x"][:]}]) | scaled).peek()
print(scaled.inverse("x", batch["x"]).ravel().tolist(), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1.0, 4.0] False\n"


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("cut", [ep.segment(None), ep.segment(4), ep.pack(16)])
def test_each_step_gets_the_statistics_of_its_source(cut, time_first):
    robots, fields = [robot(2, 10), robot(2, 500)], {"chunk": CHUNK, "state": "state"}
    stats = [ep.stats(one, ["action", "state"]) for one in robots]
    each = [one | ep.normalize(own) for one, own in zip(robots, stats, strict=True)]
    to_batch = cut | ep.shuffle() | ep.batch(3) | ep.collate(fields, time_first=time_first)
    for found, wanted in zip(ep.merge(robots) | to_batch | ep.normalize(stats), ep.merge(each) | to_batch, strict=True):
        assert all(np.allclose(found[key][found["mask"]], wanted[key][found["mask"]], atol=1e-3) for key in fields)


def test_a_window_that_is_relative_to_its_first_step_has_no_statistics():
    episodes, fields = robot(2, 10), [ep.Field("action", relative_to="state")]
    to_scaled = ep.batch(2) | ep.collate(fields) | ep.normalize(ep.stats(episodes, fields))
    with pytest.raises(ep.DataError, match=r"segment\(None\)"):
        (episodes | ep.segment(4) | to_scaled).peek()
    assert (episodes | ep.pack(7) | to_scaled).peek()["action"].shape == (2, 7, 2)


def test_augment_draws_for_rows_where_time_comes_first():
    frames = np.arange(64, dtype=np.uint8).reshape(1, 1, 8, 8).repeat(16, 0)
    rows = ep.source([ep.Episode.from_arrays({"image": frames})]) | ep.segment(4) | ep.batch(4)
    crop = ep.augment(ep.transforms.random_crop(2, 2), ["image"])
    flipped, wanted = ((rows | ep.collate(time_first=first) | crop).peek()["image"] for first in (True, False))
    assert flipped.transpose(0, 1).equal(wanted)
