"""A topic's keys, decoded once for all its messages and kept in the disk cache."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from episodepipes.extending import Array, DataError, Ints, SavedTable, Texts, find_lifetime, quoted
from episodepipes.formats.bags.fields import Batch, find_field, is_of_joints
from episodepipes.formats.bags.times import Timeline
from episodepipes.formats.bags.topic import Topic

Piece = tuple[Ints, Array]
"""Some rows of a stream, and a key's values in them."""


def tabulate(
    topic: Topic, timeline: Timeline, streams: Mapping[str, Sequence[str]], joints: Sequence[str], only: bool
) -> SavedTable:
    """Stream s has "s times" and "s logged", and entries that start with "s k" for its key k.

    Joints are put in the order of `joints`. Any other is an error, unless `only` those are wanted.
    """
    found: dict[str, list[Batch]] = defaultdict(list)
    for batch in topic.decode(np.arange(len(topic.logged))):
        if not only and (unknown := set(batch.joints) - set(joints)):
            raise DataError(
                f"it names the joints {quoted(sorted(unknown))} only after its start; "
                f'pass joints={{"{topic.channel.topic}": {[*joints, *sorted(unknown)]}}}'
            )
        if not joints or set(batch.joints) & set(joints):
            found[batch.stream].append(batch if streams.get(batch.stream) else batch._replace(fields={}))
    table: dict[str, Any] = {}
    for number, (stream, keys) in enumerate(streams.items()):
        first = min(found[stream], key=lambda batch: batch.rows[0])
        batches = [batch for batch in found[stream] if batch.parent == first.parent]  # others are in another frame
        rows = np.concatenate([batch.rows for batch in batches])
        order = rows.argsort(kind="stable")
        places = np.split(order.argsort(), np.cumsum([len(batch.rows) for batch in batches]))
        logged = topic.logged[rows[order]]
        times = timeline.choose(topic, rows[order], np.concatenate([batch.stamps for batch in batches])[order])
        columns = [_assemble(_list_pieces(batches, places, key, joints), len(rows)) for key in keys]
        kept = np.arange(len(rows))
        if any(set(joints) - set(batch.joints) for batch in batches):
            named = sorted(zip(keys, columns, strict=True), key=lambda pair: "position" not in pair[0])
            kept = _fill_joints(times, [column for key, column in named if is_of_joints(key, column)])
        table |= {f"{number} times": times[kept], f"{number} logged": timeline.convert(logged[kept])}
        for place, column in enumerate(columns):
            table |= {f"{number} {place} {name}": value for name, value in _pack(column[kept]).items()}
    return table


def _list_pieces(batches: list[Batch], places: list[Ints], key: str, joints: Sequence[str]) -> list[Piece]:
    pieces = []
    for batch, rows in zip(batches, places, strict=False):
        if (values := find_field(batch.fields, key)) is not None:
            if batch.joints and is_of_joints(key, values):
                values = _order_joints(key, values, batch.joints, joints)
            pieces.append((rows, values))
    return pieces


def _order_joints(key: str, values: Array, own: Sequence[str], joints: Sequence[str]) -> Array:
    """Joints that the messages leave out are NaN, as are velocities and efforts that do not match the names."""
    ordered = np.full((*values.shape[:-1], len(joints)), np.nan, values.dtype)
    if values.shape[-1] != len(own):
        if not values.size or "position" not in key:
            return ordered
        raise DataError(f'a message names {len(own)} joints, and has {values.shape[-1]} numbers in "{key}"')
    for place, name in enumerate(own):
        if name in joints:
            ordered[..., joints.index(name)] = values[..., place]
    return ordered


def _assemble(pieces: list[Piece], length: int) -> Array:
    """One array if the pieces agree, and else an object for each row. What is absent is NaN or None."""
    shapes, dtypes = {values.shape[1:] for _, values in pieces}, {values.dtype for _, values in pieces if values.size}
    dtype = np.result_type(*dtypes or [np.float64]).newbyteorder("=")
    whole = sum(len(rows) for rows, _ in pieces) == length
    if len(shapes) <= 1 and (whole or dtype.kind in "fO"):
        column = np.full(
            (length, *next(iter(shapes), ())), None if dtype.kind == "O" else np.nan if dtype.kind == "f" else 0, dtype
        )
        for rows, values in pieces:
            column[rows] = values
        return column
    column = np.empty(length, object)
    for rows, values in pieces:
        for place, row in enumerate(rows.tolist()):
            column[row] = values[place, ...].astype(dtype)
    return column


def _fill_joints(times: Ints, columns: list[Array]) -> Ints:
    """Give each joint its latest value while that is fresh, since a message may carry only some joints.

    Gives the rows in which the first column, of positions, is complete. Where a joint is silent the stream has a gap.
    """
    order = times.argsort(kind="stable")
    times, rows = times[order], np.arange(len(order))
    complete = np.append(np.diff(times) > 0, True)
    for number, column in enumerate(column for column in columns if column.ndim == 2):
        for joint in range(column.shape[1]):
            values = column[order, joint]
            if (known := ~np.isnan(values)).any():
                latest = np.maximum.accumulate(np.where(known, rows, 0))
                fresh = known[latest] & (times - times[latest] <= find_lifetime(times[known]))
                column[order, joint] = np.where(fresh, values[latest], np.nan)
                complete &= fresh | (number > 0)
    kept: Ints = order[complete]
    return kept


def _pack(column: Array) -> SavedTable:
    """The column in a table's terms. Rows that are arrays of their own lie end to end."""
    ragged = column.dtype == object and column.ndim == 1 and any(isinstance(row, np.ndarray) for row in column)
    flat, shapes = column.ravel(), dict[tuple[int, ...] | None, int]()
    table: dict[str, Any] = {}
    if ragged:
        kinds = [shapes.setdefault(None if row is None else row.shape, len(shapes)) for row in column]
        table["kinds"] = np.array(kinds, np.int64)
        table["ends"] = np.cumsum([0 if row is None else row.size for row in column], dtype=np.int64)
        flat = np.concatenate([row.ravel() for row in column if row is not None])
    table["form"] = Texts.of([json.dumps([flat.dtype.str, column.shape, list(shapes)])])
    if flat.dtype == object:
        return table | {"values": Texts.of("" if text is None else str(text) for text in flat)}
    return table | {"values": flat.view(np.uint8)}


class SavedValues:
    """One key of a table that `tabulate` has made."""

    def __init__(self, table: SavedTable, prefix: str) -> None:
        dtype, self.shape, self._shapes = json.loads(table[f"{prefix} form"][0])
        self._values, self._kinds, self._ends = (
            table.get(f"{prefix} {name}", ()) for name in ("values", "kinds", "ends")
        )
        self._dtype = np.dtype(dtype)
        self.dtype = np.dtype(object) if self._shapes else self._dtype

    def read(self, rows: Ints, out: Array) -> None:
        if self.dtype != object:
            out[...] = self._values.view(self.dtype).reshape(self.shape)[rows]
            return
        size = out[:1].size
        for place, row in enumerate(rows.tolist()):
            if not self._shapes:
                out[place, ...] = self._slice(row * size, (row + 1) * size).reshape(out.shape[1:])
            elif (shape := self._shapes[self._kinds[row]]) is None:
                out[place] = None
            else:
                out[place] = self._slice(self._ends[row - 1] if row else 0, self._ends[row]).reshape(shape)[()]

    def _slice(self, start: int, stop: int) -> Array:
        if self._dtype.hasobject:
            return np.array(self._values[start:stop], object)
        return np.array(self._values.view(self._dtype)[start:stop])
