import json

import numpy as np
import pytest
import torch

import episodepipes as ep
from support import episodes, plain

rng = np.random.default_rng(0)


def of(*arrays):
    return ep.source([ep.Episode.from_arrays({"x": array}, id=str(n)) for n, array in enumerate(arrays)])


def lopsided():
    """900 steps near 10 and 100 near 50, beside a constant channel."""
    return [np.float32(np.stack([rng.normal(mean, 1, n), np.full(n, 0.1)], 1)) for mean, n in ((10, 900), (50, 100))]


def check(summary, whole, axis=0):
    options = {"axis": axis, "keepdims": axis != 0}
    for name in ("mean", "std", "min", "max"):
        expected = getattr(whole.astype(np.float64), name)(**options)
        expected, found = expected if axis == 0 else expected[0], getattr(summary, name)
        np.testing.assert_allclose(found, expected, 1e-9, 1e-12)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for share, values in summary.quantiles.items():
        np.testing.assert_allclose(
            values.ravel(), np.quantile(whole.astype(np.float64), share, **options).ravel(), 1e-12
        )
    assert summary.rank_error == 0


def test_the_values_are_numpys(workers):
    check(ep.stats(of(*(parts := lopsided()), np.empty((0, 2))), ["x"], **workers)["x"], np.concatenate(parts))


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((), "int64", 0),
        ((3,), "bool", 0),
        ((5,), "uint8", 0),
        ((2, 3), "float16", 0),
        ((6, 7, 3), "uint8", (0, 1, 2)),
        ((3, 6, 7), "uint8", (0, 2, 3)),
        ((3, 6, 7), "float32", (0, 2, 3)),
        ((40, 40), "uint16", (0, 1, 2)),
    ],
)
def test_any_steps_and_pictures_by_channel(shape, dtype, axis):
    parts = [rng.integers(0, 2 if dtype == "bool" else 250, (n, *shape)).astype(dtype) for n in (7, 12)]
    declared = axis and dtype != "uint8"
    found = ep.stats(of(*parts) | ep.declare("x", kind="picture") if declared else of(*parts), ["x"])
    check(found["x"], np.concatenate(parts), axis)
    assert ep.normalize(found).forward("x", parts[0]).shape == parts[0].shape


def test_a_small_deviation_beside_a_large_mean():
    parts = [1e9 + rng.normal(0, 1e-2, 500) for _ in range(4)]
    assert ep.stats(of(*parts), ["x"])["x"].std == pytest.approx(np.concatenate(parts).std(), 1e-4)


def test_past_the_budget_quantiles_are_within_their_stated_error(monkeypatch):
    monkeypatch.setattr("episodepipes.statistics.sketch._VALUES", 0)
    parts = [rng.lognormal(n % 7, 1, (n * 97 % 6001, 2)) for n in range(1, 90)]
    found, whole = ep.stats(of(*parts), ["x"])["x"], np.concatenate(parts)
    assert 0 < found.rank_error < 0.002
    for share, values in found.quantiles.items():
        assert np.abs((whole < values).mean(0) - share).max() <= found.rank_error + 1 / len(whole)


def test_what_has_no_statistics():
    with pytest.raises(ep.DataError, match=r'may be a picture.*declare\("x", kind="vector"\)'):
        ep.stats(of(np.zeros((2, 40, 40))), ["x"])
    with pytest.raises(ep.DataError, match='1: "x" has nan at step 2'):
        ep.stats(of([1.0], [1, 2, np.nan]), ["x"])
    with pytest.raises(ep.DataError, match=r"1: the steps .* another shape"):
        ep.stats(of([[1, 2]], [[1, 2, 3]]), ["x"])
    with pytest.raises(ep.DataError, match="has no statistics"):
        ep.stats(of(["text"]), ["x"])
    with pytest.raises(TypeError, match="no shard"):
        ep.stats(of([1]) | ep.shard(), ["x"])


def test_saved_and_loaded_to_the_bit(tmp_path):
    found, path = ep.stats(episodes(4, 5, side=4), ["x", "image"]), tmp_path / "stats.json"
    found.save(path)
    loaded = ep.Stats.load(path)
    assert {key: plain(one._asdict()) for key, one in loaded.items()} == {
        key: plain(one._asdict()) for key, one in found.items()
    }
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))
    with pytest.raises(ep.DataError, match="has version 2"):
        ep.Stats.load(path)
    path.write_text('{"action": {"mean": [0]}}')
    with pytest.raises(ep.DataError, match=r"not what Stats\.save writes"):
        ep.Stats.load(path)


@pytest.mark.parametrize(
    ("by", "measure", "expected"),
    [
        ("std", lambda x: [x.mean(), x.std()], [0, 1]),
        ("range", lambda x: [x.min(), x.max()], [-1, 1]),
        ("quantiles", lambda x: np.quantile(x, [0.01, 0.99]), [-1, 1]),
    ],
)
def test_normalize_and_back(by, measure, expected):
    source, whole = of(*(parts := lopsided())), np.concatenate(parts)
    stage = ep.normalize(ep.stats(source, ["x"]), by)
    scaled = np.concatenate([episode["x"][:] for episode in source | stage])
    np.testing.assert_allclose(measure(scaled[:, 0]), expected, atol=1e-5)
    assert scaled.dtype == np.float32 and not scaled[:, 1].any()
    np.testing.assert_allclose(stage.inverse("x", torch.tensor(scaled)), whole, 1e-5)
    batches = source | ep.segment(None) | ep.batch(1000) | ep.collate() | stage
    np.testing.assert_allclose(batches.peek()["x"], scaled, atol=1e-6)


def test_a_channel_that_seldom_moves_is_scaled_by_its_range():
    stage = ep.normalize(ep.stats(of([0.0] * 999 + [80.0]), ["x"]), "quantiles")
    assert stage.forward("x", np.array([0, 80])).tolist() == [-1, 1]


def test_each_source_of_a_mix_has_its_own_and_padding_stays_zero():
    sources = [of([0, 5, 10]), of([100, 150, 200])]
    windows = [one | ep.normalize(ep.stats(one, ["x"]), "range") | ep.segment(4, pad="end") for one in sources]
    assert (ep.mix(windows) | ep.batch(2) | ep.collate()).peek()["x"].tolist() == [[-1, 0, 1, 0]] * 2


def test_pictures_may_be_turned_and_vectors_must_fit():
    frames = rng.integers(0, 255, (9, 6, 7, 3), np.uint8) // np.uint8([1, 2, 3])
    stage = ep.normalize(ep.stats(of(frames), ["x"]))
    assert np.array_equal(
        stage.forward("x", frames.transpose(0, 3, 1, 2)), stage.forward("x", frames).transpose(0, 3, 1, 2)
    )
    with pytest.raises(ep.DataError, match=r"shape \[4, 5\], but its statistics are for steps of \[1\]"):
        ep.normalize(ep.stats(of([[1], [2]]), ["x"])).inverse("x", np.zeros((4, 5)))


@pytest.mark.parametrize("shape", [(50, 32), (4, 5, 3)])
def test_an_argument_says_which_keys_are_pictures(shape):
    chunks = rng.normal(size=(9, *shape))
    check((found := ep.stats(of(chunks), ["x"], pictures=[]))["x"], chunks)
    np.testing.assert_allclose(ep.normalize(found).forward("x", chunks).std(0), 1, 1e-5)
    check(ep.stats(of(chunks), ["x"], pictures=["x"])["x"], chunks, (0, 1, 2))


@pytest.mark.parametrize(
    "values",
    [1.7e9 + np.arange(20) / 30, 1_700_000_000 + np.arange(20), np.int32(2**30 + np.arange(20)), np.arange(20) < 5],
    ids=["float64", "int64", "int32", "bool"],
)
def test_a_key_is_scaled_at_its_own_precision_on_episodes_and_batches(values, tmp_path):
    ep.stats(of(values), ["x"]).save(tmp_path / "stats.json")
    stage = ep.normalize(ep.Stats.load(tmp_path / "stats.json"))
    scaled = (of(values) | stage).peek()["x"][:]
    np.testing.assert_allclose(scaled, (values - values.mean()) / values.std(), atol=1e-5)
    batch = (of(values) | ep.segment(None) | ep.batch(20) | ep.collate() | stage).peek()
    np.testing.assert_array_equal(batch["x"], scaled, strict=True)
    np.testing.assert_allclose(stage.inverse("x", batch["x"]), values, rtol=0, atol=1e-4)


def test_an_idle_channel_is_scaled_by_its_range_if_its_jitter_is_rounding():
    action = np.float32([*1e-9 * rng.normal(size=995), 1, 1, 1, 1, 1])
    found = ep.stats(of(action), ["x"])
    np.testing.assert_allclose(ep.normalize(found, "quantiles").forward("x", [0, 1]), [-1, 1], atol=1e-6)
    assert ep.normalize(found, "quantiles", max_scaled=np.inf).forward("x", [1]) > 1e6


@pytest.mark.parametrize(("jitter", "extreme"), [(1e-4, 1), (1, 1e9)])
def test_what_may_be_jitter_or_an_outlier_is_refused(jitter, extreme):
    found = ep.stats(of(np.float32([*jitter * rng.normal(size=999), extreme])), ["x"])
    with pytest.raises(ep.DataError, match=r'Element 0 of "x" .*by="range".*max_scaled='):
        ep.normalize(found, "quantiles")


def test_stored_statistics_that_are_not_finite_spoil_only_their_key(tmp_path):
    force = {"mean": [np.nan, 1], "std": [np.inf, 1], "max": [None, 2]}
    (tmp_path / "a").write_text(json.dumps({"force": force, "note": {}, "x": {"mean": [1], "std": [2]}}))
    found = ep.Stats.load(tmp_path / "a")
    assert ep.normalize(found, {"x": "std"}).forward("x", [5]) == 2
    assert ep.normalize(found, unscaled={"force": [0]}).forward("force", [3, 3]).tolist() == [3, 2]
    with pytest.raises(ValueError, match=r'"force" .* not finite'):
        ep.normalize(found)


def test_the_statistics_are_copied_to_a_device_once(monkeypatch):
    stage, values = ep.normalize(ep.stats(of(np.float32([1, 3])), ["x"])), torch.ones(4)
    with torch.inference_mode():
        stage.forward("x", values)
    monkeypatch.delattr(torch, "tensor")
    stage.forward("x", values.requires_grad_()).sum().backward()
    assert values.grad.tolist() == [1] * 4
