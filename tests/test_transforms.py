import numpy as np
import pytest
import torch

from episodepipes import transforms

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), np.uint8)


def test_channel_orders():
    first = transforms.channels_first(IMAGES)
    assert first[1, 2, 3, 4] == IMAGES[1, 3, 4, 2] and (transforms.channels_last(first) == IMAGES).all()
    assert (transforms.flip_channels(IMAGES)[..., 0] == IMAGES[..., 2]).all()


def test_scaling_gives_the_bits_that_torch_gives():
    pixels = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(
        transforms.scale_pixels(-1, 1)(pixels.numpy()), pixels.div(255).mul(2).sub(1).numpy(), strict=True
    )
    np.testing.assert_array_equal(transforms.scale_pixels(-0.5, 0.5)(pixels.numpy()), pixels / 255 - 0.5)
    with pytest.raises(TypeError, match="not float64"):
        transforms.scale_pixels()(np.ones(2))


@pytest.mark.parametrize("steps", [0, 3, 8, 9, 30])
def test_causal_windows(steps):
    frames, sizes = np.random.default_rng(0).integers(0, 256, (steps, 3, 2), np.uint8), []

    def encoder(windows):
        assert windows.shape[1:] == (8, 3, 2) and (steps < 8 or np.shares_memory(windows, frames))
        sizes.append(len(windows))
        return torch.tensor(windows[:, [0, -1], 0, 0], dtype=torch.bfloat16).requires_grad_()

    rows = transforms.causal_windows(encoder, batch_size=5)(frames)
    assert (rows.shape, rows.dtype) == ((steps, 2), np.float32) and max(sizes) <= 5
    assert rows.tolist() == [[0, 0] if t < 7 else frames[[t - 7, t], 0, 0].tolist() for t in range(steps)]
    with pytest.raises(ValueError, match=r"gave shape \[\] for"):
        transforms.causal_windows(np.sum)(frames)


def test_resize():
    first = transforms.channels_first(IMAGES)
    np.testing.assert_array_equal(transforms.resize(3, 4, "nearest")(first), first[..., ::2, ::2], strict=True)
    with pytest.raises(ValueError, match="put channels_first before it"):
        transforms.resize(3, 4)(IMAGES)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"])
def test_bicubic_overshoot_is_clamped(dtype):
    limits = np.iinfo(dtype)
    edge = np.array([limits.min] * 4 + [limits.max] * 4, dtype) * np.ones((1, 1, 8, 1), dtype)
    row = transforms.resize(8, 21, "bicubic")(edge)[0, 0, 0]
    middle = (limits.min + limits.max) / 2
    assert row.dtype == dtype and (row[:10] < middle).all() and (row[11:] > middle).all() and row[7] == limits.min
