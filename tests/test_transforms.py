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


def test_resize():
    first = transforms.channels_first(IMAGES)
    np.testing.assert_array_equal(transforms.resize(3, 4, "nearest")(first), first[..., ::2, ::2], strict=True)
    with pytest.raises(ValueError, match="put channels_first before it"):
        transforms.resize(3, 4)(IMAGES)
