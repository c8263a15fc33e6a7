"""The datasets of an HDF5 file, as lazy columns."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import h5py
import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, Needs, Span, copy_steps
from episodepipes.core.errors import DataError
from episodepipes.formats.hdf5 import dataset_at, layout_at, place_of, reading, values_of
from episodepipes.formats.key_templates import Template
from episodepipes.formats.stored import READ_WHOLE, Held, RangeColumn, Stored, bytes_of, check_claim, runs
from episodepipes.formats.zips import fill, naming
from episodepipes.storage.blocks import BlockColumn, active_reading
from episodepipes.storage.fetcher import fetch_now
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
        if not per_step or math.prod(shape) * dtype.itemsize <= READ_WHOLE // (64 if dtype.hasobject else 1):
            return _Whole(self, per_step)
        return _Sliced(self) if self.offset is None else RangeColumn(self.file, self.path, self.offset, shape, dtype)

    def spans(self, start: int, stop: int) -> list[Span]:
        """Where these rows lie, in a distant file."""
        if not self.file._distant:
            return []
        if self.offset is not None:
            return self.file._spans(self.offset, math.prod(self.whole.shape) * self.whole.dtype.itemsize)
        with reading(self.file) as root:
            return _stored_at(self.file, root[self.path], start, stop)

    def read(self, rows: Any, out: Array) -> Array:
        with reading(self.file) as root:
            out[...] = values_of(root[self.path], rows)
        return out


def _stored_at(file: File, dataset: h5py.Dataset, start: int, stop: int) -> list[Span]:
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
        self._key = f"{dataset.file._stamp}\0{dataset.path}\0{per_step}"

    def _needs(self, start: int, stop: int) -> Needs:
        return self._dataset.spans(0, self._dataset.rows or 1), True

    def _decode(self) -> Array:
        return self._dataset.read((), np.empty(*self._dataset.whole)).reshape(self.shape)


class _Sliced(Column):
    """Read through HDF5. A compressed chunk that spans steps is cached, since each of them costs all of it."""

    def __init__(self, dataset: Dataset) -> None:
        shape, dtype = dataset.whole
        super().__init__(shape[0], shape[1:], dtype)
        self._dataset = dataset
        self._key = f"{dataset.file._stamp}\0{dataset.path}"

    def read(self, steps: Ints, out: Array) -> None:
        size, cache = self._dataset.block or 1, active_reading().cache
        if size == 1 or size * out[:1].nbytes > cache.capacity:
            for first, rows in runs(steps, out):
                self._dataset.read(slice(first, first + len(rows)), rows)
            return
        for first in np.unique(steps // size * size).tolist():
            begin, end = steps.searchsorted([first, first + size])
            block = cache.get((self._key, first), partial(self._block, first, min(first + size, len(self))))
            copy_steps(block, steps[begin:end] - first, out[begin:end])

    def _needs(self, start: int, stop: int) -> Needs:
        return self._dataset.spans(start, stop), not self._dataset.file._distant

    def _block(self, first: int, stop: int) -> Array:
        return self._dataset.read(slice(first, stop), np.empty((stop - first, *self.step_shape), self.dtype))


class Frames(Column):
    """One dataset for each step. HDF5 only finds them, as it would read under a lock that all threads share."""

    def __init__(self, file: File, root: h5py.File, template: Template, max_bytes: int) -> None:
        self._file, self._template = file, template
        self._first, self._length = self._span(root)
        first = dataset_at(file, root, template.key(0, self._first).decode())
        with naming(file, template.text):
            check_claim(first.nbytes, max_bytes)
        self._known_layout = layout_at(first, first.shape)
        self._key = f"{file._stamp}\0{template.text}"

    def _span(self, root: h5py.File) -> tuple[int, int]:
        """The first step's number, and the count of steps."""
        folder, slash, _ = self._template.prefix.decode().rpartition("/")
        after = self._template.text[len(folder + slash) :].partition("/")  # the step may name a group
        names = Template(after[0])
        group = root.get(folder or "/")
        found = map(names.parse, map(str.encode, group)) if isinstance(group, h5py.Group) else ()
        steps = sorted(step for _, step in filter(None, found))
        if not steps:
            raise DataError(f'{self._file}: no dataset is named like "{self._template.text}".')
        if steps[-1] - steps[0] >= len(steps) or steps[0] > 1:
            present = set(steps)
            absent = next(step for step in range(min(steps[0], 1), steps[-1]) if step not in present)
            raise DataError(f'{self._file}: "{self._template.key(0, absent).decode()}" is missing.')
        return steps[0], len(steps)

    @property
    def rows(self) -> int:
        return self._length

    def column(self, *, per_step: bool) -> Column:
        if not per_step:
            raise DataError(f'{self._file}: "{self._template.text}" has {len(self)} steps, unlike the episode.')
        return self

    def read(self, steps: Ints, out: Array) -> None:
        places = active_reading().cache.get(self._key, lambda: np.zeros(len(self), np.int64))  # 0 if not known
        unknown = np.flatnonzero(places[steps] == 0).tolist()
        if unknown:
            with reading(self._file) as root:
                for row in unknown:
                    places[steps[row]] = self._find(root, int(steps[row]), out[row : row + 1])
        with naming(self._file, self._template.text), self._file.open() as stream:
            for row, place in enumerate(places[steps].tolist()):
                if place:
                    fill(stream, place, bytes_of(out[row : row + 1]))

    def _needs(self, start: int, stop: int) -> Needs:
        if not self._file._distant:
            return [], True
        names = self._template.keys(0, range(self._first + start, self._first + stop))
        with reading(self._file) as root:
            headers = [root.id.links.get_info(name).u for name in names]
        fetch_now((self._file, header, header + 1024) for header in headers)  # or HDF5 would ask for each in turn
        with reading(self._file) as root:
            datasets = [root[name] for name in names]
            return [
                span for one in datasets for span in _stored_at(self._file, one, 0, len(one) if one.ndim else 1)
            ], False

    def _find(self, root: h5py.File, step: int, out: Array) -> int:
        """Where the step's elements lie. If they do not lie plainly, 0, and they are read into `out`."""
        name = self._template.key(0, self._first + step)
        with suppress(KeyError, ValueError):  # if it is no dataset, the slow way says so
            low = h5py.h5d.open(root.id, name)  # h5py's own objects cost several times as much
            alike = (
                self.dtype.kind in "iuf"
                and low.shape == self.step_shape
                and low.get_type() == h5py.h5t.py_create(self.dtype)
            )
            if alike and low.get_storage_size() and (place := low.get_offset()):
                return int(place)
        dataset = dataset_at(self._file, root, name.decode())
        layout = layout_at(dataset, dataset.shape)
        if layout.shape != self.step_shape or not np.can_cast(layout.dtype, self.dtype):
            raise DataError(f'{self._file}: "{name.decode()}" is {layout}, where the first is {self._layout()}.')
        out[0] = values_of(dataset, ())
        return 0
