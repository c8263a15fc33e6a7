"""Depth in millimetres, as LeRobot gives it."""

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import Array, Column, Computed, DataError, Layout
from episodepipes.libraries import torch

_LAST_CODE = 2**12 - 1


class DepthCodes(NamedTuple):
    """What a video's 12-bit codes stand for: even steps from `depth_min` to `depth_max` metres.

    With `use_log`, it is ln(depth + shift) that rises evenly.
    """

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    @classmethod
    def parse(cls, info: Mapping[str, Any]) -> "DepthCodes":
        codes = cls(**{name: value for name in cls._fields if (value := info.get(f"video.{name}")) is not None})
        if not codes.depth_min < codes.depth_max < math.inf or (
            codes.use_log and not codes.depth_min + codes.shift > 0
        ):
            raise DataError(f"a depth video has no usable range: {codes}")
        return codes


@lru_cache(maxsize=16)
def _millimetres(codes: DepthCodes) -> Array:
    """The depth of each code. LeRobot works in torch's float32; other arithmetic rounds a few codes the other way."""
    low, high = codes.depth_min, codes.depth_max
    if codes.use_log:
        low, high = math.log(low + codes.shift), math.log(high + codes.shift)
    metres = torch.arange(_LAST_CODE + 1, dtype=torch.float32, device="cpu") * ((high - low) / _LAST_CODE) + low
    if codes.use_log:
        metres = metres.exp() - codes.shift
    return (metres.clamp(codes.depth_min, codes.depth_max) * 1000).round().clamp(0, 2**16 - 1).numpy()


def in_millimetres(stored: Column, codes: DepthCodes | None) -> Column:
    """The depth in a video of these `codes`, or without any in pictures that hold metres."""
    convert = partial(_convert_depth, codes)
    return Computed([stored], convert, token=("millimetres", codes), layout=partial(_depth_layout, stored))


def _convert_depth(codes: DepthCodes | None, stored: Array) -> Array:
    return stored * np.float32(1000) if codes is None else _millimetres(codes).take(stored, 0, mode="clip")


def _depth_layout(stored: Column) -> Layout:
    return Layout(stored.step_shape, np.dtype(np.float32))
