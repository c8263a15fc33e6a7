"""One key's arrays of a batch.

If its rows lie in one array and need no transform, that is one `take`. Otherwise the distinct rows are read,
transformed and put in their cells: all together if they are small, and run by run if a second copy would cost more
than Python for each run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, printable, quoted
from episodepipes.base.memory import SMALLEST
from episodepipes.core.arrays import Array, Ints, Layout, layout_of, read_only
from episodepipes.core.column import ArrayColumn
from episodepipes.core.field import Field
from episodepipes.reading.copies import Copies
from episodepipes.reading.encoded import EncodedColumn
from episodepipes.reading.key import Key, Read, Request, each_in_turn, read_rows
from episodepipes.reading.plan import Cells
from episodepipes.reading.shrunk import MOVES, shrinking, shrunk
from episodepipes.tensors.autocast import without_autocast
from episodepipes.transforms import scale_pixels

_LONG_RUN = 8 * 1024  # bytes from which a run is read straight into its cells
_LONG_TRANSFORM = 64 * 1024  # bytes from which a run is worth a transform call of its own, while in the CPU's cache


def gather(key: Key, fields: Sequence[Field], cells: Sequence[Cells], request: Request, copies: Copies) -> list[Array]:
    """For each field, an array with the axes of its cells and then those of a step. `copies` may have to fill it."""
    if (column := key.located) is not None and _all_as_stored(fields, (layout := column._layout_()).dtype):
        return [_taken(key, *column.locate(some.rows), some, layout, request, copies) for some in cells]
    resident = key.resident(request, cells)
    if resident is not None and _all_as_stored(fields, resident.dtype):
        arrays = [_empty(request, some.rows.shape, layout_of(resident)) for some in cells]
        for some, out in zip(cells, arrays, strict=True):
            resident.take(some.rows, 0, out, "clip")
        return arrays
    return _Gathering(key, request, cells, resident).arrays(fields)


def _taken(
    key: Key, whole: Array, places: Ints, cells: Cells, layout: Layout, request: Request, copies: Copies
) -> Array:
    if places.size * whole.strides[0] < SMALLEST:
        _pad(out := whole.take(places, 0).reshape(cells.rows.shape + layout.shape), cells)
        return out
    out = _empty(request, cells.rows.shape, layout)
    zeros = None if cells.real is None else np.repeat(cells.rows.ravel() == 0, places.size // cells.rows.size)
    copies.add(key.name, whole, places.ravel(), out, zeros)
    return out


def _all_as_stored(fields: Sequence[Field], dtype: np.dtype[Any]) -> bool:
    return _as_stored(fields[0], dtype) and (len(fields) == 1 or _all_as_stored(fields[1:], dtype))


def _as_stored(field: Field, dtype: np.dtype[Any]) -> bool:
    return not field._transforms_ and (field._numpy_dtype_ is None or field._numpy_dtype_ == dtype)


def _empty(request: Request, lead: tuple[int, ...], layout: Layout, skew: int = 0) -> Array:
    assert request.session._workspace_ is not None
    return request.session._workspace_.memory.empty((*lead, *layout.shape), layout.dtype, skew)


class _Gathering:
    def __init__(self, key: Key, request: Request, cells: Sequence[Cells], resident: Array | None) -> None:
        self._key, self._request, self._cells = key, request, cells
        self._wanted = wanted = request.plan.wanted(cells, key.per_step)
        if resident is None or not len(wanted.rows):
            self._reads = key.reads(request.plan, wanted)
        else:
            self._reads = [Read(ArrayColumn(resident), wanted.rows, slice(0, len(wanted.rows)))]
        self._skew = 0

    def arrays(self, fields: Sequence[Field]) -> list[Array]:
        if not self._reads:  # all is padding; a blank step shows what the transforms make
            shape, dtype = self._key.column(self._request.plan, self._request.plan.lead)._layout_()
            return self._dealt(fields, [(0, np.full((1, *shape), blank(dtype), dtype))])
        fields = self._shrink(fields)
        lead = self._reads[0].column
        layout = self._layout(self._reads[0])
        if isinstance(lead, EncodedColumn) and lead.unit == "step" and layout.dtype == np.uint8:
            # libjpeg-turbo writes rows that start on a 32-byte boundary past the CPU's cache, and waits for each one.
            # Decoding to an odd address avoids that, and measured 8% faster.
            self._skew = int(len(layout.shape) == 3)
        if len(fields) == 1 and (runs := self._long_runs(fields[0], layout)) is not None:
            return [self._by_run(fields[0], *runs)]
        return self._dealt(fields, list(self._staged()))

    def _shrink(self, fields: Sequence[Field]) -> Sequence[Field]:
        """Leave a resize that all fields begin with to the reads, if they are of video. Gives what is left to do."""
        first = shrinking(fields[0]._transforms_)
        if not first or any(shrinking(field._transforms_) != first for field in fields[1:]):
            return fields
        reads = []
        for read in self._reads:
            if (column := shrunk(read.column, first)) is None:
                return fields
            reads.append(Read(column, read.rows, read.part))
        self._reads = reads
        return [replace(field, transform=field._transforms_[len(first) :]) for field in fields]

    def _layout(self, read: Read) -> Layout:
        return read.column._layout_near_(int(read.rows[0]))

    def _read(self, read: Read, out: Array, wait: bool, of: Ints | None = None) -> bool:
        try:
            return read_rows(read.column, read.rows, out, self._request, wait, of=of)
        except Exception:
            with self._key.naming(self._request.plan, self._wanted, read.part):
                raise

    # Small steps.

    def _staged(self) -> Iterator[tuple[int, Array]]:
        """The wanted rows, in one array for each stretch of them with one layout, each with the place of its first.

        A layout is asked for just before its read, as finding it may decode the very block that is wanted.
        """
        for layout, reads in groupby(self._reads, self._layout):
            yield self._read_together(reads, layout)

    def _read_together(self, reads: Iterator[Read], layout: Layout) -> tuple[int, Array]:
        first = (lead := next(reads)).part.start
        values = _empty(self._request, (len(self._wanted.rows) - first,), layout, self._skew)
        last = each_in_turn(chain([lead], reads), partial(self._read_into, values, first))
        return first, values[: last.part.stop - first]

    def _read_into(self, values: Array, first: int, read: Read, wait: bool) -> bool:
        return self._read(read, values[read.part.start - first : read.part.stop - first], wait)

    def _dealt(self, fields: Sequence[Field], staged: list[tuple[int, Array]]) -> list[Array]:
        arrays = []
        for field, cells, places in zip(fields, self._cells, self._wanted.places, strict=True):
            parts = [self._transformed(field, values, first) for first, values in staged]
            layout, values = _in_batch(field, parts[0]), parts[0]
            for (first, _), part in zip(staged[1:], parts[1:], strict=True):
                self._check_alike(_in_batch(field, part), first, layout, 0)
            if len(parts) > 1 or values.dtype != layout.dtype or not values.flags.c_contiguous:
                values = _empty(self._request, (sum(map(len, parts)),), layout)
                np.concatenate(parts, out=values, casting="unsafe")
            arrays.append(out := _empty(self._request, places.shape, layout))
            values.take(places, 0, out, "clip")
            _pad(out, cells)
        return arrays

    # Large steps.

    def _long_runs(self, field: Field, layout: Layout) -> tuple[Ints, Ints] | None:
        """Each wanted row's first cell, and where the runs of rows start that lie side by side in the batch."""
        size, least = len(self._wanted.rows) * layout.nbytes, _LONG_TRANSFORM if field._transforms_ else _LONG_RUN
        if size < least * len(self._reads):
            return None
        rows, homes = np.unique(self._cells[0].rows, return_index=True)
        homes = homes[rows > 0]
        starts = np.union1d(_breaks(homes), [read.part.start for read in self._reads])
        return (homes, starts) if size >= least * len(starts) else None

    def _by_run(self, field: Field, homes: Ints, starts: Ints) -> Array:
        cells = self._cells[0]
        made: list[tuple[Array, int]] = []  # the cells in a line, once a run has shown their layout; and that run

        def allocate(layout: Layout, first: int) -> None:
            made.append(
                (_empty(self._request, (cells.rows.size,), layout, 0 if field._transforms_ else self._skew), first)
            )

        def attempt(run: tuple[Read, Ints], wait: bool) -> bool:
            read, of = run
            layout, first = self._layout(read), read.part.start
            home = slice(homes[first], homes[first] + len(read.rows))
            if not made and _as_stored(field, layout.dtype):
                allocate(_in_batch(field, np.empty((0, *layout.shape), layout.dtype)), first)
            if made and not field._transforms_ and layout == layout_of(made[0][0]):
                return self._read(read, made[0][0][home], wait, of)
            values = _empty(self._request, (len(read.rows),), layout, self._skew)
            if not self._read(read, values, wait, of):
                return False
            if not made and _ends_in_scaling(field):  # one step shows the layout, and all can then go straight there
                allocate(_in_batch(field, self._transformed(field, values[:1], first)), first)
            if not (made and self._scaled_into(field, values, first, made[0][0][home])):
                values = self._transformed(field, values, first)
                if not made:
                    allocate(_in_batch(field, values), first)
                self._check_alike(_in_batch(field, values), first, layout_of(made[0][0]), made[0][1])
                made[0][0][home] = values
            return True

        each_in_turn(self._runs(starts), attempt)
        line = made[0][0]
        sources = homes[self._wanted.places[0].ravel()]
        again = np.flatnonzero((sources != np.arange(len(line))) & (cells.rows.ravel() > 0))
        for begin, end in pairwise([*np.union1d(_breaks(again), _breaks(sources[again])).tolist(), len(again)]):
            line[again[begin] : again[end - 1] + 1] = line[sources[again[begin]] : sources[again[end - 1]] + 1]
        out = line.reshape(*cells.rows.shape, *line.shape[1:])
        _pad(out, cells)
        return out

    def _runs(self, starts: Ints) -> Iterator[tuple[Read, Ints]]:
        """The reads, cut at these places, each with the rows of the read that it was cut from."""
        reads = iter(self._reads)
        read = next(reads)
        for begin, end in pairwise([*starts.tolist(), len(self._wanted.rows)]):
            read = read if begin < read.part.stop else next(reads)
            rows = read.rows[begin - read.part.start : end - read.part.start]
            yield Read(read.column, rows, slice(begin, end)), read.rows

    # Transforms.

    def _transformed(self, field: Field, values: Array, first: int, stop: int | None = None) -> Array:
        count = len(values)
        for transform in field._transforms_[:stop]:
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

    def _scaled_into(self, field: Field, values: Array, first: int, out: Array) -> bool:
        """Transform straight into `out`, if all transforms are the library's and the last one can."""
        if (last := _ends_in_scaling(field)) is None:
            return False
        values = self._transformed(field, values, first, stop=-1)
        if values.shape != out.shape or values.dtype != np.uint8 or out.dtype != np.float32:
            return False
        last._into_(values, out)
        return True

    def _location(self, wanted: int) -> str:
        plan = self._request.plan
        return plan.episode(int(self._wanted.episodes[wanted]) if self._reads else plan.lead).location

    def _check_alike(self, layout: Layout, wanted: int, model: Layout, model_wanted: int) -> None:
        if layout != model:
            raise unlike(self._key.name, layout, self._location(wanted), model, self._location(model_wanted))


def _ends_in_scaling(field: Field) -> scale_pixels | None:
    """Its last transform, if that scales pixels and the others only move them."""
    *moves, last = field._transforms_ or [None]
    return last if isinstance(last, scale_pixels) and all(move in MOVES for move in moves) else None


def _breaks(values: Ints) -> Ints:
    """Where each run of consecutive numbers starts."""
    return np.flatnonzero(np.diff(values, prepend=-2) != 1)


def _pad(out: Array, cells: Cells) -> None:
    if cells.real is not None:
        out[cells.rows == 0] = blank(out.dtype)


def _in_batch(field: Field, values: Array) -> Layout:
    shape, dtype = layout_of(values)
    dtype = dtype if field._numpy_dtype_ is None else field._numpy_dtype_
    return Layout(shape, np.dtype(object) if dtype.kind in "SUT" else dtype.newbyteorder("="))


def blank(dtype: np.dtype[Any]) -> Any:
    """What padding holds."""
    return "" if dtype.kind in "OSUT" else np.zeros((), dtype)


def unlike(key: str, layout: Layout, location: str, other: Layout, other_location: str) -> DataError:
    cure = "a transform that makes them alike" if layout.shape != other.shape else "a dtype"
    return DataError(
        f'{location}: a step of "{key}" is {layout}, but in {other_location} it is {other}; give its Field {cure}.'
    )
