"""The distinct rows that a batch wants of one key: reading them, and putting them through its fields' transforms."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, printable, quoted
from episodepipes.core.arrays import Array, Ints, Layout, layout_of, read_only
from episodepipes.core.column import ArrayColumn, blank
from episodepipes.core.encoded import EncodedColumn
from episodepipes.core.field import Field, numpy_dtype_of, transforms_of
from episodepipes.reading.key import Key, Read, Request, each_in_turn, read_rows
from episodepipes.reading.plan import Cells
from episodepipes.reading.resizing import leading_resize, resized_video
from episodepipes.tensors.autocast import without_autocast


class _Stretch(NamedTuple):
    """Rows of one layout, and the place of the first among all distinct rows."""

    first: int
    values: Array


class DistinctRows:
    """One key's `wanted` rows, which its `reads` cover in order. `fields` say what is left to do to those rows."""

    def __init__(
        self, key: Key, fields: Sequence[Field], cells: Sequence[Cells], request: Request, resident: Array | None
    ) -> None:
        self._key, self.fields, self.request = key, fields, request
        self.wanted = wanted = request.plan.wanted(cells, key.per_step)
        if resident is None or not len(wanted.rows):
            self.reads = key.reads(request.plan, wanted)
        else:
            self.reads = [Read(ArrayColumn(resident), wanted.rows, slice(0, len(wanted.rows)))]
        self._resize_before_cache()
        self.skew = 1 if self.reads and self._decodes_pictures(self.reads[0]) else 0
        """libjpeg-turbo writes rows that start on a 32-byte boundary past the CPU's cache, and waits for each one.
        Decoding to an odd address avoids that, and measured 8% faster."""

    def _resize_before_cache(self) -> None:
        """Leave a resize that all fields begin with to the reads, if they are of video."""
        first = leading_resize(transforms_of(self.fields[0]))
        if not first or any(leading_resize(transforms_of(field)) != first for field in self.fields[1:]):
            return
        reads = []
        for read in self.reads:
            if (column := resized_video(read.column, first)) is None:
                return
            reads.append(read._replace(column=column))
        if reads:
            self.reads = reads
            self.fields = [replace(field, transform=transforms_of(field)[len(first) :]) for field in self.fields]

    def _decodes_pictures(self, read: Read) -> bool:
        if not isinstance(read.column, EncodedColumn) or read.column.unit != "step":
            return False
        shape, dtype = read.layout()
        return len(shape) == 3 and dtype == np.uint8

    def read(self, read: Read, out: Array, wait: bool, batch_rows: Ints | None = None) -> bool:
        """`read_rows`, with the episode and its steps named in any error."""
        try:
            return read_rows(read, out, self.request.cache, wait=wait, batch_rows=batch_rows)
        except Exception:
            with self._key.naming(self.request.plan, self.wanted, read.part):
                raise

    def read_all(self) -> list[Array]:
        """For each field, all the rows as the batch holds them."""
        if self.reads:  # A layout is asked for just before its read, as finding it may decode the wanted block.
            stretches = [self._read_stretch(reads, layout) for layout, reads in groupby(self.reads, Read.layout)]
        else:  # All is padding; a blank step shows what the transforms make.
            shape, dtype = self._key.column(self.request.plan, self.request.plan.lead)._layout_()
            stretches = [_Stretch(0, np.full((1, *shape), blank(dtype), dtype))]
        return [self._join_stretches(field, stretches) for field in self.fields]

    def _read_stretch(self, reads: Iterator[Read], layout: Layout) -> _Stretch:
        first = (lead := next(reads)).part.start
        values = self.request.allocate((len(self.wanted.rows) - first,), layout, self.skew)
        last = each_in_turn(chain([lead], reads), partial(self._read_into, _Stretch(first, values)))
        return _Stretch(first, values[: last.part.stop - first])

    def _read_into(self, stretch: _Stretch, read: Read, wait: bool) -> bool:
        return self.read(read, stretch.values[read.part.start - stretch.first : read.part.stop - stretch.first], wait)

    def _join_stretches(self, field: Field, stretches: list[_Stretch]) -> Array:
        parts = [self.transform(field, stretch.values, stretch.first) for stretch in stretches]
        layout = layout_in_batch(field, layout_of(parts[0]))
        for stretch, part in zip(stretches[1:], parts[1:], strict=True):
            self.check_alike(layout_in_batch(field, layout_of(part)), stretch.first, layout, 0)
        if len(parts) == 1 and parts[0].dtype == layout.dtype and parts[0].flags.c_contiguous:
            return parts[0]
        values = self.request.allocate((sum(map(len, parts)),), layout)
        np.concatenate(parts, out=values, casting="unsafe")
        return values

    def transform(self, field: Field, values: Array, first: int, stop: int | None = None) -> Array:
        """Put the rows from place `first` on through a field's transforms, or through those before `stop`."""
        count = len(values)
        for transform in transforms_of(field)[:stop]:
            try:
                with without_autocast():
                    values = np.asarray(transform(read_only(values)))
            except Exception as error:
                error.add_note(printable(f'while transforming "{self._key.name}" of {self._location(first)}'))
                raise
            if values.shape[:1] != (count,):
                name = quoted([self._key.name])
                raise ValueError(f"A transform of {name} made shape {list(values.shape)} of {count} steps.")
        return values

    def check_alike(self, layout: Layout, place: int, model: Layout, model_place: int) -> None:
        """Raise unless the rows at two places have come out with one layout."""
        if layout != model:
            raise unlike(self._key.name, layout, self._location(place), model, self._location(model_place))

    def _location(self, place: int) -> str:
        plan = self.request.plan
        return plan.episode(int(self.wanted.episodes[place]) if self.reads else plan.lead).location


def is_as_stored(field: Field, dtype: np.dtype[np.generic]) -> bool:
    """Whether a field neither transforms nor casts steps of this dtype."""
    return not transforms_of(field) and (field.dtype is None or numpy_dtype_of(field) == dtype)


def layout_in_batch(field: Field, transformed: Layout) -> Layout:
    """The layout in which a batch holds a field's transformed steps."""
    if (dtype := numpy_dtype_of(field)) is None:
        dtype = transformed.dtype
    return Layout(transformed.shape, np.dtype(object) if dtype.kind in "SUT" else dtype.newbyteorder("="))


def unlike(key: str, layout: Layout, location: str, other: Layout, other_location: str) -> DataError:
    cure = "a transform that makes them alike" if layout.shape != other.shape else "a dtype"
    return DataError(
        f'{location}: a step of "{key}" is {layout}, but in {other_location} it is {other}; give its Field {cure}.'
    )
