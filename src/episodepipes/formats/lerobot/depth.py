"""Depth in millimetres, as LeRobot gives it."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.core.errors import DataError
from episodepipes.core.mapped import Mapped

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
    def declared(cls, info: Mapping[str, Any]) -> "DepthCodes":
        codes = cls(**{name: value for name in cls._fields if (value := info.get(f"video.{name}")) is not None})
        if not codes.depth_min < codes.depth_max < math.inf or (
            codes.use_log and not codes.depth_min + codes.shift > 0
        ):
            raise DataError(f"a depth video has no usable range: {codes}")
        return codes


@lru_cache(maxsize=16)
def _millimetres(codes: DepthCodes) -> Array:
    """For each code. LeRobot works in torch's float32, and any other arithmetic rounds a few codes the other way."""
    low, high = codes.depth_min, codes.depth_max
    if codes.use_log:
        low, high = math.log(low + codes.shift), math.log(high + codes.shift)
    metres = torch.arange(_LAST_CODE + 1, dtype=torch.float32, device="cpu") * ((high - low) / _LAST_CODE) + low
    if codes.use_log:
        metres = metres.exp() - codes.shift
    return (metres.clamp(codes.depth_min, codes.depth_max) * 1000).round().clamp(0, 2**16 - 1).numpy()


class FromCodes(Mapped):
    def __init__(self, frames: Column, codes: DepthCodes) -> None:
        super().__init__(frames, codes)
        self._codes = codes

    def _layout_(self) -> Layout:
        return Layout(self._column.step_shape, np.dtype(np.float32))

    def read(self, steps: Ints, out: Array) -> None:
        _millimetres(self._codes).take(self._column._take_(steps), 0, out, "clip")


class FromMetres(Mapped):
    def __init__(self, pictures: Column) -> None:
        super().__init__(pictures, "millimetres")

    def _layout_(self) -> Layout:
        return Layout(self._column.step_shape, np.dtype(np.float32))

    def read(self, steps: Ints, out: Array) -> None:
        np.multiply(self._column._take_(steps), np.float32(1000), out=out)
