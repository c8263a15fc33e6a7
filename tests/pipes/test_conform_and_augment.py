import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import episodepipes as ep
from episodepipes.transforms import random_shift
from support import check_resumes, plain


def robot(length=40, **shapes):
    arrays = {
        key: np.full((length, *shape), 7, np.uint8 if len(shape) == 3 else float) for key, shape in shapes.items()
    }
    return ep.source([ep.Episode.from_arrays(arrays, id="arm")])


def mixed():
    alike = ep.conform({"top": (6, 6, 3), "wrist": (6, 6, 3), "action": (4,)}, optional=["wrist"])
    sources = robot(top=(12, 16, 3), wrist=(3, 8, 8), action=(4,)), robot(10, top=(6, 6, 3), action=(2,))
    return (
        ep.mix([one | alike | ep.segment(None) | ep.shuffle() for one in sources], [0.8, 0.2])
        | ep.batch(10)
        | ep.collate()
    )


def test_two_robots_of_which_one_lacks_a_camera():
    batch = {key: torch.cat([batch[key] for batch in mixed()]) for key in mixed().peek()}
    first = batch["source"] == 0
    assert first.sum() == 40 and len(first) == 50
    assert torch.equal(batch["wrist_mask"], first) and batch["top_mask"].all() and (batch["top"] == 7).all()
    assert torch.equal(batch["wrist"], 7 * first.byte()[:, None, None, None].expand(50, 6, 6, 3))
    assert batch["action_mask"].tolist() == [[True, True, wide, wide] for wide in first.tolist()]
    assert torch.equal(batch["action"], 7.0 * batch["action_mask"])
    check_resumes(mixed)


def test_a_picture_can_keep_its_proportions():
    episode = (robot(top=(4, 16, 3)) | ep.conform({"top": (3, 8, 8)}, fit="pad")).peek()
    assert episode["top_mask"][0].tolist() == [[row in (3, 4)] * 8 for row in range(8)]
    assert np.array_equal(episode["top"][0], np.stack([7 * episode["top_mask"][0]] * 3))


def test_resizing_is_torchvisions(monkeypatch):
    # On any other processor, torchvision 0.22 takes bytes through floats, which round differently.
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    frames = np.random.default_rng(0).integers(0, 255, (2, 20, 30, 3), np.uint8)
    episode = (ep.source([ep.Episode.from_arrays({"top": frames})]) | ep.conform({"top": (3, 8, 9)})).peek()
    assert np.array_equal(episode["top"][:], v2.Resize((8, 9))(torch.tensor(frames).movedim(-1, 1)))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (ep.conform({"action": (3,)}), r"float64 \[4\], which float32 \[3\] cannot hold"),
        (ep.conform({"action": (4,)}, dtypes={"action": int}), "another dtype"),
        (ep.conform({"top": (6, 6, 1)}), "another shape"),
        (ep.conform({"tpo": (6, 6, 3)}), 'no key "tpo"'),
    ],
)
def test_nothing_is_cut_or_made_up_unasked(stage, message):
    with pytest.raises(ep.DataError, match=message):
        (robot(top=(6, 6, 3), action=(4,)) | stage | ep.batch(1) | ep.collate()).peek()


PICTURE = np.random.default_rng(0).integers(0, 255, (12, 12, 3), np.uint8)
TRANSFORMS = [
    random_shift(3),
    v2.Compose([v2.RandomResizedCrop(8), v2.ColorJitter(0.5, 0.5, 0.5, 0.2)]),
    v2.RandomChoice([v2.RandomRotation(40), v2.RandomErasing(1, value="random"), v2.RandAugment()]),
]


def stills(transform, size=4, shard=None, **options):
    """Every step of every key is one picture, so all differences come from the draws."""
    episode = ep.Episode.from_arrays({"obs": {key: np.stack([PICTURE] * 36) for key in "ab"}})
    batches = ep.source([episode]) | ep.segment(3) | (shard or ep.shard()) | ep.batch(size) | ep.collate(**options)
    return batches | ep.augment(transform, ["obs/a", "obs/b"], time_first=options.get("time_first", False))


def rows(pipe):
    return [row for batch in pipe for row in batch["obs/a"].tolist()]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_one_draw_for_a_rows_steps_and_keys(transform, workers):
    before = torch.get_rng_state()
    pipe = stills(transform, **workers)
    assert all(torch.equal(batch["obs/a"], batch["obs/b"]) for batch in pipe)
    second, first = rows(pipe), rows(stills(transform, workers=0))
    assert all(row == [row[0]] * 3 for row in first) and len(set(map(str, first))) > 6
    assert first == rows(stills(transform, **workers)) != second
    assert torch.equal(torch.get_rng_state(), before)


def test_draws_outlast_a_resume_at_another_batch_and_world_size():
    whole, pipe = rows(stills(TRANSFORMS[1])), stills(TRANSFORMS[1])
    next(iter(pipe))
    for rank in range(2):
        resumed = stills(TRANSFORMS[1], 3, ep.shard(rank=rank, world_size=2))
        resumed.load_state_dict(pipe.state_dict())
        assert rows(resumed) == whole[4 + rank :: 2]
    check_resumes(lambda: stills(TRANSFORMS[0]))


def test_batches_that_were_counted_anew_share_no_draws():
    batches = ep.source([{"x": torch.zeros(4, 1, 2, 2)}] * 5) | ep.augment(lambda row: row + torch.rand(()), ["x"])
    assert len({value for batch in batches for value in batch["x"][:, 0, 0, 0].tolist()}) == 20


def test_nested_and_time_first():
    batch = stills(TRANSFORMS[0], nested=True, time_first=True).peek()
    assert plain(batch["obs"]["a"].transpose(0, 1)) == rows(stills(TRANSFORMS[0]))[:4]


def test_a_shift_is_a_crop_of_the_picture_padded_with_its_edge():
    picture = torch.arange(20).reshape(1, 4, 5)
    padded = np.pad(picture, ((0, 0), (2, 2), (2, 2)), "edge")
    shifted = (ep.source([{"x": picture.expand(400, 1, 4, 5)}]) | ep.augment(random_shift(2), ["x"])).peek()["x"]
    crops = {str(padded[:, y : y + 4, x : x + 5].tolist()) for y in range(5) for x in range(5)}
    assert set(map(str, shifted.tolist())) == crops


@pytest.mark.cuda
def test_on_the_batchs_device():
    pipe = ep.source([{"x": torch.tensor(PICTURE).expand(4, 12, 12, 3)}])
    stage = ep.augment(random_shift(2), ["x"])
    on_gpu = (pipe | ep.prefetch("cuda") | stage).peek()["x"]
    assert on_gpu.is_cuda and torch.equal(on_gpu.cpu(), (pipe | stage).peek()["x"])


@pytest.mark.parametrize("steps", [16, 48, 64, 80])
def test_frames_with_no_channel_axis_keep_their_steps(steps):
    batches = robot(steps, depth=(48, 64)) | ep.segment(steps) | ep.batch(1) | ep.collate()
    assert (batches | ep.augment(v2.RandomCrop(32), ["depth"])).peek()["depth"].shape == (1, steps, 32, 32)


def test_an_axis_that_may_be_channels_or_width_must_be_named():
    batches = ep.source([{"x": torch.zeros(1, 64, 48, 40)}])
    with pytest.raises(ValueError, match='channels="last"'):
        (batches | ep.augment(v2.RandomCrop(32), ["x"])).peek()
    for channels, shape in [("first", (1, 64, 32, 32)), ("last", (1, 32, 32, 40))]:
        assert (batches | ep.augment(v2.RandomCrop(32), ["x"], channels=channels)).peek()["x"].shape == shape
