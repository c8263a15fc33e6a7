"""The last changes to the form of a batch: the axes of packed rows, ids in 32 bits, notes, and nesting."""

from collections.abc import Iterable

import numpy as np

from episodepipes.core.origins import read_note, write_note
from episodepipes.core.segment_ids import narrow_ids
from episodepipes.reading.takes import Entry


def fold_steps(found: dict[str, Entry], length: int, time_first: bool) -> dict[str, Entry]:
    """Give the entries of single steps an axis of time, with `length` steps in each row."""
    folded = {}
    for name, (values, finish) in found.items():
        rows = values.reshape(len(values), values.shape[1] // length, length, *values.shape[2:])
        folded[name] = np.ascontiguousarray(rows.swapaxes(1, 2)) if time_first else rows, finish
    return folded | amend_notes(folded, folded, time_first=True) if time_first else folded


def amend_notes(found: dict[str, Entry], names: Iterable[str], **facts: object) -> dict[str, Entry]:
    """These entries, with further attributes of an `Origin` in their notes."""

    def amend(name: str) -> Entry:
        values, finish = found[name]
        return values, lambda one: write_note(entry := finish(one), (read_note(entry) or {"key": name}) | facts)

    return {name: amend(name) for name in names}


def narrow_entry(entry: Entry) -> Entry:
    ids, finish = entry
    return narrow_ids(ids), finish
