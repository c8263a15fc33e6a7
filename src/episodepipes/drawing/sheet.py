"""Laying out rows as one picture, or as an animation."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from episodepipes.base.errors import at_least, lists_of_names, one_of
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode
from episodepipes.drawing.panels import ALARM, FAINT, INK, LINE, mark_steps, name_lines, plot, plot_times, tiles, write
from episodepipes.drawing.tracks import Row, Track, sort_batch, sort_episode
from episodepipes.libraries import Image, ImageDraw
from episodepipes.quality.report import Quality
from episodepipes.storage.atomic import replacing, write_errors
from episodepipes.storage.file import Location

_WIDTH, _MOVING_WIDTH, _PLOT, _MARGIN = 1000, 520, 56, 8
_MOST_MOMENTS = 150
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".gif": "GIF", ".webp": "WEBP"}


def draw(
    item: Mapping[str, Any] | Episode | Sequence[Episode],
    keys: Sequence[str] | None = None,
    *,
    rows: int = 3,
    frames: int = 10,
    time_first: bool = False,
    quality: Quality | None = None,
) -> Sheet:
    """A picture of a batch's first `rows`, or of episodes: `frames` frames over time, with all else plotted beneath.

    Padding is hatched in red, going by entries named "mask", "<key>_mask" or "real_<key>". Without `keys` it shows
    every picture and up to six other entries, rewards and actions first. It shows in a notebook, and has `save(path)`.
    With the report of `check_quality`, the still picture marks the findings of whole episodes.

    >>> import episodepipes as ep
    >>> from episodepipes.testing import episodes
    >>> batch = (ep.source(episodes(3, 5)) | ep.segment(4, pad="end") | ep.batch(2) | ep.collate()).peek()
    >>> ep.draw(batch).save(folder / "batch.png")
    """
    at_least(1, rows=rows, frames=frames)
    lists_of_names(keys=keys)
    if isinstance(item, Mapping):
        return Sheet(sort_batch(item, keys, rows, time_first), frames)
    listed = [item] if isinstance(item, Episode) else item
    if not isinstance(listed, Sequence) or not all(isinstance(episode, Episode) for episode in listed):
        raise TypeError(f"draw takes episodes, or a batch such as pipe.peek() gives after collate, not {item!r:.60}.")
    return Sheet([sort_episode(one, keys, quality[one].findings if quality else ()) for one in listed[:rows]], frames)


class Sheet:
    """What `draw` gives."""

    def __init__(self, rows: list[Row], frames: int) -> None:
        if not rows:
            raise ValueError("There is nothing to draw: no episode, or no entry with rows.")
        self._rows, self._frames = rows, frames

    @cached_property
    def image(self) -> Image.Image:
        """The still picture, for Pillow or a logger."""
        parts = []
        for row in self._rows:
            parts.append(_paint_line(" | ".join(row.words), _WIDTH, INK))
            drawn = {track.name for track in (*row.frames, *row.curves)}
            parts += [_paint_line(found.text, _WIDTH, ALARM) for found in row.findings if found.key not in drawn]
            for track in row.frames:
                parts += [_paint_line(f"{track.name} {list(track.steps.shape)}", _WIDTH), self._paint_strip(track)]
                parts += _mark_findings(row, track)
            for track in row.curves:
                parts += [*_plot_with_label(track, _WIDTH), *_mark_findings(row, track)]
            parts += [plot_times(name, stream, _WIDTH) for name, stream in row.streams.items()]
            parts.append(_blank(_WIDTH, LINE))
        return _stack_parts(parts)

    def _paint_strip(self, track: Track) -> Image.Image:
        """Paint frames in a row. Each is centred over its place in the plots, if all are shown."""
        steps = _spread_steps(len(track.real), self._frames)
        room, model = _WIDTH // len(steps), tiles(track, steps[:1], 100)[0]
        shown = tiles(track, steps, max(min((room - 2) * 100 // model.width, 160), 1))
        strip = _blank(_WIDTH, shown[0].height + LINE)
        for place, (step, tile) in enumerate(zip(steps, shown, strict=True)):
            strip.paste(tile, (left := place * _WIDTH // len(steps) + (room - tile.width) // 2, 0))
            write(strip, (left, tile.height), str(step), FAINT)
        return strip

    def _animate(self) -> Iterator[Image.Image]:
        """Give the pictures of an animation, in which all rows play at once, each with a cursor on its plots."""
        count = min(
            max((len(t.real) for row in self._rows for t in (*row.frames, *row.curves)), default=1), _MOST_MOMENTS
        )
        for parts in zip(*(_animate_row(row, count) for row in self._rows), strict=True):
            yield _stack_parts([part for row in parts for part in row])

    def save(self, path: Location, *, fps: float = 10) -> None:
        """A .png or .jpg is the still picture. A .gif or .webp plays up to 150 steps, spread over the whole."""
        path = os.path.abspath(os.path.expanduser(path))
        one_of(_FORMATS, **{"The picture's suffix": (suffix := os.path.splitext(path)[1].lower())})
        if not fps > 0:
            raise ValueError(f"fps must be above 0, not {fps}.")
        first, *rest = self._animate() if suffix in (".gif", ".webp") else [self.image]
        options = {"save_all": True, "append_images": rest, "duration": 1000 / fps, "loop": 0} if rest else {}
        with write_errors(path), replacing(path) as file:
            first.save(file, _FORMATS[suffix], **options)

    def _repr_png_(self) -> bytes:
        self.image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def _animate_row(row: Row, count: int) -> Iterator[list[Image.Image]]:
    def at(track: Track) -> Ints:
        return np.linspace(0, len(track.real) - 1, count).round().astype(np.int64)

    room = _MOVING_WIDTH // max(len(row.frames), 1)
    heights = [max(min((room - 2) * 100 // tiles(track, at(track)[:1], 100)[0].width, 256), 1) for track in row.frames]
    films = [tiles(track, at(track), height) for track, height in zip(row.frames, heights, strict=True)]
    plots = [_plot_with_label(track, _MOVING_WIDTH) for track in row.curves]
    title = _paint_line(" | ".join(row.words), _MOVING_WIDTH, INK)
    for moment in range(count):
        parts = [title, screen := _blank(_MOVING_WIDTH, max(heights, default=0) + LINE)]
        for place, (track, film) in enumerate(zip(row.frames, films, strict=True)):
            screen.paste(film[moment], (place * room, LINE))
            write(screen, (place * room, 0), f"{at(track)[moment]}: {track.name}", FAINT)
        for track, (label, curves) in zip(row.curves, plots, strict=True):
            x = (at(track)[moment] + 0.5) * _MOVING_WIDTH / len(track.real)
            ImageDraw.Draw(marked := curves.copy()).line([x, 0, x, _PLOT], INK)
            parts += [label, marked]
        yield parts


def _spread_steps(length: int, most: int) -> Ints:
    return np.linspace(0, length - 1, min(length, most)).round().astype(np.int64)


def _plot_with_label(track: Track, width: int) -> tuple[Image.Image, Image.Image]:
    image, span = plot(track, width, _PLOT)
    label = _paint_line(f"{track.name} {list(track.steps.shape)}: {span}", width)
    if track.meaning.names and len(track.steps.shape) == 2:
        label = Image.fromarray(np.concatenate([label, name_lines(track.meaning.names, width)]))
    return label, image


def _mark_findings(row: Row, track: Track) -> Iterator[Image.Image]:
    count = len(track.real)
    for found in row.findings:
        if found.key == track.name:
            yield mark_steps(found.text, range(found.step or 0, found.stop or count), count, _WIDTH)


def _blank(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), "white")


def _paint_line(text: str, width: int, colour: tuple[int, int, int] = FAINT) -> Image.Image:
    write(image := _blank(width, LINE), (0, 1), text, colour)
    return image


def _stack_parts(parts: list[Image.Image]) -> Image.Image:
    return Image.fromarray(
        np.pad(np.concatenate(list(map(np.asarray, parts))), [(_MARGIN,) * 2] * 2 + [(0, 0)], constant_values=255)
    )
