"""How a camera's steps become what LeRobot stores: bytes or depth, with the channels last."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from episodepipes.extending import Array, Column, DataError, Episode, Layout, Meaning, StepReader
from episodepipes.libraries import Image

PixelRange = tuple[float, float]
"""The values of black and of white."""

_BYTES, _FRACTIONS = (0.0, 255.0), (0.0, 1.0)
_OVERSHOOT = 0.1  # of the range, by which resizing may leave it
_DIMMEST_WHITE = 16  # a picture of 0 to 255 is brighter than this somewhere, and a standardised one is not
_SMALLEST_VIDEO = 64  # pixels a side, in older releases of the AV1 encoder
_SAMPLED_EVERY, _SAMPLED_SIDE = 50, 128  # steps and pixels, for statistics


@dataclass(frozen=True)
class Camera:
    """A key that is written as pictures. `layout` is that of a written one, and `ranges` has each episode's."""

    key: str
    layout: Layout
    channels_first: bool
    ranges: Sequence[PixelRange] | None
    """None for depth, whose values stay as they are."""

    @property
    def is_depth(self) -> bool:
        return self.ranges is None

    @property
    def can_be_encoded(self) -> bool:
        """Whether the encoders of video take its pictures."""
        height, width, channels = self.layout.shape
        return channels == 3 and all(side >= _SMALLEST_VIDEO and side % 2 == 0 for side in (height, width))

    def convert(self, number: int, steps: Array) -> Array:
        """Steps of the episode `number`, as they are written."""
        steps = (np.moveaxis(steps, 1, -1) if self.channels_first else steps).reshape(-1, *self.layout.shape)
        if self.ranges is not None and (steps.dtype != np.uint8 or self.ranges[number] != _BYTES):
            black, white = self.ranges[number]
            if not _fits(steps, (black, white)):
                raise DataError(f'"{self.key}" {_explain_range(self.key, steps)}.')
            steps = np.rint((steps.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255)
        return np.ascontiguousarray(steps, self.layout.dtype)

    def pick_sample(self, pictures: Array, first: int, sampled: range) -> Array:
        """Of an episode's pictures from the step `first` on, the pixels that count for statistics."""
        places = [step - first for step in sampled if first <= step < first + len(pictures)]
        return self.thin_out(pictures)[places]

    def thin_out(self, pictures: Array) -> Array:
        apart = -(-max(self.layout.shape[:2]) // _SAMPLED_SIDE)
        return pictures[:, ::apart, ::apart]


def sampled_steps(length: int) -> range:
    """The steps of an episode whose pictures count for statistics."""
    return range(length % _SAMPLED_EVERY // 2, length, _SAMPLED_EVERY)


def find_camera(
    stand_ins: Sequence[Episode], key: str, layout: Layout, meaning: Meaning, reader: StepReader
) -> Camera | None:
    """Find how a key is written as pictures; None if no camera would keep it whole, as for RGBA or a frame stack.

    `stand_ins` has for each episode the one whose values are looked at.
    """
    if not meaning.is_image or len(layout.shape) not in (2, 3):
        return None
    channels_first = len(layout.shape) == 3 and meaning.channels == "first"
    shape = (*layout.shape[1:], layout.shape[0]) if channels_first else (*layout.shape, 1)[:3]
    if meaning.kind == "depth":
        dtype = np.dtype(np.uint16 if np.can_cast(layout.dtype, np.uint16) else np.float32)
        return Camera(key, Layout(shape, dtype), channels_first, None) if shape[2] == 1 else None
    is_grey = shape[2] == 1 and (layout.dtype == np.uint8 or meaning.pixels is not None)
    if shape[2] != 3 and not is_grey:
        return None
    found = {}
    for episode in dict.fromkeys(stand_ins):
        with reader.episode():
            found[episode] = _find_range(episode, key, reader)
    usual = next(filter(None, found.values()), _FRACTIONS)
    ranges = [found[episode] or usual for episode in stand_ins]
    return Camera(key, Layout(shape, np.dtype(np.uint8)), channels_first, ranges)


def _find_range(episode: Episode, key: str, reader: StepReader) -> PixelRange | None:
    """The declared range, or else the one that the values show. None if they are all 0 or 1."""
    column, declared = episode[key], episode.schema[key].pixels
    if column.dtype == np.uint8:
        return _BYTES
    sample = _sample_frames(column, reader)
    whole, brightest = bool((sample == np.rint(sample)).all()), sample.max()
    if declared is not None:
        found = declared
    elif brightest > _DIMMEST_WHITE or (whole and brightest > 1):
        found = _BYTES
    else:
        found = _FRACTIONS
    if not _fits(sample, found):
        raise DataError(f"{_explain_range(key, sample)} ({episode.location})")
    return None if declared is None and whole and brightest <= 1 else found


def _sample_frames(column: Column, reader: StepReader) -> Array:
    """The first, middle and last frame; or if those hold only 0 and 1, the first frames that hold more."""
    sample = column[[0, len(column) // 2, len(column) - 1]].astype(np.float32)
    if np.isin(sample, (0, 1)).all():
        for _, frames in reader.parts(column, len(column)):
            if not np.isin(frames, (0, 1)).all():
                return frames.astype(np.float32)
    return sample  # type: ignore[no-any-return]


def _fits(values: Array, pixels: PixelRange) -> bool:
    black, white = pixels
    slack = _OVERSHOOT * (white - black)
    return bool(black - slack <= values.min() and values.max() <= white + slack)


def _explain_range(key: str, values: Array) -> str:
    return (
        f"has pictures from {values.min():.3g} to {values.max():.3g}; say which values are black and white, as in "
        f'declare("{key}", pixels=(-1, 1)), or keep them as numbers with declare("{key}", kind="vector")'
    )


def encode_picture(picture: Array) -> bytes:
    """A lossless file: a PNG, or for floats a TIFF."""
    image, file = Image.fromarray(picture[..., 0] if picture.shape[-1] == 1 else picture), io.BytesIO()
    options: dict[str, Any] = {"format": "PNG", "compress_level": 1}
    if picture.dtype.kind == "f":
        options = {"format": "TIFF", "compression": "tiff_adobe_deflate"}
    image.save(file, **options)
    return file.getvalue()
