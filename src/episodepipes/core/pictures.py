"""Telling pictures from other steps, by their shape alone."""

from collections.abc import Sequence

from episodepipes.core.inference import channel_axis as channel_axis


def is_picture(shape: Sequence[int]) -> bool:
    return len(shape) == 3
