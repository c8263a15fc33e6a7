"""Ready transforms for a `Field`, which take and give an array of steps, and some for `derive` and `augment`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from episodepipes.base.errors import at_least
from episodepipes.core.arrays import Array, as_array
from episodepipes.tensors.augmentations import color_jitter, random_crop, random_resized_crop, random_shift
from episodepipes.tensors.resizing import resize_pictures

__all__ = [
    "causal_windows",
    "channels_first",
    "channels_last",
    "color_jitter",
    "flip_channels",
    "random_crop",
    "random_resized_crop",
    "random_shift",
    "resize",
    "scale_pixels",
]

_IN_CACHE = 2 * 2**20  # bytes that stay in the CPU's cache over several passes; with less, threads wait for the GIL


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
        scale_into(self, images, scaled)
        return scaled


def scale_into(scaling: scale_pixels, images: Array, out: Array) -> None:
    """Scale bytes straight into an array of float32."""
    some = max(_IN_CACHE // max(out[:1].nbytes, 1), 1)
    for first in range(0, len(out), some):
        part = out[first : first + some]
        part[...] = np.ascontiguousarray(images[first : first + some])  # bytes are quicker to reorder than floats
        if scaling.high - scaling.low in (1, 2):  # these round alike in one step
            part /= 255 / (scaling.high - scaling.low)
        else:
            part /= 255
            part *= scaling.high - scaling.low
        part += scaling.low


@dataclass(frozen=True)
class resize:
    """`[N, C, H, W]` to `[N, C, height, width]`, antialiased, in the same dtype and clamped to its range.

    >>> resize(2, 3)(np.zeros((1, 3, 8, 8), np.uint8)).shape
    (1, 3, 2, 3)
    """

    height: int
    width: int
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"

    def __call__(self, images: Array) -> Array:
        if images.ndim != 4 or images.shape[3] <= 4 < images.shape[1]:
            raise ValueError(f"resize takes [N, C, H, W], not {list(images.shape)}; put channels_first before it.")
        return resize_pictures(images, self.height, self.width, self.interpolation)


@dataclass(frozen=True)
class causal_windows:
    """For `derive`: row t is `encoder`'s result for the `size` frames that end at t, and earlier rows are zeros.

    `encoder` maps up to `batch_size` windows, `[N, size, ...]`, to an array or a tensor `[N, ...]`. The windows are a
    read-only view of the frames, not a copy.

    >>> causal_windows(lambda windows: windows.sum(1), size=3)(np.arange(5))
    array([0, 0, 3, 6, 9])
    """

    encoder: Callable[[Array], Any]
    size: int = 8
    batch_size: int = 8

    def __post_init__(self) -> None:
        at_least(1, size=self.size, batch_size=self.batch_size)

    def __call__(self, frames: Array) -> Array:
        if len(frames) < self.size:  # only the encoder can say how wide the zeros are
            return np.zeros_like(self(np.zeros((self.size, *frames.shape[1:]), frames.dtype))[: len(frames)])
        windows = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, self.size, axis=0), -1, 1)
        parts = []
        for first in range(0, len(windows), self.batch_size):
            some = windows[first : first + self.batch_size]
            parts.append(np.array(as_array(self.encoder(some))))  # an encoder may reuse its output
            if parts[-1].shape[:1] != (len(some),):
                raise ValueError(f"The encoder gave shape {list(parts[-1].shape)} for {len(some)} windows.")
        return np.concatenate([np.zeros((self.size - 1, *parts[0].shape[1:]), parts[0].dtype), *parts])
