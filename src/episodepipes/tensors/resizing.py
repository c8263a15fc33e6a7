"""Resizing arrays of pictures, to the pixels that torchvision gives."""

from __future__ import annotations

from typing import Any

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.libraries import torch, torchvision_v2
from episodepipes.tensors.autocast import without_autocast


def resize_pictures(images: Array, height: int, width: int, interpolation: str = "bilinear") -> Array:
    """Resize `[..., C, H, W]` into a new array, antialiased, in the same dtype and clamped to its range."""
    # torchvision takes whole numbers other than bytes through float32, and casts them back without clamping.
    whole = images.dtype.kind in "iu" and images.dtype != np.uint8
    working = np.result_type(images.dtype, np.float32) if whole else images.dtype
    unchanged = images.shape[-2:] == (height, width)  # torchvision then returns its input
    copy = unchanged or not images.flags.writeable or min(images.strides) < 0  # torch has no such tensors
    tensor = torch.from_numpy(images.astype(working, "K", copy=copy))
    with without_autocast():
        resized: Array = _resize_tensor(tensor, [height, width], interpolation).numpy()
    return _round_to(resized, images.dtype) if whole else resized


def _resize_tensor(images: torch.Tensor, size: list[int], interpolation: str) -> Any:
    if images.dtype == torch.uint8 and interpolation == "bilinear" and images.ndim == 4 and images.numel():
        # As torchvision gives, which takes seconds to import, and whose checks cost a third as much again.
        return torch.nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    return torchvision_v2.functional.resize(images, size, torchvision_v2.InterpolationMode(interpolation))


def _round_to(values: Array, dtype: np.dtype[Any]) -> Array:
    limits = np.iinfo(dtype)
    most = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)  # which float64 rounds up
    return values.round().clip(float(limits.min), float(most)).astype(dtype)
