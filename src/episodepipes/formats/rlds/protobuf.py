"""As much of protobuf as a `tf.train.Example` needs: names, each with a list of bytes, floats or integers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from episodepipes.extending import Array, DataError

Read = Callable[[int, int], bytes]
"""The bytes from a start to a stop."""

BYTES, FLOATS, INTEGERS = 1, 2, 3
_LONGEST_NAME = 4096
DAMAGED = "its protobuf is damaged"


class Entry(NamedTuple):
    """Which kind of list it is, and where that lies."""

    kind: int
    start: int
    stop: int


def within(data: bytes, origin: int = 0) -> Read:
    return lambda start, stop: data[start - origin : stop - origin]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise DataError(DAMAGED)


def fields(read: Read, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number, and where its value starts and stops."""
    while start < stop:
        head = read(start, start + 20)
        tag, begin = _varint(head, 0)
        match tag & 7:
            case 0:
                end = _varint(head, begin)[1]
            case 1 | 5 as fixed:
                end = begin + (8 if fixed == 1 else 4)
            case 2:
                size, begin = _varint(head, begin)
                end = begin + size
            case _:
                raise DataError(DAMAGED)
        if start + end > stop:
            raise DataError(DAMAGED)
        yield tag >> 3, start + begin, start + end
        start += end


def items(read: Read, start: int, stop: int) -> list[tuple[int, int]]:
    """Where the values of field 1 lie."""
    return [(begin, end) for number, begin, end in fields(read, start, stop) if number == 1]


def entries(read: Read, start: int, stop: int) -> dict[str, Entry]:
    """Find the entries of one example, by name. No list is read."""
    found = {}
    for entry in (entry for features in items(read, start, stop) for entry in items(read, *features)):
        parts = {number: (begin, end) for number, begin, end in fields(read, *entry)}
        if 1 not in parts or len(range(*parts[1])) > _LONGEST_NAME:
            raise DataError(DAMAGED)
        kind, begin, end = next(fields(read, *parts.get(2, (0, 0))), (BYTES, start, start))
        if kind not in (BYTES, FLOATS, INTEGERS):
            raise DataError(DAMAGED)
        found[read(*parts[1]).decode(errors="replace")] = Entry(kind, begin, end)
    return found


def values(read: Read, entry: Entry) -> Array:
    """A whole list: float32, int64, or objects that are bytes."""
    data = read(entry.start, entry.stop)
    parts = [data[begin:end] for begin, end in items(within(data), 0, len(data))]
    if entry.kind == BYTES:
        return np.fromiter(parts, object, len(parts))
    packed = np.frombuffer(b"".join(parts), np.uint8)  # a number on its own is stored as it is among packed ones
    if entry.kind == INTEGERS:
        return _varints(packed)
    if len(packed) % 4:
        raise DataError(DAMAGED)
    return packed.view("<f4")


def _varints(packed: Array) -> Array:
    lasts = np.flatnonzero(packed < 128)
    if len(lasts) == len(packed):
        return packed.astype(np.int64)
    sizes = np.diff(lasts, prepend=-1)
    if packed[-1] >= 128 or sizes.max() > 10:
        raise DataError(DAMAGED)
    firsts = lasts + 1 - sizes
    shifts = 7 * (np.arange(len(packed)) - np.repeat(firsts, sizes))
    numbers: Array = np.add.reduceat((packed & 127).astype(np.uint64) << shifts.astype(np.uint64), firsts)
    return numbers.view(np.int64)
