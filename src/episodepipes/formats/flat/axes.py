"""The time axis of arrays that have a row for each episode: their second axis, or a list in each row."""

from collections.abc import Mapping

import numpy as np

from episodepipes.extending import Column, Ints, flattened


def usual_width(widths: list[int]) -> int:
    """Find the T for which most of the widths are T or T + 1."""
    return max(sorted(set(widths), reverse=True), key=lambda width: widths.count(width) + widths.count(width + 1))


def is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def count_steps_in_lists(columns: Mapping[str, Column]) -> dict[str, Ints]:
    """For each column that has a list in every row, the lengths of those lists."""
    counts = {}
    for key, column in columns.items():
        if len(column) and column.dtype.hasobject and not column.step_shape and is_list(column[0]):
            cells = column[:]
            if all(map(is_list, cells)):
                counts[key] = np.array(list(map(len, cells)), np.int64)
    return counts


def keys_of_steps(column: Column) -> list[str]:
    """For a column of lists: the keys of the first step, if steps are dicts."""
    first = next((cell[0] for cell in column if len(cell)), None)
    return [key for key, _ in flattened(first)] if isinstance(first, Mapping) else []
