"""The spare rows of a buffer that was saved before it was full."""

from collections.abc import Mapping

import numpy as np

from episodepipes.extending import Column, keys_named
from episodepipes.formats import usual_names
from episodepipes.formats.flat.guess import MOST_READ, Sample, mark_blank, step_bytes

_LEAST_SPARE = 16  # blank rows that no episode ends with by chance


def read_filled_rows(sample: Sample, meta: Mapping[str, Column]) -> int | None:
    """The rows in use, if a number in `meta` gives fewer than there are, and another or the blank rest agrees."""
    values = {key: np.asarray(meta[key][0]) for key in keys_named(usual_names.FILLED_ROWS, meta)}
    counts = {key: int(value) for key, value in values.items() if not value.shape and value.dtype.kind in "iu"}
    if not (fewer := sorted(count for count in counts.values() if 0 < count < sample.steps)):
        return None
    if (size := counts.get("size")) in fewer and fewer.count(size) > 1:
        return size
    used = _count_used_rows(sample)
    return next((count for count in fewer if count >= used), None)


def find_blank_rest(sample: Sample) -> int | None:
    """The first of many last rows whose actions and observations are all zeros, if there are such."""
    seen = [sample.timed[key] for key in sample.find_observations()[:1]]
    if not seen or not seen[0].step_shape or not 0 < (used := _count_used_rows(sample)) <= sample.steps - _LEAST_SPARE:
        return None
    return None if mark_blank(seen[0][used - 1 : used]).all() else used


def _count_used_rows(sample: Sample) -> int:
    """The rows up to the last whose action or observation is not blank. Mostly only the last action is read."""
    if sample.action is None or not sample.steps:
        return sample.steps
    used, columns = 0, [sample.timed[key] for key in (sample.action, *sample.find_observations()[:1])]
    for column in columns:
        if column.dtype.kind not in "biuf" or not mark_blank(column[sample.steps - 1 : sample.steps]).all():
            return sample.steps
    for column in columns:
        slab = max(MOST_READ // 16 // max(step_bytes(column), 1), 1)
        for stop in range(sample.steps, used, -slab):
            start = max(stop - slab, used)
            if len(filled := np.flatnonzero(~mark_blank(column[start:stop]))):
                used = start + int(filled[-1]) + 1
                break
    return used
