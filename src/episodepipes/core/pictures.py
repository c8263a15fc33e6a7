"""Telling pictures from other steps, by their shape alone."""

from collections.abc import Sequence


def channel_axis(shape: Sequence[int]) -> int:
    """-1 for `[..., H, W, C]` and -3 for `[..., C, H, W]`, going by which is shorter, or else by a square."""
    return -3 if shape[-1] > shape[-3] or shape[-1] == shape[-2] > 4 else -1


def is_picture(shape: Sequence[int]) -> bool:
    return len(shape) == 3
