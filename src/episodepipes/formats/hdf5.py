"""The datasets of an HDF5 file, as lazy columns."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import h5py
import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, copy_steps
from episodepipes.core.errors import CodecError, DataError, PipeError
from episodepipes.core.job import current_task
from episodepipes.formats.key_templates import Template
from episodepipes.formats.stored import READ_WHOLE, Held, RangeColumn, Stored, bytes_of, check_claim, placeholder, runs
from episodepipes.formats.zips import fill, naming
from episodepipes.storage.blocks import BlockColumn, active_reading
from episodepipes.storage.file import File
from episodepipes.storage.watched import Watched

_DEEPEST = 64


@contextmanager
def opened(file: File) -> Iterator[h5py.File]:
    """Through a Python file, so that HDF5 takes no lock, and shares nothing with the user's own handles."""
    stream = Watched(file)
    with stream.attached(), _translated(file, stream), h5py.File(stream, "r") as root:
        yield root


@contextmanager
def _translated(file: File, stream: Watched) -> Iterator[None]:
    try:
        yield
    except (PipeError, MemoryError):
        raise
    except Exception as error:  # h5py reports damage as an OSError, KeyError, RuntimeError, ValueError or TypeError
        stream.seek(0)
        cause = placeholder(stream.read(64)) or f"not an HDF5 file, or cut short or damaged ({error})"
        raise DataError(f"{file}: {cause}.") from error


@contextmanager
def _reading(file: File) -> Iterator[h5py.File]:
    """The open file, which a job keeps while it reads from it: opening costs as much as reading several frames."""
    task = current_task.get()
    with opened(file) if task is None else task.handles.get("hdf5", _Latest).use(file) as root:
        yield root


class _Latest(AbstractContextManager["_Latest"]):
    """One HDF5 file, parsed but without a descriptor between uses."""

    def __init__(self) -> None:
        self._stream: Watched | None = None
        self._root: h5py.File | None = None

    @contextmanager
    def use(self, file: File) -> Iterator[h5py.File]:
        if self._stream is None or self._stream.file != file:
            self.__exit__()
            self._stream = Watched(file)
        try:
            with self._stream.attached(), _translated(file, self._stream):
                self._root = self._root or h5py.File(self._stream, "r")
                yield self._root
        except BaseException:
            self.__exit__()  # what it has parsed may come from a failed read
            raise

    def __exit__(self, *_: object) -> None:
        if self._root is not None:
            self._root.close()
        self._stream = self._root = None


def paths(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dataset's path with None, and each attribute's with its owner and name."""
    if prefix.count("/") > _DEEPEST:
        raise ValueError(f"its groups are nested more than {_DEEPEST} deep, or hold themselves")
    yield from ((prefix + name, (group, name)) for name in group.attrs)
    for name in group:
        outside = isinstance(group.get(name, getlink=True), h5py.ExternalLink)
        if not outside and isinstance(group.get(name), h5py.Group):
            yield from paths(group[name], f"{prefix}{name}/")
        else:
            yield prefix + name, None


def attribute(owner: h5py.Group, name: str) -> Stored:
    value = owner.attrs[name]
    return Held(None if isinstance(value, h5py.Empty) else bytes(value) if isinstance(value, bytes) else value)


def _dataset(file: File, root: h5py.File, path: str) -> h5py.Dataset:
    """The dataset, if all of its data is in this file and can be decoded."""
    linked = isinstance(root.get(path, getlink=True), h5py.ExternalLink)
    if not linked and not isinstance(root.get(path), h5py.Dataset):
        raise DataError(f'{file}: "{path}" is missing, or is not a dataset.')
    if linked or (dataset := root[path]).is_virtual or dataset.external:
        raise DataError(
            f'{file}: "{path}" keeps its data in other files, which are not followed; leave it out of keys=.'
        )
    filters = dataset.id.get_create_plist()
    for number, *_, name in map(filters.get_filter, range(filters.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            raise CodecError(
                f'{file}: "{path}" needs the HDF5 filter {number} {name.decode(errors="replace")}, which is not '
                "installed; the file is not damaged. Importing hdf5plugin adds the common filters."
            )
    return dataset


def _layout(dataset: h5py.Dataset, shape: tuple[int, ...]) -> Layout:
    text = h5py.check_string_dtype(dataset.dtype) or dataset.dtype.hasobject
    dtype = np.dtype(object) if text else dataset.dtype.base.newbyteorder("=")
    return Layout(shape + dataset.dtype.shape, np.dtype(dtype.str) if dtype.metadata else dtype)  # h5py marks enums so


def _values(dataset: h5py.Dataset, rows: Any) -> Any:
    text = h5py.check_string_dtype(dataset.dtype)  # what is marked as ASCII is often a JPEG, and stays bytes
    return (dataset.asstr() if text and text.encoding == "utf-8" else dataset)[rows]


def _place(dataset: h5py.Dataset) -> int | None:
    """Where its elements lie in the file, if they do so just as in memory."""
    if dataset.dtype.kind not in "iuf" or not dataset.dtype.isnative or not dataset.id.get_storage_size():
        return None
    offset: int | None = dataset.id.get_offset()
    return offset if dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype) else None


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
        dataset = _dataset(file, root, path)
        if dataset.shape is None:
            return Held(None)
        block = dataset.chunks[0] if dataset.chunks and dataset.id.get_create_plist().get_nfilters() else None
        with naming(file, path):
            check_claim(math.prod(dataset.shape[1:]) * dataset.dtype.itemsize * (block or 1), max_bytes)
        return cls(file, path, _layout(dataset, dataset.shape), _place(dataset), block)

    @property
    def rows(self) -> int | None:
        return self.whole.shape[0] if self.whole.shape else None

    def column(self, *, per_step: bool) -> Column:
        shape, dtype = self.whole
        if not per_step or math.prod(shape) * dtype.itemsize <= READ_WHOLE // (64 if dtype.hasobject else 1):
            return _Whole(self, per_step)
        return _Sliced(self) if self.offset is None else RangeColumn(self.file, self.path, self.offset, shape, dtype)

    def read(self, rows: Any, out: Array) -> Array:
        with _reading(self.file) as root:
            out[...] = _values(root[self.path], rows)
        return out


class _Whole(BlockColumn):
    _costly = False

    def __init__(self, dataset: Dataset, per_step: bool) -> None:
        shape = dataset.whole.shape if per_step else (1, *dataset.whole.shape)
        super().__init__(shape[0], shape[1:], dataset.whole.dtype)
        self._dataset = dataset
        self._key = f"{dataset.file._stamp}\0{dataset.path}\0{per_step}"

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

    def _block(self, first: int, stop: int) -> Array:
        return self._dataset.read(slice(first, stop), np.empty((stop - first, *self.step_shape), self.dtype))


class Frames(Column):
    """One dataset for each step. HDF5 only finds them, as it would read under a lock that all threads share."""

    def __init__(self, file: File, root: h5py.File, template: Template, max_bytes: int) -> None:
        self._file, self._template = file, template
        self._first, self._length = self._span(root)
        first = _dataset(file, root, template.key(0, self._first).decode())
        with naming(file, template.text):
            check_claim(first.nbytes, max_bytes)
        self._known_layout = _layout(first, first.shape)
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
            absent = next(step for step in range(min(steps[0], 1), steps[-1]) if step not in set(steps))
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
            with _reading(self._file) as root:
                for row in unknown:
                    places[steps[row]] = self._find(root, int(steps[row]), out[row : row + 1])
        with naming(self._file, self._template.text), self._file.open() as stream:
            for row, place in enumerate(places[steps].tolist()):
                if place:
                    fill(stream, place, bytes_of(out[row : row + 1]))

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
        dataset = _dataset(self._file, root, name.decode())
        layout = _layout(dataset, dataset.shape)
        if layout.shape != self.step_shape or not np.can_cast(layout.dtype, self.dtype):
            raise DataError(f'{self._file}: "{name.decode()}" is {layout}, where the first is {self._layout()}.')
        out[0] = _values(dataset, ())
        return 0
