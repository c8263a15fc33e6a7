"""Filling sidecars, as `run` does. Threads decode, the caller's thread calls the functions, and one more writes."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.session import Session
from episodepipes.base.thread_pool import PendingCall, ThreadPool
from episodepipes.core.arrays import Array, layout_of
from episodepipes.core.column import Column, read_steps
from episodepipes.core.dtypes import kind_of
from episodepipes.core.episode import Episode
from episodepipes.reading.derived import Derivation, derivation_of
from episodepipes.reading.filling import FillResult
from episodepipes.reading.kept import FoundPiece, Kept, find_kept, name_of
from episodepipes.reading.provenance import check_inputs
from episodepipes.reading.reader import StepReader, part_length
from episodepipes.reading.sidecar_writer import EncodedRows, SidecarWriter, SourceNotes
from episodepipes.storage.sidecar import Piece
from episodepipes.tensors.ranks import cpu_share

_MOST_READERS = 8  # each of which holds the inputs of a call
_CHECKED = 16 * 2**20  # bytes that are read at once to check them


@dataclass(eq=False)
class _Task:
    """The work on one episode."""

    location: str
    columns: list[Kept]
    origins: dict[Kept, SourceNotes] = field(default_factory=dict)
    """Of the columns that have rows to compute."""
    copies: list[tuple[Kept, FoundPiece, Piece]] = field(default_factory=list)
    """Sound pieces, with notes of this copy of their sources."""
    error: DataError | None = None
    reading: PendingCall[None] | None = None


_Message = tuple[_Task, tuple[Kept, range, Any] | None]
"""Some rows of a column, with their `EncodedRows` or their call's inputs and a checksum; or None once all are read."""


def keep_episodes(items: Iterable[Any]) -> Generator[Any, None, None]:
    """Store what the episodes' sidecars lack, and give what became of each. Other items pass."""
    count = min(cpu_share(), _MOST_READERS)
    with SidecarWriter() as writer, ThreadPool(count, "episodepipes-keep") as readers:
        job, busy = _KeepingJob(writer), 0
        try:
            for item in items:
                found = map(find_kept, item.columns.values() if isinstance(item, Episode) else ())
                if not (columns := [kept for kept in found if kept is not None and kept.shelf.writes]):
                    yield item
                    continue
                task, busy = _Task(item.location, columns), busy + 1
                task.reading = readers.submit(job.read_episode, task)
                if busy > count:
                    yield job.finish_episode()
                    busy -= 1
            for _ in range(busy):
                yield job.finish_episode()
        finally:
            job.stopping.set()


class _KeepingJob:
    def __init__(self, writer: SidecarWriter) -> None:
        self._writer, self._reader, self.stopping = writer, StepReader(), threading.Event()
        self._ready: queue.Queue[_Message] = queue.Queue(2)

    def read_episode(self, task: _Task) -> None:
        """On a reader's thread. One thread reads all of an episode, so that its decoder need not seek."""
        try:
            with Session():
                for kept in task.columns:
                    self._read_column(task, kept)
        except DataError as error:
            task.error = error
        finally:
            self._send((task, None))

    def _read_column(self, task: _Task, kept: Kept) -> None:
        with self._reader.episode(once=True):
            if (stored := kept.mark_rows(_check_pieces(task, kept))).all():
                return
            if (column := kept.column) is None:
                raise kept.describe_lack(int(stored.argmin()))
            sources = kept.sources.of_key(kept.key)
            origin = SourceNotes([source.make_note() for source in sources], kept.sources.make_witness(sources))
            derivation = derivation_of(column)
            length = derivation.count_rows_a_call() if derivation else part_length(column)
        if derivation and not kept._timed_:
            self._adopt_pieces(task, kept, derivation, origin, stored)
        if not stored.all():
            task.origins[kept] = origin
        for rows in (range(first, min(first + length, len(kept))) for first in range(0, len(kept), length)):
            if self.stopping.is_set() or task.error:
                return
            if not stored[rows.start : rows.stop].all():
                with self._reader.episode(once=True):
                    read = _read_call(derivation, rows) if derivation else _read_part(kept, column, rows)
                    self._send((task, (kept, rows, read)))

    def _adopt_pieces(
        self, task: _Task, kept: Kept, derivation: Derivation, origin: SourceNotes, stored: Array
    ) -> None:
        """Mark as `stored` the rows whose inputs are still the same, in a file that has changed or grown."""

        def is_unchanged(start: int, stop: int, checksum: int) -> bool:
            with self._reader.episode(once=True):
                return not self.stopping.is_set() and _read_call(derivation, range(start, stop))[1] == checksum

        for piece in kept.shelf.sidecar.find_pieces(edition := kept.editions[0], name_of(kept.episode)):
            if piece.calls and kept.is_exact(piece) and not stored[piece.start : piece.stop].any():
                found = FoundPiece(edition, piece, range(piece.start, piece.stop), [])
                calls = zip([piece.start, *(stop for stop, _ in piece.calls)], piece.calls, strict=False)
                if _is_sound(kept, found) and all(is_unchanged(start, *call) for start, call in calls):
                    task.copies.append((kept, found, piece._replace(sources=origin.sources, witness=origin.witness)))
                    stored[piece.start : piece.stop] = True

    def _send(self, message: _Message) -> None:
        while not self.stopping.is_set():
            with suppress(queue.Full):
                return self._ready.put(message, timeout=0.1)

    def finish_episode(self) -> FillResult:
        """Make the calls that are ready, of whichever episodes, until one of those is finished."""
        while True:
            task, work = self._ready.get()
            if work is None:
                break
            try:
                if task.error is None:
                    self._add_rows(task, *work)
            except DataError as error:
                task.error = error
        assert task.reading is not None
        task.reading.result()
        if task.error is not None:
            return FillResult("failed", task.location, task.error)
        for kept in task.columns:
            self._writer.begin(kept)
        for kept, found, piece in task.copies:
            self._writer.add_copy(kept.shelf.sidecar, found.edition, piece)
        return FillResult("written" if task.origins else "skipped", task.location)

    def _add_rows(self, task: _Task, kept: Kept, rows: range, read: Any) -> None:
        self._writer.begin(kept)
        assert kept.column is not None
        if derivation := derivation_of(kept.column):
            inputs, checksum = read
            values = derivation.make_rows(rows, inputs)
            fresh = derivation.mark_fresh(np.array(rows), values) if kept._timed_ else None
            read = _encode_part(kept, rows, values, fresh)._replace(calls=[(rows.stop, checksum)])
        self._writer.add(kept, task.origins[kept], read)


def _check_pieces(task: _Task, kept: Kept) -> Iterator[FoundPiece]:
    """The pieces that pass their checksums."""
    for found in kept.find_pieces():
        if _is_sound(kept, found):
            if (renewed := kept.sources.renew(found.piece, found.sources)) != found.piece:
                task.copies.append((kept, found, renewed))
            yield found


def _is_sound(kept: Kept, found: FoundPiece) -> bool:
    rows = np.arange(max(found.rows.start, 0), min(found.rows.stop, len(kept)))
    (shape, dtype), size = found.layout, len(rows) * found.layout.nbytes
    parts = filter(len, np.array_split(rows, size // _CHECKED + 1))
    return all(kept.read_piece(found, part, np.empty((len(part), *shape), dtype)) for part in parts)


def _read_call(derivation: Derivation, rows: range) -> tuple[list[Array], int]:
    return (inputs := derivation.read_inputs(rows)), check_inputs(derivation, inputs)


def _read_part(kept: Kept, column: Column, rows: range) -> EncodedRows:
    steps = np.arange(rows.start, rows.stop)
    return _encode_part(kept, rows, read_steps(column, steps), column._fresh_(steps))


def _encode_part(kept: Kept, rows: range, values: Array, fresh: Array | None) -> EncodedRows:
    if kind_of(values.dtype) in "OVT" or not values.nbytes:
        raise DataError(
            f'{kept.episode.location}: a step of "{kept.key}" is {layout_of(values)}, and a sidecar keeps arrays of '
            "numbers or of NumPy's text; derive() such a key from it."
        )
    form = kept.choose_form(layout := layout_of(values))
    stale = [] if fresh is None else (np.flatnonzero(~fresh) + rows.start).tolist()
    return EncodedRows(rows, kept.shelf.codec.make_form(*form).encode_steps(values), layout, form, stale)
