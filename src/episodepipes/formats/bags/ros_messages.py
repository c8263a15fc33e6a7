"""Messages in CDR or in ROS 1's encoding, many at once.

Messages of one size in which all lists and strings have the same lengths are the rows of one matrix, and each field is
some of its columns. So Python runs once for each such group, and most topics have a single one.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from episodepipes.extending import Array, DataError, Ints
from episodepipes.formats.bags.definitions import PLACEHOLDER, Form, Repeated
from episodepipes.formats.bags.fields import MOST_FIELDS, Tree, group_places

_MOST_PADDING = 7  # bytes after a message


class RosDecoder:
    """With `exact`, a message must end where its definition does, as that is not the file's own and may be wrong."""

    def __init__(self, form: Form, *, ros1: bool, exact: bool) -> None:
        self.form, self._ros1, self._exact = form, ros1, exact

    def outline(self) -> Tree:
        return _Outliner(np.empty((1, 0), np.uint8), aligned=False).read(self.form)

    def decode(self, payloads: Sequence[Any]) -> Iterator[tuple[Ints, Tree]]:
        pending = list(group_places(map(len, payloads)).values())
        while pending:
            places = pending.pop()
            data = payloads[places[0]] if len(places) == 1 else b"".join([payloads[k] for k in places.tolist()])
            try:
                yield places, self._read(np.frombuffer(data, np.uint8).reshape(len(places), len(data) // len(places)))
            except _Unlike as unlike:
                pending += [places[some] for some in group_places(unlike.values.tolist()).values()]

    def _read(self, rows: Array) -> Tree:
        cursor = _Cursor(rows, aligned=False)
        if not self._ros1:
            if (encapsulation := cursor.agree(">H")) > 1:
                raise DataError("a message is not plain CDR")
            cursor = _Cursor(rows[:, 4:], aligned=True, order="><"[encapsulation])
        tree = cursor.read(self.form)
        if self._exact and cursor.rows.shape[1] - cursor.place > _MOST_PADDING:
            raise DataError("a message is longer than its type allows; pass the right definition in types=")
        return tree


class _Unlike(Exception):
    """The rows differ in a number on which the places of later fields depend."""

    def __init__(self, values: Array) -> None:
        self.values = values


class _Cursor:
    def __init__(self, rows: Array, *, aligned: bool, order: str = "<") -> None:
        self.rows, self.place = rows, 0
        self._aligned, self._order, self._room = aligned, order, MOST_FIELDS

    def take(self, size: int, count: int) -> Array:
        """The bytes of the next `count` numbers, in every row."""
        start = self.place + (-self.place % size if self._aligned and count else 0)
        self.place = start + size * count
        if self.place > self.rows.shape[1]:
            raise DataError("a message is shorter than its type requires")
        return self.rows[:, start : self.place]

    def agree(self, code: str) -> int:
        """The next number, which must be the same in every row."""
        data = self.take(struct.calcsize(code), 1)
        if len(data) > 1 and (data != data[0]).any():
            raise _Unlike(data.view(code)[:, 0])
        return int(struct.unpack(code, data[0])[0])

    def read(self, form: Form) -> Tree:
        self._room -= 1
        if self._room < 0:
            raise DataError(f"a message has more than {MOST_FIELDS:,} fields")
        if form == "string":
            return self._read_text()
        if isinstance(form, str):
            return self._read_numbers(form, 1)[:, 0]
        if isinstance(form, Repeated):
            length = self.count(form.length)
            if isinstance(form.item, str) and form.item != "string":
                return self._read_numbers(form.item, length)
            return [self.read(form.item) for _ in range(length)]
        fields = {name: self.read(inner) for name, inner in form}
        fields.pop(PLACEHOLDER, None)
        return fields

    def count(self, fixed: int | None) -> int:
        return self.agree(f"{self._order}I") if fixed is None else fixed

    def _read_numbers(self, code: str, count: int) -> Array:
        dtype = np.dtype(self._order + code)
        data = self.take(dtype.itemsize, count)
        return data.astype(bool) if code == "?" else data.view(dtype)

    def _read_text(self) -> Array:
        data, texts = self.take(1, self.count(None)), np.empty(len(self.rows), object)
        distinct = data[:1] if len(data) == 1 or (data == data[0]).all() else data
        texts[:] = [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in distinct]
        return texts


class _Outliner(_Cursor):
    """Makes up a message of zeros, with one item in each list."""

    def take(self, size: int, count: int) -> Array:
        return np.zeros((1, size * count), np.uint8)

    def count(self, fixed: int | None) -> int:
        return 1
