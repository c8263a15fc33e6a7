import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

import episodepipes as ep
from episodepipes.tensors import augmentations
from episodepipes.transforms import color_jitter, random_crop, random_resized_crop, random_shift

ALL = [random_crop(9, 11), random_shift(3), random_resized_crop(8, 10), color_jitter(0.4, 0.4, 0.4, 0.2)]


def pictures(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def augmented(transform, images, **options):
    return (ep.source([{"a": images, "b": images}]) | ep.augment(transform, ["a", "b"], **options)).peek()


@pytest.mark.parametrize("transform", ALL, ids=repr)
@pytest.mark.parametrize("shape", [(5, 2, 3, 12, 16), (5, 2, 12, 16, 3)])
@pytest.mark.parametrize("time_first", [False, True])
def test_a_batch_at_once_equals_its_rows_one_by_one(transform, shape, time_first):
    images = pictures(*shape)
    whole = augmented(transform, images, time_first=time_first)
    by_row = augmented(lambda row: transform(row), images, time_first=time_first)
    assert torch.equal(whole["a"], by_row["a"]) and torch.equal(whole["a"], whole["b"])
    assert whole["a"].is_contiguous() and torch.equal(images, pictures(*shape))


@pytest.mark.parametrize("transform", ALL, ids=repr)
def test_steps_share_a_draw_and_rows_do_not(transform):
    made = augmented(transform, pictures(3, 12, 16).expand(6, 2, 3, 12, 16))["a"]
    assert torch.equal(made[:, 0], made[:, 1]) and len(made[:, 0].unique(dim=0)) > 3


def test_a_crop_reaches_every_place():
    made = augmented(random_crop(1, 2), torch.arange(12).reshape(1, 3, 4).expand(200, 1, 3, 4), channels="first")["a"]
    assert set(made[..., 0].flatten().tolist()) == {0, 1, 2, 4, 5, 6, 8, 9, 10}


def test_what_a_gpu_runs_equals_what_a_cpu_runs():
    images, boxes = pictures(3, 2, 3, 20, 24), torch.tensor([[0, 0, 20, 24], [5, 7, 4, 5], [11, 1, 9, 22]])
    crop = random_resized_crop(8, 10)
    expected = [
        functional.resized_crop(row.float(), *box, [8, 10]) for row, box in zip(images, boxes.tolist(), strict=True)
    ]
    for form in crop._resize_each, crop._resize_by_matrices:
        torch.testing.assert_close(form(images.float(), boxes), torch.stack(expected), atol=0.01, rtol=0)
    corners = boxes[:, :2]
    assert torch.equal(
        augmentations._index_windows(images, corners, 6, 7), augmentations._cut_windows(images, corners, 6, 7)
    )


@pytest.mark.cuda
@pytest.mark.parametrize("transform", ALL, ids=repr)
def test_on_a_gpu(transform):
    images = pictures(5, 2, 3, 12, 16)
    made = augmented(transform, images.cuda())["a"]
    assert made.is_cuda and (made.cpu().int() - augmented(transform, images)["a"]).abs().max() <= 2


def test_colours_change_as_in_torchvision():
    images, factors = pictures(2, 3, 3, 12, 16) / 255, torch.tensor([[1.3, 0.7, 1.2, -0.3], [0.6, 1.4, 0.5, 0.45]])
    made = color_jitter(1, 1, 1, 0.5)._apply(images, factors)
    steps = (
        functional.adjust_brightness,
        functional.adjust_contrast,
        functional.adjust_saturation,
        functional.adjust_hue,
    )
    for row, found, own in zip(images, made, factors.tolist(), strict=True):
        for step, factor in zip(steps, own, strict=True):
            row = step(row, factor)
        torch.testing.assert_close(found, row, atol=1e-4, rtol=0)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="does not fit pictures of 4 by 4"):
        random_crop(5, 2)(torch.zeros(3, 4, 4))
    with pytest.raises(ValueError, match="color_jitter takes"):
        color_jitter(0.1)(torch.zeros(1, 4, 4))
    with pytest.raises(ValueError, match="hue is from"):
        color_jitter(hue=0.6)
    with pytest.raises(ValueError, match="least, most"):
        random_resized_crop(4, 4, scale=(1, 0.5))


@pytest.mark.parametrize("transform", [*ALL, v2.GaussianBlur(3), v2.RandomRotation(30)], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autocast_changes_no_augmentation(transform, dtype):
    images = (pictures(2, 3, 12, 16) / 255).to(dtype)
    expected = augmented(transform, images)["a"]
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(augmented(transform, images)["a"], expected, rtol=0, atol=0)
        assert torch.is_autocast_enabled("cpu")


def test_autocast_rounds_no_depth():
    def copy(values):
        return (torch.tensor(values) @ torch.eye(1)).numpy()

    episodes = ep.source([ep.Episode.from_arrays({"depth": np.float32([[5003]])})]) | ep.derive("copy", copy, ["depth"])
    steps = (
        episodes | ep.segment(None) | ep.batch(1) | ep.collate([ep.Field("depth", transform=copy), "copy"], workers=0)
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert (batch := steps.peek())["depth"].item() == batch["copy"].item() == 5003
        cropped = random_resized_crop(8, 8)(torch.full((1, 20, 20), 5003).to(torch.uint16))
    assert cropped.int().unique().tolist() == [5003]


class OlderTorch(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert not (func.__name__.endswith("_like") and "generator" in (kwargs or {})), "that needs torch 2.10"
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("like", "plain"),
    [
        (torch.rand_like, lambda row: torch.rand(row.shape)),
        (v2.GaussianNoise(sigma=1, clip=False), lambda row: torch.randn(row.shape)),
        (lambda row: torch.randint_like(row, 9, dtype=torch.int64), lambda row: torch.randint(9, row.shape)),
        (lambda row: torch.randint_like(row, 3, high=9).long(), lambda row: torch.randint(3, 9, row.shape)),
    ],
)
def test_draws_in_the_shape_of_a_row_are_seeded_on_every_torch(like, plain):
    images = torch.zeros(2, 3, 8, 8)
    with OlderTorch():
        assert torch.equal(augmented(like, images)["a"], augmented(plain, images)["a"])
