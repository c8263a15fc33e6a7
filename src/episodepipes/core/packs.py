"""Rows that hold several episodes, one after another."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from episodepipes.core.arrays import Ints, grouped, ranges
from episodepipes.core.draws import draw
from episodepipes.core.episode import Segment
from episodepipes.core.windows import Windows


@dataclass(frozen=True, slots=True)
class Pack:
    """A row of `length` steps: its `pieces` in turn, and then padding. Iterating gives a `Segment` for each piece."""

    pieces: Windows
    length: int

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.pieces)


def count_packed_steps(rows: object) -> int:
    """The steps of each row, if these are packs, and otherwise 0."""
    if not isinstance(rows, list | tuple) or not any(type(row) is Pack for row in rows):
        return 0
    if len(lengths := {row.length if type(row) is Pack else 0 for row in rows}) > 1:
        raise ValueError("A batch cannot mix packed rows with other rows, or with those of another length.")
    return lengths.pop()


def unpack_steps(rows: Sequence[Pack]) -> Windows:
    """A window of one step for each place in these rows. So every `Field` keeps to its step's own episode."""
    length, parts = rows[0].length, [row.pieces for row in rows]
    if all(part.table is parts[0].table for part in parts):
        pieces = Windows.joined(parts)
    else:
        pieces = Windows.of([segment for part in parts for segment in part])
    lengths = np.concatenate([part.lengths for part in parts if part.lengths is not None])
    used = np.add.reduceat(lengths, np.cumsum([0, *map(len, parts[:-1])]))
    real = ranges(np.arange(len(rows)) * length, used)
    owners, within = np.zeros((2, len(rows) * length), np.int64)
    owners[real], within[real] = np.arange(len(lengths)).repeat(lengths), ranges(0 * lengths, lengths)
    steps, masked = pieces[owners], np.ones(len(owners), bool)
    masked[real] = False if steps.masked is None else steps.masked[real]
    return replace(steps, start=steps.start + within, length=None, lengths=None, masked=masked, fresh=within == 0)


def assign_rows(lengths: Ints, length: int) -> Ints:
    """Give each piece a row: the longest first, each into the fullest row that has room.

    Pieces of one length are placed together, so the cost goes with the distinct lengths. A row stands where its longest
    piece does, which keeps a shuffled order random.
    """
    openers = np.empty(len(lengths), np.int64)  # for each piece, the one that began its row
    by_room: dict[int, Ints] = {}
    rooms: list[int] = []
    for size, waiting in reversed(grouped(lengths)):
        waiting = waiting[draw(0, waiting).argsort()]  # or early pieces would fill up rows, and late ones begin them
        while len(waiting):
            is_new = (at := bisect_left(rooms, size)) == len(rooms)
            room = length if is_new else rooms[at]
            each = min(room // size, len(waiting))
            count = len(waiting) // each
            if is_new:
                rows = waiting[: count * each : each]
            else:
                rows, by_room[room] = by_room[room][:count], by_room[room][count:]
                if not len(by_room[room]):
                    del by_room[room], rooms[at]
            openers[waiting[: len(rows) * each]], waiting = rows.repeat(each), waiting[len(rows) * each :]
            if (left := room - each * size) not in by_room:
                insort(rooms, left)
            by_room[left] = np.concatenate([by_room.get(left, rows[:0]), rows])
    return np.unique(openers, return_inverse=True)[1]
