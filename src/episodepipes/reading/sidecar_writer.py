"""Gathering the rows of many episodes into the packs of a sidecar."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from episodepipes.base.errors import StorageError
from episodepipes.base.thread_pool import PendingCall, ThreadPool
from episodepipes.core.arrays import Array, Layout
from episodepipes.core.dtypes import name_dtype
from episodepipes.reading.disk_forms import Form
from episodepipes.reading.kept import Kept, name_of
from episodepipes.reading.provenance import Note
from episodepipes.storage.sidecar import Edition, Piece, Sidecar, name_pack

_MOST_BYTES, _MOST_PIECES = 128 * 2**20, 2**14  # that wait to be written
_LEAST_WAIT, _LONGEST_WAIT = 0.5, 300.0  # seconds. Between these, a kill loses at most a third of a job's work.


class EncodedRows(NamedTuple):
    """Some rows of a column, as its form has encoded them."""

    rows: range
    encoded: Array
    layout: Layout
    form: tuple[str | None, int]
    stale: list[int]
    calls: Sequence[Sequence[int]] = ()


class SourceNotes(NamedTuple):
    """What is noted of the data that a column is computed from."""

    sources: Sequence[Note]
    witness: Note | None


class _Pack:
    """Rows of one layout and form. The consecutive parts of one column make one piece."""

    def __init__(self, form: Form) -> None:
        self.form, self.runs = form, dict[object, list[tuple[Piece, list[Array]]]]()

    def add(self, owner: object, piece: Piece, encoded: Array) -> None:
        runs = self.runs.setdefault(owner, [])
        if runs and (last := runs[-1][0]).stop == piece.start:
            joined = last._replace(
                stop=piece.stop, stale=[*last.stale, *piece.stale], calls=[*last.calls, *piece.calls]
            )
            runs[-1] = joined, [*runs[-1][1], encoded]
        else:
            runs.append((piece, [encoded]))

    def write(self, sidecar: Sidecar, edition: Edition) -> list[Piece]:
        runs = [run for own in self.runs.values() for run in own]
        rows = np.concatenate([encoded for _, parts in runs for encoded in parts])
        name = name_pack() + (".safetensors" if rows.dtype.hasobject else ".npy")
        sidecar.write(f"{edition.folder}/{name}", self.form.lay_out(rows))
        starts = np.cumsum([0, *(piece.stop - piece.start for piece, _ in runs)]).tolist()
        return [
            piece._replace(pack=name, at=at, pack_rows=len(rows)) for (piece, _), at in zip(runs, starts, strict=False)
        ]


_Where = tuple[Sidecar, Edition]
_Packs = dict[_Where, dict[object, _Pack]]


class SidecarWriter:
    """Writes now and then, on a thread of its own, and once more when it is left, even by an error."""

    def __init__(self) -> None:
        self._packs: _Packs = defaultdict(dict)
        self._copies: dict[_Where, list[Piece]] = defaultdict(list)
        self._begun: set[_Where] = set()
        self._bytes = self._pieces = 0
        self._began = self._written = time.monotonic()
        self._writer = ThreadPool(1, "episodepipes-pack")
        self._writing: PendingCall[None] | None = None

    def begin(self, kept: Kept) -> None:
        """Make the column's edition the one that readers get, if its function is at hand."""
        if (where := (sidecar := kept.shelf.sidecar, edition := kept.editions[0])) not in self._begun:
            if kept.column is not None:
                meaning = kept.episode.schema[kept.key].as_plain()
                sidecar.write_edition(replace(edition, meaning=meaning, replaces=kept.list_replaced()))
            self._begun.add(where)

    def add(self, kept: Kept, origin: SourceNotes, part: EncodedRows) -> None:
        (rows, encoded, layout, form, stale, calls), episode = part, kept.episode
        own = name_of(episode), episode.first_step, len(episode), kept.steps, rows.start, rows.stop
        shape, dtype = list(map(int, layout.shape)), name_dtype(layout.dtype)
        piece = Piece(*own, origin.sources, stale, shape, dtype, form, witness=origin.witness, calls=calls)
        packs = self._packs[kept.shelf.sidecar, kept.editions[0]]
        packs.setdefault((layout, form), _Pack(kept.shelf.codec.make_form(*form))).add(kept.identity, piece, encoded)
        self._note_added(sum(map(len, encoded)) if encoded.dtype.hasobject else encoded.nbytes)

    def add_copy(self, sidecar: Sidecar, edition: Edition, piece: Piece) -> None:
        """List a stored piece once more, with notes that spare this copy's readers the reading of its sources."""
        self._copies[sidecar, edition].append(piece)
        self._note_added(0)

    def _note_added(self, size: int) -> None:
        self._bytes, self._pieces = self._bytes + size, self._pieces + 1
        wait = min(max((self._written - self._began) / 2, _LEAST_WAIT), _LONGEST_WAIT)
        if self._bytes >= _MOST_BYTES or self._pieces >= _MOST_PIECES or time.monotonic() > self._written + wait:
            self._flush()

    def _flush(self) -> None:
        self._wait()
        packs, copies, self._packs, self._copies = self._packs, self._copies, defaultdict(dict), defaultdict(list)
        self._bytes, self._pieces, self._written = 0, 0, time.monotonic()
        self._writing = self._writer.submit(_write_packs, packs, copies)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._writer:
            self._flush()
            self._wait()
        for sidecar in {sidecar for sidecar, _ in self._begun}:
            sidecar.refresh()
        for sidecar, edition in self._begun if failure is None else ():
            with suppress(StorageError):  # it only saves time, and the sidecar may be read-only
                sidecar.write_index(edition)


def _write_packs(packs: _Packs, copies: dict[_Where, list[Piece]]) -> None:
    for (sidecar, edition), own in packs.items():
        sidecar.write_pieces(edition, [piece for pack in own.values() for piece in pack.write(sidecar, edition)])
    for (sidecar, edition), pieces in copies.items():
        with suppress(StorageError):
            sidecar.write_pieces(edition, pieces)
