"""Ready transforms for a `Field`. Each takes and gives an array of steps, `[N, ...]`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from episodepipes.core.arrays import Array

__all__ = ["channels_first", "channels_last", "flip_channels", "resize", "scale_pixels"]

_IN_CACHE = 512 * 1024  # bytes that stay in a core's cache over several passes


def channels_first(images: Array) -> Array:
    """`[N, H, W, C]` to `[N, C, H, W]`.

    >>> channels_first(np.zeros((1, 4, 5, 3))).shape
    (1, 3, 4, 5)
    """
    return images.transpose(0, 3, 1, 2)


def channels_last(images: Array) -> Array:
    """`[N, C, H, W]` to `[N, H, W, C]`."""
    return images.transpose(0, 2, 3, 1)


def flip_channels(images: Array) -> Array:
    """BGR to RGB or back, for `[N, H, W, C]`."""
    return images[..., ::-1]


@dataclass(frozen=True)
class scale_pixels:
    """Bytes to float32 in [low, high], as `x / 255 * (high - low) + low`.

    It makes a batch four times as large, so scaling on the GPU instead is often faster.

    >>> scale_pixels(-0.5, 0.5)(np.uint8([0, 255]))
    array([-0.5,  0.5], dtype=float32)
    """

    low: float = 0.0
    high: float = 1.0

    def __call__(self, images: Array) -> Array:
        if images.dtype != np.uint8:
            raise TypeError(f"scale_pixels takes uint8, not {images.dtype}.")
        scaled = np.empty(images.shape, np.float32)
        self._into(images, scaled)
        return scaled

    def _into(self, images: Array, out: Array) -> None:
        some = max(_IN_CACHE // max(out[:1].nbytes, 1), 1)
        for first in range(0, len(out), some):
            part = out[first : first + some]
            part[...] = np.ascontiguousarray(images[first : first + some])  # bytes are quicker to reorder than floats
            if self.high - self.low in (1, 2):  # these round alike in one step
                part /= 255 / (self.high - self.low)
            else:
                part /= 255
                part *= self.high - self.low
            part += self.low


@dataclass(frozen=True)
class resize:
    """`[N, C, H, W]` to `[N, C, height, width]`, antialiased, in the same dtype.

    >>> resize(2, 3)(np.zeros((1, 3, 8, 8), np.uint8)).shape
    (1, 3, 2, 3)
    """

    height: int
    width: int
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"

    def __call__(self, images: Array) -> Array:
        from torchvision.transforms import v2  # takes seconds to import

        if images.ndim != 4 or images.shape[3] <= 4 < images.shape[1]:
            raise ValueError(f"resize takes [N, C, H, W], not {list(images.shape)}; put channels_first before it.")
        tensor = torch.from_numpy(images.copy("K"))  # torch has no read-only tensors
        mode = v2.InterpolationMode(self.interpolation)
        resized: Array = v2.functional.resize(tensor, [self.height, self.width], mode).numpy()
        return resized
