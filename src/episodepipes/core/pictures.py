"""Telling pictures from other steps, by their shape alone."""

from collections.abc import Sequence


def channel_axis(shape: Sequence[int]) -> int:
    """-1 for `[..., H, W, C]` and -3 for `[..., C, H, W]`, going by which of the two is shorter."""
    return -1 if shape[-1] <= shape[-3] else -3


def is_picture(shape: Sequence[int]) -> bool:
    return len(shape) == 3
