"""The last changes to the form of a batch: the axes of packed rows, ids in 32 bits, and nesting."""

from typing import Any

import numpy as np

from episodepipes.core.segment_ids import narrow_ids
from episodepipes.reading.takes import Entry


def fold_steps(found: dict[str, Entry], length: int, time_first: bool) -> dict[str, Entry]:
    """Give the entries of single steps an axis of time, with `length` steps in each row."""
    folded = {}
    for name, (values, finish) in found.items():
        rows = values.reshape(len(values), values.shape[1] // length, length, *values.shape[2:])
        folded[name] = np.ascontiguousarray(rows.swapaxes(1, 2)) if time_first else rows, finish
    return folded


def narrow_entry(entry: Entry) -> Entry:
    ids, finish = entry
    return narrow_ids(ids), finish


def nest_entries(batch: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in batch.items():
        *groups, leaf = name.split("/")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[leaf] = value
    return tree
