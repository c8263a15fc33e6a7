"""Painting frames and curves."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from episodepipes.core.arrays import Array, Ints
from episodepipes.core.clocks import SECOND, find_rate
from episodepipes.core.inference import channel_axis
from episodepipes.core.streams import SeenStream
from episodepipes.drawing.tracks import Track
from episodepipes.libraries import Image, ImageDraw, ImageFont
from episodepipes.quality.series import find_runs

INK, FAINT, ALARM = (30, 30, 30), (130, 130, 130), (220, 40, 40)
LINE = 16  # pixels for a line of text
_COLOURS = [
    *((31, 119, 180), (255, 127, 14), (44, 160, 44), (148, 103, 189), (140, 86, 75), (23, 190, 207)),
    *((227, 119, 194), (60, 60, 60), (170, 170, 30), (20, 30, 130), (0, 100, 80), (150, 0, 110)),
]
_MOST_LINES = 24


def write(image: Image.Image, place: tuple[int, int], text: str, colour: tuple[int, int, int] = INK) -> None:
    ImageDraw.Draw(image).text(place, " ".join(text.split())[:300], colour, ImageFont.load_default(12))


def hatch(image: Image.Image, left: int, right: int) -> None:
    """Mark the columns from `left` to `right` as padding."""
    y, x = np.mgrid[: image.height, left:right]
    image.paste(ALARM, (left, 0), Image.fromarray(np.where((x + y) % 10 < 2, 200, 30).astype(np.uint8)))


def tiles(track: Track, steps: Ints, height: int) -> list[Image.Image]:
    """Paint these steps, scaled alike. Floats of no declared range span [0, 1], [-1, 1], or else their own range."""
    frames = _as_three_colours(np.asarray(track.steps[steps]), track.meaning.channels)
    if frames.dtype != np.uint8:
        frames = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
        low, high = float(frames.min()), float(frames.max())
        if track.meaning.pixels:
            low, high = track.meaning.pixels
        elif low >= -1 and high <= 1:
            low, high = 0 if low >= 0 else -1, 1
        frames = np.round((frames.clip(low, high) - low) * 255 / (high - low or 1)).astype(np.uint8)
    size = max(round(height * frames.shape[2] / frames.shape[1]), 1), height
    method = Image.Resampling.NEAREST if frames.shape[1] < height else Image.Resampling.BILINEAR
    made = [Image.fromarray(frame).resize(size, method) for frame in frames]
    for tile, real in zip(made, track.real[steps], strict=True):
        if not real:
            hatch(tile, 0, tile.width)
    return made


def _as_three_colours(frames: Array, channels: str | None) -> Array:
    """Give frames as `[N, H, W, 3]`: the newest of a stack, RGBA without its alpha, or one channel as grey."""
    frames = frames[..., None] if frames.ndim == 3 else np.moveaxis(frames, channel_axis(frames.shape, channels), -1)
    if frames.shape[-1] % 3 == 0:
        return frames[..., -3:]
    return frames[..., :3] if frames.shape[-1] > 3 else frames[..., [0, 0, 0]]


def plot(track: Track, width: int, height: int) -> tuple[Image.Image, str]:
    """Plot a line for each element, and give their range in words. Step t has the t-th equal part of the width."""
    values = np.asarray(track.steps[:], np.float64).reshape(len(track.real), -1)
    sound, count = np.isfinite(values) | ~track.real[:, None], len(values)
    good = values[sound & track.real[:, None]]
    low, high = (good.min(), good.max()) if good.size else (0, 0)
    image = Image.new("RGB", (width, height), (246, 246, 246))
    pen, edges = ImageDraw.Draw(image), np.linspace(0, width, count + 1)
    heights = (height - 5) * (1 - (values - low) / (high - low) if high > low else np.full_like(values, 0.5)) + 2
    for line in reversed(range(min(values.shape[1], _MOST_LINES))):
        for run in find_runs(sound[:, line] & track.real):
            points = np.stack([edges[run] + width / count / 2, heights[run, line]], 1)
            points = points if len(points) > 1 else points + np.array([[-2, 0], [2, 0]])
            pen.line(points.ravel().tolist(), _COLOURS[line % len(_COLOURS)], 2 if values.shape[1] < 4 else 1)
    for run in find_runs(~track.real):
        hatch(image, int(edges[run.start]), int(np.ceil(edges[run.stop])))
    for run in find_runs(np.count_nonzero(~sound, 1) > 0):
        pen.rectangle((edges[run.start], 0, edges[run.stop], height), ALARM)
    lines = f", {_MOST_LINES} of {values.shape[1]} lines" if values.shape[1] > _MOST_LINES else ""
    return image, f"{low:.4g} to {high:.4g}{lines}{'' if sound.all() else ', NaN or infinite where solid red'}"


def plot_times(name: str, stream: SeenStream, width: int) -> Image.Image:
    """Paint a tick for each of a stream's rows, on the axis of the steps, and hatch where it is stale."""
    image, times, start = Image.new("RGB", (width, LINE + 10), "white"), stream.timing.own.ascending, stream.at[0]
    centres, at = (np.arange(len(stream.at)) + 0.5) * width / len(stream.at), np.maximum.accumulate(stream.at - start)
    ticks = Image.new("RGB", (width, 10), (246, 246, 246))
    for x in np.unique(np.interp(times - start, at, centres, -1, -1).astype(int)).tolist():
        ticks.paste(_COLOURS[0], (x, 0, x + 1, 10))
    silences = np.stack([np.append(-np.inf, times - start + stream.timing.tolerance), np.append(times - start, np.inf)])
    for left, right in np.interp(silences[:, silences[0] < silences[1]], at, centres).T.tolist():
        if left < right:
            hatch(ticks, int(left), int(np.ceil(right)))
    image.paste(ticks, (0, LINE))
    rate = find_rate(times)
    write(image, (0, 1), f"{name}: {f'{rate:.4g} Hz' if rate > 0 else 'no rate'}, over {at[-1] / SECOND:.3g} s", FAINT)
    return image


def name_lines(names: Sequence[str], width: int) -> Image.Image:
    """Paint the names of a plot's lines, each in its colour."""
    font, places, x, y = ImageFont.load_default(12), [], 0, 0
    for name in names[:_MOST_LINES]:
        if x + (room := int(font.getlength(" ".join(name.split()))) + 12) > width and x:
            x, y = 0, y + LINE
        places.append((x, y))
        x += room
    image = Image.new("RGB", (width, y + LINE), "white")
    for line, place in enumerate(places):
        write(image, place, names[line], _COLOURS[line % len(_COLOURS)])
    return image


def mark_steps(text: str, steps: range, count: int, width: int) -> Image.Image:
    """Paint a bar under some of `count` steps, with a text below it."""
    image, left = Image.new("RGB", (width, LINE + 5), "white"), min(steps.start * width // count, width - 3)
    image.paste(ALARM, (left, 0, max(steps.stop * width // count, left + 3), 4))
    write(image, (0, 5), text, ALARM)
    return image
