"""Gathering single frames from the cache that worker processes share, each straight to its place."""

from collections.abc import Sequence

import numpy as np

from episodepipes.core.arrays import Array
from episodepipes.core.field import Field
from episodepipes.core.job import count
from episodepipes.core.meter import HITS
from episodepipes.core.slices import Slice
from episodepipes.formats.stored import bytes_of
from episodepipes.formats.video.columns import FramesColumn
from episodepipes.pipes.gathering.key import Key
from episodepipes.storage.blocks import active_reading


def by_cell(key: Key, fields: Sequence[Field]) -> list[Array] | None:
    """Each field's array, or None if any needs more than a copy of frames that are there."""
    rows = key.rows
    if rows.width > 1 or not rows.full:
        return None
    videos: list[tuple[FramesColumn, int]] = []
    for column in key.columns:
        whole, start = (column._column, column._start) if isinstance(column, Slice) else (column, 0)
        if not isinstance(whole, FramesColumn) or whole._layout_() != key.columns[0]._layout_():
            return None
        videos.append((whole, start))
    if (shared := active_reading().shared) is None or any(f._transforms or f._numpy_dtype is not None for f in fields):
        return None
    model, arrays = np.empty((0, *videos[0][0].step_shape), np.uint8), []
    with shared.reading():
        for field in fields:
            arrays.append(out := key.allocate(field, model))
            target, done = bytes_of(out), 0
            for owner, steps in zip(rows.owners, key.cells(field)[0][:, 0].tolist(), strict=True):
                video, start = videos[owner]
                for step in steps:
                    if step < 0 or (frame := video._shared_frame(shared, start + step)) is None:
                        return None
                    target[done : done + len(frame)] = frame
                    done += len(frame)
    count(HITS, len(rows.owners))
    return arrays
