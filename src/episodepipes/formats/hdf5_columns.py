"""The datasets of an HDF5 file, as lazy columns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, Needs, Span, copy_steps
from episodepipes.core.libraries import h5py
from episodepipes.formats.hdf5 import dataset_at, layout_at, place_of, reading, values_of
from episodepipes.formats.stored import READ_WHOLE, Held, RangeColumn, Stored, check_claim, runs
from episodepipes.formats.zips import naming
from episodepipes.storage.blocks import BlockColumn, active_reading
from episodepipes.storage.file import File


@dataclass(frozen=True, slots=True)
class Dataset:
    """One dataset, whose first axis may be time."""

    file: File
    path: str
    whole: Layout
    offset: int | None
    block: int | None
    """The rows that are decompressed together."""

    @classmethod
    def at(cls, file: File, root: h5py.File, path: str, max_bytes: int) -> Stored:
        dataset = dataset_at(file, root, path)
        if dataset.shape is None:
            return Held(None)
        block = dataset.chunks[0] if dataset.chunks and dataset.id.get_create_plist().get_nfilters() else None
        with naming(file, path):
            check_claim(math.prod(dataset.shape[1:]) * dataset.dtype.itemsize * (block or 1), max_bytes)
        return cls(file, path, layout_at(dataset, dataset.shape), place_of(dataset), block)

    @property
    def rows(self) -> int | None:
        return self.whole.shape[0] if self.whole.shape else None

    def column(self, *, per_step: bool) -> Column:
        shape, dtype = self.whole
        if not per_step or self.whole.nbytes <= READ_WHOLE // (64 if dtype.hasobject else 1):
            return _Whole(self, per_step)
        return _Sliced(self) if self.offset is None else RangeColumn(self.file, self.path, self.offset, shape, dtype)

    def spans(self, start: int, stop: int) -> list[Span]:
        """Where these rows lie, in a distant file."""
        if not self.file._distant:
            return []
        if self.offset is not None:
            return self.file._spans(self.offset, self.whole.nbytes)
        with reading(self.file) as root:
            return stored_at(self.file, root[self.path], start, stop)

    def read(self, rows: Any, out: Array) -> Array:
        with reading(self.file) as root:
            out[...] = values_of(root[self.path], rows)
        return out


def stored_at(file: File, dataset: h5py.Dataset, start: int, stop: int) -> list[Span]:
    if dataset.chunks is None:
        return file._spans(dataset.id.get_offset() or 0, dataset.id.get_storage_size())
    rows, *rest = dataset.chunks
    across = (range(0, size, part) for size, part in zip(dataset.shape[1:], rest, strict=True))
    chunks = map(dataset.id.get_chunk_info_by_coord, product(range(start - start % rows, stop, rows), *across))
    return [span for chunk in chunks if chunk.size for span in file._spans(chunk.byte_offset, chunk.size)]


class _Whole(BlockColumn):
    _costly = False

    def __init__(self, dataset: Dataset, per_step: bool) -> None:
        shape = dataset.whole.shape if per_step else (1, *dataset.whole.shape)
        super().__init__(shape[0], shape[1:], dataset.whole.dtype)
        self._dataset = dataset
        self._key_ = f"{dataset.file._stamp}\0{dataset.path}\0{per_step}"

    def _needs_(self, start: int, stop: int) -> Needs:
        return self._dataset.spans(0, self._dataset.rows or 1), True

    def _decode(self) -> Array:
        return self._dataset.read((), np.empty(*self._dataset.whole)).reshape(self.shape)


class _Sliced(Column):
    """Read through HDF5. A compressed chunk that spans steps is cached, since each of them costs all of it."""

    def __init__(self, dataset: Dataset) -> None:
        shape, dtype = dataset.whole
        super().__init__(shape[0], shape[1:], dtype)
        self._dataset = dataset
        self._key_ = f"{dataset.file._stamp}\0{dataset.path}"

    def read(self, steps: Ints, out: Array) -> None:
        size, cache = self._dataset.block or 1, active_reading().cache
        if size == 1 or size * out[:1].nbytes > cache.capacity:
            for first, rows in runs(steps, out):
                self._dataset.read(slice(first, first + len(rows)), rows)
            return
        for first in np.unique(steps // size * size).tolist():
            begin, end = steps.searchsorted([first, first + size])
            block = cache.get((self._key_, first), partial(self._block, first, min(first + size, len(self))))
            copy_steps(block, steps[begin:end] - first, out[begin:end])

    def _needs_(self, start: int, stop: int) -> Needs:
        return self._dataset.spans(start, stop), not self._dataset.file._distant

    def _block(self, first: int, stop: int) -> Array:
        return self._dataset.read(slice(first, stop), np.empty((stop - first, *self.step_shape), self.dtype))
