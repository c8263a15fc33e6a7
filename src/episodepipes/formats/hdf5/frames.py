"""An HDF5 file with one dataset for each step, as a lazy column."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    File,
    Ints,
    Session,
    download,
    layout_of,
)
from episodepipes.formats.common.errors import check_claim, naming
from episodepipes.formats.common.key_templates import Template
from episodepipes.formats.common.stored import bytes_of
from episodepipes.formats.common.zips import fill
from episodepipes.formats.hdf5.access import dataset_at, layout_at, reading, values_of
from episodepipes.formats.hdf5.columns import stored_at
from episodepipes.libraries import h5py


class _DatasetHeader(NamedTuple):
    """A dataset's header, without the 8 bytes that say where its elements lie.

    Asking HDF5 about a dataset costs as much as reading a frame, and holds the GIL. A dataset whose header is this one
    but for those bytes has the same shape, type and form of storage.
    """

    before: bytes
    after: bytes

    @classmethod
    def of(cls, dataset: h5py.h5d.DatasetID, stream: IO[bytes]) -> _DatasetHeader | None:
        info = h5py.h5o.get_info(dataset)
        stream.seek(info.addr)
        parts = stream.read(min(info.hdr.space.total, 4096)).split(dataset.get_offset().to_bytes(8, "little"))
        return cls(*parts) if len(parts) == 2 and info.hdr.nchunks == 1 and info.hdr.space.total <= 4096 else None

    def place(self, stream: IO[bytes], address: int) -> int:
        """Where the elements of the dataset with its header at `address` lie, or 0 if it differs or has none."""
        stream.seek(address)
        data, start = stream.read(len(self.before) + 8 + len(self.after)), len(self.before)
        alike = data[:start] == self.before and data[start + 8 :] == self.after
        return max(int.from_bytes(data[start : start + 8], "little", signed=True), 0) if alike else 0


class StepDatasets(EncodedColumn):
    """One dataset for each step. HDF5 only finds them, as it would read under a lock that all threads share."""

    unit = "step"

    def __init__(self, file: File, root: h5py.File, template: Template, max_bytes: int) -> None:
        self._file, self._template = file, template
        self._first, length = self._span(root)
        first = dataset_at(file, root, template.key(0, self._first).decode())
        with naming(file, template.text):
            check_claim(first.nbytes, max_bytes)
        super().__init__(length, *layout_at(first.dtype, first.shape), identity=(file, template.text), blocks=1)
        self._header: _DatasetHeader | None = None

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
        return len(self)

    def column(self, *, per_step: bool) -> Column:
        if not per_step:
            raise DataError(f'{self._file}: "{self._template.text}" has {len(self)} steps, unlike the episode.')
        return self

    @cached_property
    def _places(self) -> Ints:
        """Where each step's elements lie, or 0 if that is not known."""
        return np.zeros(len(self), np.int64)

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        places = self._places
        if unknown := np.flatnonzero(places[rows] == 0).tolist():
            with reading(self._file) as root, self._file.open() as stream:
                for row in unknown:
                    places[rows[row]] = self._find(root, stream, int(rows[row]), out[row : row + 1])
        with naming(self._file, self._template.text), self._file.open() as stream:
            for row, place in enumerate(places[rows].tolist()):
                if place:
                    fill(stream, place, bytes_of(out[row : row + 1]))

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        if not self._file.remote:
            return []
        names = self._template.keys(0, (rows + self._first).tolist())
        with reading(self._file) as root:
            headers = [root.id.links.get_info(name).u for name in names]
        download((self._file, header, header + 1024) for header in headers)  # or HDF5 would ask for each in turn
        with reading(self._file) as root:
            datasets = [root[name] for name in names]
            return [part for one in datasets for part in stored_at(self._file, one, 0, len(one) if one.ndim else 1)]

    def _find(self, root: h5py.File, stream: IO[bytes], step: int, out: Array) -> int:
        """Where the step's elements lie. If they do not lie plainly, 0, and they are read into `out`."""
        name = self._template.key(0, self._first + step)
        with suppress(KeyError, ValueError, RuntimeError):  # if it is no dataset, the slow way says so
            link, header = root.id.links.get_info(name), self._header
            if header and link.type == h5py.h5l.TYPE_HARD and (place := header.place(stream, link.u)):
                return place
            low = h5py.h5d.open(root.id, name)  # h5py's own objects cost several times as much
            alike = (
                self.dtype.kind in "iuf"
                and low.shape == self.step_shape
                and low.get_type() == h5py.h5t.py_create(self.dtype)
            )
            if alike and low.get_storage_size() and (place := low.get_offset()):
                self._header = _DatasetHeader.of(low, stream)
                return int(place)
        dataset = dataset_at(self._file, root, name.decode())
        layout = layout_at(dataset.dtype, dataset.shape)
        fits = np.can_cast(layout.dtype, self.dtype, "equiv" if self.dtype.kind == "V" else "safe")  # or it is padded
        if layout.shape != self.step_shape or not fits:
            raise DataError(
                f'{self._file}: "{name.decode()}" is {layout}, where the first is {layout_of(out)}; '
                "save all steps with one shape and dtype."
            )
        out[0] = values_of(dataset, ())
        return 0
