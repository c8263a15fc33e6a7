import random

import numpy as np
import pytest
import torch

import episodepipes as ep
from support import Broken, Counted, arrays, episodes, plain, write_npz


def one_batch(windows, *arguments, **options):
    return (windows | ep.batch(999) | ep.collate(*arguments, **options)).peek()


def by_hand(segments, field):
    """A field's values and mask, one cell at a time."""
    width = max(segment.length or 1 for segment in segments)
    values, mask = [], []
    for segment in segments:
        stored, length = segment.episode[field.key][:], len(segment.episode)
        stored = field.transform(stored) if field.transform else stored
        for t in range(width):
            for offset in np.atleast_1d(field.offsets):
                step, end = segment.start + t + offset, len(stored) if offset > 0 else length
                real = t < (segment.length or 1) and 0 <= step - offset < length and 0 <= step < end
                mask.append(real and not segment.masked)
                filled = (real or field.pad == "edge") and not segment.masked
                values.append(stored[min(max(step, 0), end - 1)] if filled else np.zeros_like(stored[0]))
    lead = (len(segments), *([width] if segments[0].length else []), *np.shape(field.offsets))
    return np.array(values, field.dtype).reshape(*lead, *values[0].shape), np.reshape(mask, lead)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """The same episodes, whose images have an extra row, behind each kind of column."""
    folder = tmp_path_factory.mktemp("stores")
    data = [{"x": arrays(n, size)["x"], "image": arrays(n, size + 1, 96)["image"]} for n, size in enumerate((14, 1, 9))]
    found = {"memory": [ep.Episode.from_arrays(episode, length_from="x") for episode in data]}
    for save in (np.savez, np.savez_compressed):
        for number, episode in enumerate(data):
            save(folder / f"{save.__name__}-{number}.npz", **episode)
        found[save.__name__] = list(ep.list_files(folder, f"{save.__name__}-*") | ep.read_npz(length_from="x"))
    return found


@pytest.mark.parametrize("store", ["memory", "savez", "savez_compressed"])
@pytest.mark.parametrize("seed", range(60))
def test_every_way_of_gathering_agrees_with_doing_it_by_hand(stores, store, seed):
    rng = random.Random(seed)
    length, tidy, time_first = rng.choice([None, 1, 3, 6]), rng.random() < 0.4, rng.random() < 0.3
    segments = [
        ep.Segment(stores[store][0], rng.randrange(1, 7), length)
        if tidy
        else ep.Segment(
            rng.choice(stores[store]),
            rng.randrange(-4, 12),
            length and rng.choice([length] * 5 + [2]),
            rng.random() < 0.1,
        )
        for _ in range(rng.randrange(1, 7))
    ]
    fields = {
        f"field {number}": ep.Field(
            rng.choice(["x", "image", "image"]),
            rng.choice([0, 0, 0, 1, -1, [0], [-2, 0, 1], range(4)]),
            pad=rng.choice(["zero", "edge"]),
            transform=rng.choice([(), (), lambda steps: steps // 2 + 1]),
            dtype=rng.choice([None, None, "float32"]),
            mask=f"mask {number}",
        )
        for number in range(rng.choice([1, 1, 3]))
    }
    stage = ep.collate(fields, time_first=time_first, workers=0, cache_bytes=rng.choice([0, 2**26, 2**26]))
    for batch in ep.source([segments] * 2) | stage:  # the second finds its blocks cached, and its memory dirty
        for name, field in fields.items():
            for got, wanted in zip((batch[name], batch[field.mask]), by_hand(segments, field), strict=True):
                assert got.is_contiguous()
                np.testing.assert_array_equal(
                    got, wanted.swapaxes(0, 1) if time_first and length else wanted, strict=True
                )
                got.fill_(1)
        wanted = by_hand(segments, ep.Field("x"))[1]
        np.testing.assert_array_equal(batch["mask"], wanted.T if time_first else wanted, strict=True)


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_scaling_straight_into_the_batch_agrees_with_the_transform(stores, time_first, dtype):
    steps = [ep.transforms.flip_channels, ep.transforms.channels_first, ep.transforms.scale_pixels(-1, 2)]
    segments = [ep.Segment(stores["savez"][owner], start, 6) for owner, start in [(0, -2), (0, 3), (2, 6), (1, 0)]]
    field = ep.Field("image", transform=steps, dtype=dtype)
    got = (ep.source([segments]) | ep.collate([field], time_first=time_first)).peek()["image"]
    plainly = ep.Field("image", transform=lambda x: steps[1](steps[0](x)).astype("f4") / 255 * 3 - 1, dtype=dtype)
    wanted = by_hand(segments, plainly)[0]
    np.testing.assert_array_equal(got, wanted.swapaxes(0, 1) if time_first else wanted, strict=True)


def test_batches_are_identical_on_any_workers(tmp_path, workers):
    fields = {"x": ep.Field("x", range(3), mask="real"), "image": "image", "y": ep.Field("y", 1, dtype=torch.half)}
    windows = write_npz(tmp_path, 30, 5, 22, side=64) | ep.read_npz() | ep.derive("y", np.negative, "x")
    batches = windows | ep.segment(6, stride=2, pad="both") | ep.shuffle() | ep.batch(4)
    got, wanted = (
        list(batches | ep.collate(fields, **workers)),
        list(batches | ep.collate(fields, workers=0, cache_bytes=2**30)),
    )
    assert len(got) == 10
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        (["x"], range(9)),
        ({"a": "x", "b": ep.Field("x", [1, 2])}, range(11)),
        ([ep.Field("x", 2)], range(2, 11)),
        ([ep.Field("x", transform=abs)], range(9)),
    ],
)
def test_overlapping_rows_read_each_step_once_and_other_keys_not_at_all(fields, steps):
    x, other = Counted(np.zeros((20, 4096))), Counted(np.zeros(20))
    windows = ep.source([ep.Episode("e", 20, {"x": x, "other": other})]) | ep.segment(5, 1) | ep.take(5) | ep.shuffle()
    one_batch(windows, fields)
    assert sorted(x.seen) == list(steps) and other.seen == []


def test_a_block_is_decoded_once_a_batch_without_a_cache():
    calls = []
    derived = episodes(9, 9) | ep.derive("y", lambda x: calls.append(1) or x, "x") | ep.segment(2) | ep.shuffle()
    for fields in (["y"], [ep.Field("y", [0, 1])]):
        calls.clear()
        one_batch(derived, fields, cache_bytes=0)
        assert len(calls) == 2


def test_text_stays_a_list_and_meta_has_no_time_axis():
    meta = {"task": "walk", "goal": [1.0, 2.0]}
    episode = ep.Episode.from_arrays({"word": ["a", "bcd", "e"], "obs": {"x": [1, 2, 3]}}, meta=meta)
    windows = ep.source([episode]) | ep.segment(2, pad="end")
    assert plain(one_batch(windows, ["word", "task", "goal", "obs/x"], nested=True, mask=None, segment_id="id")) == {
        "word": [["a", "bcd"], ["e", ""]],
        "task": ["walk", "walk"],
        "goal": [[1, 2], [1, 2]],
        "obs": {"x": [[1, 2], [3, 0]]},
        "id": [[0, 0], [0, 2]],
    }
    with pytest.raises(ep.DataError, match="is meta, so it has no offsets"):
        one_batch(windows, [ep.Field("goal", 1)])


def test_whole_episodes_are_padded_to_the_longest():
    batch = one_batch(episodes(1, 0, 3), ["x"], time_first=True)
    assert plain(batch["x"]) == [[0, 0, 2000], [0, 0, 2001], [0, 0, 2002]] and plain(batch["mask"].sum(0)) == [1, 0, 3]


def test_a_frame_stack_goes_into_the_channels():
    field = ep.Field("image", [-2, -1, 0], pad="edge", transform=ep.transforms.channels_first, stack=True)
    stacks = one_batch(episodes(3) | ep.segment(None), [field])["image"]
    frames = arrays(0, 3)["image"].transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(stacks, [np.concatenate(frames[i]) for i in ([0, 0, 0], [0, 0, 1], [0, 1, 2])])


def test_padding_comes_after_the_transform_and_the_cast():
    field = ep.Field(
        "image", transform=[ep.transforms.flip_channels, ep.transforms.scale_pixels(-1, 1)], dtype=torch.bfloat16
    )
    images = one_batch(episodes(1) | ep.segment(2, pad="end"), [field])["image"][0]
    wanted = torch.from_numpy(arrays(0, 1)["image"][0]).flip(-1).div(255).mul(2).sub(1).bfloat16()
    assert images[0].equal(wanted) and not images[1].any()


def test_a_transform_cannot_damage_shared_steps():
    with pytest.raises(ValueError, match=r'read-only\nwhile transforming "x" of 0'):
        one_batch(episodes(3), [ep.Field("x", transform=lambda x: np.negative(x, out=x))])
    with pytest.raises(ValueError, match=r"made shape \[2\] of 3 steps"):
        one_batch(episodes(3), [ep.Field("x", transform=np.diff)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ep.collate(["mask"]),
        lambda: ep.collate(["x", ep.Field("x", 1)]),
        lambda: ep.collate([ep.Field("x", mask="x")]),
        lambda: ep.collate(["a", "a/b"], nested=True),
        lambda: one_batch(episodes(2) | ep.rename({"x": "segment_id"})),
    ],
)
def test_a_name_clash_is_an_error(make):
    with pytest.raises(ValueError, match="two entries named"):
        make()


@pytest.mark.parametrize("size", [1, 2], ids=["across batches", "within one"])
@pytest.mark.parametrize(
    ("second", "fields", "message"),
    [
        ({"x": np.zeros((2, 4))}, ["x"], r'b.npz: a step of "x" is float64 \[4\], but in .*a.npz it is float64 \[3\]'),
        ({"x": np.zeros((2, 1))}, [ep.Field("x", [0, 1])], r'b.npz: a step of "x" is float64 \[1\], but in .*a.npz'),
        ({"x": np.zeros((2, 3), "f2")}, ["x"], r"b.npz: .* float16 \[3\], but .*; give its Field a dtype"),
        ({"y": np.zeros(2)}, ["x"], r'b.npz: no key "x"; it has "y"'),
        ({"x": np.zeros((2, 3)), "y": np.zeros(2)}, None, r'b.npz: has the keys "x", "y", but .*a.npz has "x"'),
        ({"x": np.zeros(()), "y": np.zeros(2)}, ["x"], r'b.npz: "x" is not one value a step, as it is in .*a.npz'),
    ],
)
def test_episodes_that_differ_are_named(tmp_path, size, second, fields, message, workers):
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 3)))
    np.savez(tmp_path / "b.npz", **second)
    with pytest.raises(ep.DataError, match=message):
        list(ep.list_files(tmp_path) | ep.read_npz() | ep.batch(size) | ep.collate(fields, **workers))


@pytest.mark.parametrize("side", [8, 96], ids=["staged", "by row"])
def test_a_transform_or_dtype_can_make_episodes_alike(side):
    made = [
        ep.Episode.from_arrays({"x": np.full((4, 3, side + n, side), 7 + n, t)}) for n, t in enumerate(["u1", "f4"])
    ]
    batch = one_batch(ep.source(made), [ep.Field("x", transform=ep.transforms.resize(4, 5), dtype="float32")])
    torch.testing.assert_close(batch["x"], torch.tensor([7.0, 8.0]).view(2, 1, 1, 1, 1).expand(2, 4, 3, 4, 5))


def test_what_torch_cannot_hold_is_named():
    source = ep.source([ep.Episode.from_arrays({"when": np.zeros(2, "M8[s]"), "big": np.array([1, 2], ">i4")}, id="e")])
    assert plain(one_batch(source, ["big"])["big"]) == [[1, 2]]
    with pytest.raises(ep.DataError, match=r'e: torch has no dtype for the datetime64\[s\] of "when"'):
        one_batch(source)


def test_collate_says_what_it_takes():
    with pytest.raises(TypeError, match=r"put batch\(\) before it"):
        list(episodes(2) | ep.segment(2) | ep.collate())
    with pytest.raises(TypeError, match="default_collate"):
        one_batch(ep.source([{"x": 1}]))


def with_broken(error, *good):
    made = [ep.Episode.from_arrays({"x": arrays(0, 4)["x"]}) for _ in good]
    return ep.source([ep.Episode("bad", 4, {"x": Broken(4, error)}), *made]) | ep.segment(2)


def test_failed_rows_are_masked_within_a_budget_and_reported(workers):
    batches = with_broken(ValueError("torn"), "good") | ep.batch(3)
    pipe = batches | ep.collate(max_errors=2, **workers)
    with pytest.warns(ep.DataWarning, match='Skipped bad: "x", steps .* raised ValueError'):
        found = plain(pipe)
    assert found[0] == {
        "x": [[0, 0], [0, 0], [0, 1]],
        "mask": [[False, False], [False, False], [True, True]],
        "segment_id": [[-1, -1], [-1, -1], [1, 0]],
    }
    assert len(found) == len(pipe.skipped) == 2
    with pytest.raises(ep.DataError, match="More than max_errors=1 rows failed"), pytest.warns(ep.DataWarning):
        list(batches | ep.collate(max_errors=1, **workers))


def test_skipping_never_gives_an_epoch_of_nothing(workers):
    with pytest.raises(ep.DataError, match="Every row of the epoch failed"), pytest.warns(ep.DataWarning):
        list(with_broken(ValueError()) | ep.batch(1) | ep.collate(max_errors=99, **workers))


def test_an_io_error_is_never_skipped():
    with pytest.raises(ep.StorageError):
        one_batch(with_broken(TimeoutError(), "good"), max_errors=99)


def test_objects_in_a_batch_are_its_own(tmp_path):
    np.savez(tmp_path / "0.npz", info=np.array([{"a": [1]}] * 2))
    pipe = ep.list_files(tmp_path) | ep.read_npz() | ep.batch(1) | ep.collate()
    pipe.peek()["info"][0][0]["a"].clear()
    assert pipe.peek()["info"] == [[{"a": [1]}] * 2]


class Travelling:
    """A transform that counts how often it is pickled."""

    trips = 0

    def __call__(self, values):
        return values

    def __reduce__(self):
        Travelling.trips += 1
        return Travelling, ()


def test_worker_processes_get_the_fields_once_and_not_with_each_job(monkeypatch):
    monkeypatch.setattr(Travelling, "trips", 0)
    windows = ep.source([ep.Episode.from_arrays({"x": np.arange(20)})]) | ep.segment(1) | ep.batch(1)
    batches = windows | ep.collate([ep.Field("x", transform=Travelling())], workers=1, executor="processes")
    assert [batch["x"].item() for batch in batches] == list(range(20))
    assert Travelling.trips <= 1
