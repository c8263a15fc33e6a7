"""What a column is made from, in terms that hold on another machine and in a later release.

A sidecar notes these sources beside its rows. Whoever reads the rows looks for the same among their own columns.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, cast

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.names import digest
from episodepipes.base.progress import SlowProgress
from episodepipes.base.session import check_stopping
from episodepipes.base.texts import Texts
from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column
from episodepipes.core.computed import Computed
from episodepipes.core.dtypes import name_dtype
from episodepipes.core.encoded import EncodedColumn, identity_on_disk
from episodepipes.core.episode import Episode
from episodepipes.core.lazy import LazyColumn
from episodepipes.core.rows import Rows
from episodepipes.libraries import deflate
from episodepipes.reading.derived import Derivation, Lineage, derivation_of, split_rate
from episodepipes.reading.reader import part_length
from episodepipes.storage import index
from episodepipes.storage.file import File
from episodepipes.storage.many_files import ManyFiles

Note = Mapping[str, Any]
"""A source as it is saved: its `key`, `place` and `digest`, the `span` of rows that this covers, and its `stamp`."""

_PART = 2**20  # bytes that are hashed at once. The digest of anything larger is kept in the disk cache.


@dataclass(eq=False)
class ColumnSource:
    """Some files; or a column that names none, whose values then stand for it.

    `alignment` says which of its rows are the episode's steps, and `span` which rows are used. `key` is the name
    under which the dataset stores it.
    """

    column: Column
    named: Sequence[File | ManyFiles]
    alignment: str
    span: Sequence[int]
    key: str = ""

    @cached_property
    def files(self) -> list[File]:
        each = (one.find_each() if isinstance(one, ManyFiles) else [one] for one in self.named)
        return list({file.identity: file for files in each for file in files if file is not None}.values())

    @cached_property
    def place(self) -> str:
        what = f"{sum(file.size for file in self.files)} bytes" if self.named else self.column._layout_()
        return f"{self.alignment} of {what}"

    @cached_property
    def stamp(self) -> str | None:
        """A name for this copy of the source, which saves reading it as long as it stays the same."""
        if self.named:
            return _shorten(file.identity for file in self.files)
        return _shorten([ascii(identity_on_disk(self.column))]) if isinstance(self.column, EncodedColumn) else None

    def digest(self, span: Sequence[int]) -> str | None:
        if self.named:
            return _shorten(map(_digest_file, self.files))
        if (rows := range(*span)).stop > len(self.column):
            return None
        make = partial(_digest_values, self.column, rows)
        if (stamp := self.stamp) is None or len(rows) * self.column._layout_().nbytes <= _PART:
            return make()
        return _recall_digest((stamp, rows), make)

    def make_note(self) -> Note:
        found = {"digest": self.digest(self.span), "stamp": self.stamp}
        return {"key": self.key, "place": self.place, "span": list(self.span), **found}

    def is_noted(self, note: Note, *, quick: bool) -> bool:
        """Whether a note is of this source. A `quick` answer reads nothing, and so is no for a copy."""
        with suppress(DataError):
            if self.place == note["place"]:
                is_stamped = note["stamp"] is not None and note["stamp"] == self.stamp
                return is_stamped or (not quick and self.digest(note["span"]) == note["digest"])
        return False


def trace_key(episode: Episode, key: str) -> Iterator[ColumnSource | str]:
    """A key's sources, and texts about the functions on the way from them, which are empty if nothing is known."""
    name = episode.schema[key].stored_as or key
    if key in episode:
        return _name_sources(
            _trace(episode[key], steps := np.arange(len(episode)), steps, episode.first_step, ""), name
        )
    return _name_sources(_trace(episode.meta_columns[key], None, np.arange(1), 0, ""), name)


def _name_sources(traced: Iterable[ColumnSource | str], key: str) -> Iterator[ColumnSource | str]:
    """A source keeps the name of the key that is nearest to it."""
    return (replace(one, key=key) if isinstance(one, ColumnSource) and not one.key else one for one in traced)


def _trace(column: Column, steps: Ints | None, used: Ints, first_step: int, way: str) -> Iterator[ColumnSource | str]:
    """`steps` are the column's rows at the episode's steps, or None for meta. `used` are those that matter at all."""
    column, _ = split_rate(column)
    if isinstance(column, Rows) and not isinstance(column, LazyColumn):
        rows = None if steps is None else column.rows_at(steps).ravel()
        yield from _trace(column.base, rows, column.rows_at(used).ravel(), first_step, way)
    elif (lineage := _find_lineage(column)) is not None:
        yield lineage.recipe
        for name, one in lineage.columns:
            yield from _name_sources(_trace(one, steps, np.arange(len(one)), first_step, way), name)
        for name, one in lineage.meta:
            yield from _name_sources(_trace(one, None, np.arange(1), 0, ""), name)
    else:
        yield from _trace_parts(column, steps, used, first_step, way)


def _trace_parts(
    column: Column, steps: Ints | None, used: Ints, first_step: int, way: str
) -> Iterator[ColumnSource | str]:
    is_computed = isinstance(column, Computed) and not _is_looked_up(column)
    parts = list(_flatten(cast(Computed, column).inputs if is_computed else getattr(column, "_identity_", ())))
    inputs = [part for part in parts if isinstance(part, Column)]
    named = [part for part in parts if isinstance(part, File | ManyFiles)]
    alignment = way + _describe_alignment(steps, first_step)
    if named or not (inputs or is_computed):
        if isinstance(column, LazyColumn):  # whose numbers say where in a shared file it lies
            alignment += ascii([part for part in parts if type(part) in (int, float)])
        yield ColumnSource(column, named, alignment, (int(used.min()), int(used.max()) + 1) if len(used) else (0, 0))
    if isinstance(column, Computed):
        yield f"resized as {cast(tuple[object], column._key_)[0]}" if column.resizes else ""
    for one in inputs:
        if len(one) - len(column) in (0, 1):
            is_whole = isinstance(column, Computed) and column.whole
            yield from _trace(one, steps, np.arange(len(one)) if is_whole else used, first_step, way)
        else:  # its rows are not the steps, so only the same stages give the same description
            ends = np.array([0, len(one) - 1])[: len(one)]
            yield from _trace(one, ends, ends, 0, f"{alignment}, regrouped, ")


def _is_looked_up(column: Computed) -> bool:
    """Texts, such as LeRobot's tasks, come from a table that is not among the inputs. So their values must be noted."""
    return isinstance(layout := column._declared, Layout) and layout.dtype.hasobject  # noqa: SLF001


def _find_lineage(column: Column) -> Lineage | None:
    return derivation.lineage if (derivation := derivation_of(column)) else getattr(column, "_lineage_", None)


def _flatten(identity: object) -> Iterator[object]:
    if isinstance(identity, tuple | list):
        for part in identity:
            yield from _flatten(part)
    else:
        yield identity


def _describe_alignment(steps: Ints | None, first_step: int) -> str:
    """Trimming an episode leaves this as it is, if its steps are consecutive rows."""
    if steps is None or not len(steps):
        return "all"
    return f"from row {steps[0] - first_step}" if (np.diff(steps) == 1).all() else f"rows {digest(steps)}"


@lru_cache(4096)
def _digest_file(file: File) -> str:
    def hash_bytes() -> str:
        hasher = hashlib.sha256()
        with file.open() as stream, SlowProgress(f"Checking {file.name}", file.size, "B") as progress:
            while True:
                with progress.waiting():
                    hasher.update(part := stream.read(_PART))
                if not part:
                    break
                check_stopping()
                progress.advance(len(part))
        with file.open():  # which raises if it was written to meanwhile
            return hasher.hexdigest()

    return hash_bytes() if file.size <= _PART else _recall_digest(file.identity, hash_bytes)


def _digest_values(column: Column, rows: range) -> str:
    hasher, some = hashlib.sha256(), part_length(column)
    for first in rows[::some]:
        hasher.update(_bytes_of(column[first : min(first + some, rows.stop)]))
    return hasher.hexdigest()[:32]


def check_inputs(derivation: Derivation, arrays: Sequence[Array]) -> int:
    """A checksum of all that one call of a function is given. SHA-256 would take as long as decoding does."""
    checksum = 0
    for values in (*arrays, *(column[:] for column in derivation.meta.values())):
        checksum = deflate.crc32(f"{name_dtype(values.dtype)}{values.shape}".encode(), checksum)
        checksum = deflate.crc32(_bytes_of(values), checksum)
    return checksum


def _bytes_of(values: Array) -> bytes | memoryview:
    if not values.dtype.hasobject:
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data if values.nbytes else b""
    with np.printoptions(threshold=sys.maxsize, floatmode="unique", legacy="1.21"):  # for arrays among objects
        return "".join(map(ascii, values.tolist())).encode()


def _recall_digest(name: object, make: Callable[[], str]) -> str:
    """Of the ranks on a machine only one reads the source."""
    found: str = index.recall_or_make(("digest", name), lambda: {"digest": Texts.of([make()])})["digest"][0]
    return found


def _shorten(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()[:32]
