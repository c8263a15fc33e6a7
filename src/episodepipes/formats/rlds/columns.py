"""The features of one record, as lazy columns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from episodepipes.extending import Array, ByteRanges, Column, DataError, EncodedColumn, Ints, Layout, Session, layout_of
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.jpeg import jpeg_shape
from episodepipes.formats.common.open_files import keep_open
from episodepipes.formats.common.pictures import JPEG_START
from episodepipes.formats.common.stored import READ_WHOLE, RangeColumn, runs
from episodepipes.formats.rlds import decoding, protobuf
from episodepipes.formats.rlds.description import TfdsFeature
from episodepipes.formats.rlds.records import TfRecord, reader

_SMALL_RECORD = 2**20  # bytes up to which a record is read whole and checked for any key, with no note on disk
_LARGE_STEP = 4096  # bytes


def by_step(feature: TfdsFeature) -> bool:
    """Whether each step is an item that is worth reading alone."""
    large = feature.regular and math.prod(feature.shape) * feature.dtype.itemsize > _LARGE_STEP
    alone = feature.encoding == "picture" or (large and feature.encoding != "none")
    return alone and feature.per_step and not feature.sequences


def column(record: TfRecord, feature: TfdsFeature, location: str) -> Column:
    label = f'{location}: "{feature.key}"'
    if by_step(feature) and record.length:
        return _Items(record, feature, label)
    if feature.per_step and feature.regular and feature.dtype == np.float32:
        kind, start, stop = record.entries[feature.stored]
        size = 4 * record.length * math.prod(feature.shape)
        if kind == protobuf.FLOATS and size > READ_WHOLE and 0 < stop - start - size <= 6:  # packed as one field
            return _Floats(record, feature, label, stop - size)
    return _WholeFeature(record, feature, label)


@contextmanager
def _explain_errors(label: str) -> Iterator[None]:
    with naming(label), understanding("TensorFlow Datasets"):
        yield


def _after_check(record: TfRecord, ranges: ByteRanges) -> ByteRanges:
    """Have a remote record checked while it is downloaded ahead, and not when a batch waits for it."""

    def check_first() -> ByteRanges:
        record.check()
        return ranges

    return [check_first] if record.file.remote else ranges


class _Floats(RangeColumn):
    """Many floats, of which only the wanted steps are read."""

    def __init__(self, record: TfRecord, feature: TfdsFeature, label: str, offset: int) -> None:
        super().__init__(record.file, feature.key, offset, (record.length, *feature.shape), feature.dtype)
        self._record, self._label = record, label

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return _after_check(self._record, super().byte_ranges(block, rows))

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        with _explain_errors(self._label):
            self._record.check()
        super().decode(block, rows, out, session)


class _WholeFeature(EncodedColumn):
    cheap_below, returns_new = READ_WHOLE, True

    def __init__(self, record: TfRecord, feature: TfdsFeature, label: str) -> None:
        layout = (feature.shape, feature.dtype) if feature.regular else (None, None)
        length = record.length if feature.per_step else 1
        super().__init__(length, *layout, identity=(record.file, record.start, repr(feature)))
        self._record, self._feature, self._label = record, feature, label
        self._small = record.stop - record.start <= _SMALL_RECORD

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        record = self._record
        if self._small:
            return [(record.file, record.start, record.stop + 4)]
        ranges = [(record.file, *record.entries[name][1:]) for name in decoding.parts_of(self._feature)]
        return _after_check(record, ranges)

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        record = self._record
        with _explain_errors(self._label), record.file.open() as stream:
            if not self._small:
                record.check()
            read = session.once(record, record.read_checked) if self._small else reader(stream)
            return decoding.decode_feature(
                self._feature, len(self), lambda name: protobuf.values(read, record.entries[name])
            )


class _Items(EncodedColumn):
    """Pictures may differ in size, and can then still be read singly."""

    unit = "step"

    def __init__(self, record: TfRecord, feature: TfdsFeature, label: str) -> None:
        super().__init__(record.length, identity=(record.file, record.start, repr(feature)), blocks=1)
        self._record, self._feature, self._label = record, feature, label

    def _read_items(self, steps: Ints) -> list[bytes]:
        places = self._record.places()[self._feature.stored]
        if len(places) != len(self):
            raise DataError(f"it has {len(places)} steps, where the episode has {len(self)}")
        found = []
        with Session.current() as session, keep_open(self._record.file, session) as stream:
            for first, run in runs(steps, steps):  # one read for each
                bounds = places[first : first + len(run)].tolist()
                (origin, _), (_, end) = bounds[0], bounds[-1]
                stream.seek(origin)
                data = stream.read(end - origin)
                found += [data[start - origin : stop - origin] for start, stop in bounds]
        return found

    def layout(self) -> Layout:
        with _explain_errors(self._label):
            (data,), feature = self._read_items(np.arange(1)), self._feature
            if feature.encoding == "picture" and feature.shape[2:] == (3,) and data[:3] == JPEG_START:
                return Layout(jpeg_shape(data), np.dtype(np.uint8))
            return layout_of(decoding.item(feature, data)[None])

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        record, name = self._record, self._feature.stored
        return [
            lambda: [(record.file, int(record.places()[name][rows[0], 0]), int(record.places()[name][rows[-1], 1]))]
        ]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        try:
            for place, data in enumerate(self._read_items(rows)):
                if (values := decoding.item(self._feature, data, target := out[place, ...])) is not target:
                    if (layout := layout_of(values[None])) != layout_of(out):
                        raise DataError(f"step {rows[place]} is {layout}, where the first is {layout_of(out)}")
                    target[...] = values
        except Exception:
            with _explain_errors(self._label):
                raise

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer):
            return super().__getitem__(index)
        steps = np.array([range(len(self))[index]])
        with _explain_errors(self._label):
            return np.array(decoding.item(self._feature, self._read_items(steps)[0]))
