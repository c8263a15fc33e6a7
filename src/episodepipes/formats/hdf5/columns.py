"""The datasets of an HDF5 file, as lazy columns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    EncodedColumn,
    File,
    Ints,
    Layout,
    Session,
    WholeArray,
    as_step,
)
from episodepipes.formats.common.errors import check_claim, naming
from episodepipes.formats.common.stored import READ_WHOLE, Held, RangeColumn, Stored, runs
from episodepipes.formats.hdf5.access import check_storage, dataset_at, layout_at, place_of, reading, values_of
from episodepipes.libraries import h5py

_LEAST_READ = 2**16  # bytes
_LONGEST_HELD = 256  # characters


@dataclass(frozen=True, slots=True)
class Dataset:
    """One dataset, whose first axis may be time."""

    file: File
    path: str
    whole: Layout
    offset: int | None
    block: int | None
    """The rows that are read together."""

    @classmethod
    def at(cls, file: File, root: h5py.File, path: str, max_bytes: int, member: Any = None) -> Stored:
        """`member` is what `open_member` gave for the path, if it was asked. Each call of h5py's counts here."""
        dataset = member if isinstance(member, h5py.h5d.DatasetID) else dataset_at(file, root, path).id
        check_storage(file, path, storage := dataset.get_create_plist())
        if (shape := dataset.shape) is None:
            return Held(None)
        dtype = (kind := dataset.get_type()).dtype
        chunk = storage.get_chunk()[0] if storage.get_layout() == h5py.h5d.CHUNKED else None
        step, block = math.prod(shape[1:]) * dtype.itemsize, chunk if chunk and storage.get_nfilters() else None
        with naming(file, path):
            check_claim(step * (block or 1), max_bytes)
        if step < _LEAST_READ and not dtype.hasobject:  # h5py is too slow to be asked for less
            block = block or (chunk if chunk and step * chunk <= 2**24 else 1)
            block *= -(-_LEAST_READ // max(step * block, 1))
        return cls(file, path, layout_at(dtype, shape), place_of(dataset, kind, dtype), block)

    @property
    def rows(self) -> int | None:
        return self.whole.shape[0] if self.whole.shape else None

    def column(self, *, per_step: bool) -> Column:
        shape, dtype = self.whole
        if not per_step or self.whole.nbytes <= READ_WHOLE // (64 if dtype.hasobject else 1):
            return _WholeDataset(self, per_step)
        return (
            _DatasetRows(self) if self.offset is None else RangeColumn(self.file, self.path, self.offset, shape, dtype)
        )

    def byte_ranges(self, start: int, stop: int) -> ByteRanges:
        """Where these rows lie, in a remote file."""
        if not self.file.remote:
            return []
        if self.offset is not None:
            return [(self.file, self.offset, self.offset + self.whole.nbytes)]
        with reading(self.file) as root:
            return stored_at(self.file, root[self.path], start, stop)

    def read(self, rows: Any, out: Array) -> None:
        with reading(self.file) as root:
            out[...] = values_of(root[self.path], rows)


def stored_at(file: File, dataset: h5py.Dataset, start: int, stop: int) -> list[tuple[File, int, int]]:
    if dataset.chunks is None:
        return [(file, offset := dataset.id.get_offset() or 0, offset + dataset.id.get_storage_size())]
    rows, *rest = dataset.chunks
    across = (range(0, size, part) for size, part in zip(dataset.shape[1:], rest, strict=True))
    chunks = map(dataset.id.get_chunk_info_by_coord, product(range(start - start % rows, stop, rows), *across))
    return [(file, chunk.byte_offset, chunk.byte_offset + chunk.size) for chunk in chunks if chunk.size]


class _WholeDataset(EncodedColumn, WholeArray):
    cheap_below = math.inf

    def __init__(self, dataset: Dataset, per_step: bool) -> None:
        shape = dataset.whole.shape if per_step else (1, *dataset.whole.shape)
        super().__init__(shape[0], shape[1:], dataset.whole.dtype, identity=(dataset.file, dataset.path, per_step))
        self._dataset = dataset

    def by_rows(self) -> Column:
        return self._dataset.column(per_step=True)

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return self._dataset.byte_ranges(0, self._dataset.rows or 1)

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        self._dataset.read((), out.reshape(self._dataset.whole.shape))


class _DatasetRows(EncodedColumn):
    """A dataset's rows, read through HDF5: by the chunk, unless each step is large and stored on its own."""

    unit = "step"
    cheap_below = 2**20

    def __init__(self, dataset: Dataset) -> None:
        (shape, dtype), size = dataset.whole, dataset.block or 1
        identity = dataset.file, dataset.path
        super().__init__(shape[0], shape[1:], dtype, identity=identity, blocks=size, unit="block" if size > 1 else None)
        self._dataset = dataset

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return self._dataset.byte_ranges(int(rows[0]), int(rows[-1]) + 1)

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        for first, run in runs(rows, out):
            self._dataset.read(slice(first, first + len(run)), run)


class Attribute(EncodedColumn):
    """A large attribute, such as the description of its scene that robomimic gives each episode."""

    rows = None
    cheap_below = math.inf

    def __init__(self, file: File, owner: str, name: str) -> None:
        super().__init__(1, identity=(file, owner, name))
        self._file, self.owner, self.name = file, owner, name

    def column(self, *, per_step: bool) -> Column:
        return self

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        with reading(self._file) as root:
            return as_step(_value_of(root[self.owner], self.name))[None]


def attribute(file: File, owner: h5py.Group, name: str) -> Stored:
    value = _value_of(owner, name)
    small = len(value) <= _LONGEST_HELD if isinstance(value, str) else isinstance(value, np.number | np.bool_ | None)
    return Held(value) if small else Attribute(file, owner.name, name)


def attributes_above(file: File, root: h5py.File, path: str) -> dict[str, Stored]:
    """List the attributes of the groups that hold `path`, of which the nearest prevails."""
    parts = path.split("/")
    owners = [root["/" + "/".join(parts[:depth])] for depth in range(len(parts))]
    return {name: attribute(file, owner, name) for owner in owners for name in owner.attrs}


def _value_of(owner: h5py.Group, name: str) -> Any:
    value = owner.attrs[name]
    return None if isinstance(value, h5py.Empty) else bytes(value) if isinstance(value, bytes) else value
