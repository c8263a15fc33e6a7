"""One key across the episodes of a batch."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from episodepipes.core.arrays import Array, Ints, Layout, layout_of, read_only
from episodepipes.core.episode import missing_key
from episodepipes.core.errors import DataError, PipeError, StorageError, printable, quoted
from episodepipes.core.field import Field
from episodepipes.core.memory import Memory
from episodepipes.pipes.gathering.rows import Rows
from episodepipes.transforms import channels_first, channels_last, flip_channels, scale_pixels

_MOVES = channels_first, channels_last, flip_channels  # they give views, so calling one in vain costs nothing


class Key:
    """Reads, transforms and allocates for one key, and names the episode in any error. An `owner` is an episode's
    place in `rows.episodes`. Meta counts as a column of one step.
    """

    def __init__(self, name: str, rows: Rows, memory: Memory, time_first: bool) -> None:
        self.name, self.rows, self._memory = name, rows, memory
        self.per_step = name in rows.episodes[0].columns
        self.time_first = time_first and self.per_step
        try:
            self.columns = [(e.columns if self.per_step else e.meta_columns)[name] for e in rows.episodes]
        except KeyError:
            raise self._absence() from None

    def _absence(self) -> DataError:
        """Why some episode does not hold the key as the first one does."""
        episodes = self.rows.episodes
        for episode in episodes:
            if self.name not in episode.columns and self.name not in episode.meta_columns:
                return missing_key(episode, self.name)
        once = next(episode for episode in episodes if self.name not in episode.columns)
        steps = next(episode for episode in episodes if self.name in episode.columns)
        return not_per_step(self.name, once.location, steps.location)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self._memory.empty(shape, dtype, self.columns[0]._skew_ if dtype.itemsize == 1 else 0)

    def reach(self, field: Field) -> Hashable:
        """All that a field's cells depend on."""
        ahead = self.per_step and (field.offsets if isinstance(field.offsets, int) else max(field.offsets)) > 0
        return self.per_step, field.offsets, field.pad, tuple(map(len, self.columns)) if ahead else None

    def cells(self, field: Field) -> tuple[Ints, Array]:
        """[B, T, O] each: the step that fills a cell (-1 for a zero), and whether the cell is real."""
        if (reach := self.reach(field)) not in self.rows.shared:
            self.rows.shared[reach] = self._cells(field)
        cells: tuple[Ints, Array] = self.rows.shared[reach]
        return cells

    def _cells(self, field: Field) -> tuple[Ints, Array]:
        rows = self.rows
        if self.per_step and rows.full and field.offsets == 0:
            return rows.steps[:, :, None], rows.real[:, :, None]
        live = rows.live[:, None, None]
        if not self.per_step:
            if field.offsets != 0:
                raise DataError(f'{rows.episodes[0].location}: "{self.name}" is meta, so it has no offsets.')
            return live - 1, live
        offsets = np.atleast_1d(field.offsets)
        steps = rows.steps[:, :, None] + offsets
        lengths = np.array([(e.length, len(column)) for e, column in zip(rows.episodes, self.columns, strict=True)])
        ends = lengths[rows.owners][:, None, (offsets > 0).astype(np.intp)]  # only an offset reaches an extra row
        real = rows.real[:, :, None] & (steps >= 0) & (steps < ends)
        if field.pad == "zero":
            return np.where(real, steps, -1), real
        return np.where(live, np.minimum(np.maximum(steps, 0), ends - 1), -1), real

    def read(self, owner: int, steps: Ints, out: Array) -> None:
        try:
            self.columns[owner]._fill_(steps, out)
        except Exception as error:
            where = f'{self.rows.episodes[owner].location}: "{self.name}", steps {steps[0]} to {steps[-1]}'
            if isinstance(error, PipeError | MemoryError):
                error.add_note(printable(f"while reading {where}"))
                raise
            raise (StorageError if isinstance(error, OSError) else DataError)(f"{where}: raised {error!r}.") from error

    def transformed_into(self, field: Field, values: Array, owner: int, out: Array) -> bool:
        """Transform straight into `out`, if all transforms are the library's and the last one can."""
        *moves, last = field._transforms or [None]
        if not (isinstance(last, scale_pixels) and all(move in _MOVES for move in moves)):
            return False
        values = self.transformed(field, values, owner, stop=-1)
        if values.shape != out.shape or values.dtype != np.uint8 or out.dtype != np.float32:
            return False
        last._into(values, out)
        return True

    def transformed(self, field: Field, values: Array, owner: int, stop: int | None = None) -> Array:
        count = len(values)
        for transform in field._transforms[:stop]:
            try:
                values = np.asarray(transform(read_only(values)))
            except Exception as error:
                error.add_note(printable(f'while transforming "{self.name}" of {self.rows.episodes[owner].location}'))
                raise
            if values.shape[:1] != (count,):
                raise ValueError(
                    f"A transform of {quoted([self.name])} made shape {list(values.shape)} of {count} steps."
                )
        return values

    def allocate(self, field: Field, values: Array) -> Array:
        """The field's array for steps like `values`: [B, T, O, ...], or [T, B, O, ...] if time comes first."""
        count, width = len(self.rows.segments), self.rows.width if self.per_step else 1
        shape, dtype = _in_batch(field, values)
        lead = (width, count) if self.time_first else (count, width)
        return self.empty((*lead, 1 if isinstance(field.offsets, int) else len(field.offsets), *shape), dtype)

    def check_alike(self, field: Field, values: Array, owner: int, model: Array, model_owner: int) -> None:
        if (mine := _in_batch(field, values)) != (theirs := _in_batch(field, model)):
            episodes = self.rows.episodes
            raise unlike(self.name, mine, episodes[owner].location, theirs, episodes[model_owner].location)


def _in_batch(field: Field, values: Array) -> Layout:
    shape, dtype = layout_of(values)
    dtype = dtype if field._numpy_dtype is None else field._numpy_dtype
    return Layout(shape, np.dtype(object) if dtype.kind in "SUT" else dtype.newbyteorder("="))


def blank(dtype: np.dtype[Any]) -> Any:
    """What padding holds."""
    return "" if dtype.kind in "OSUT" else np.zeros((), dtype)


def unlike(key: str, layout: Layout, location: str, other: Layout, other_location: str) -> DataError:
    cure = "a transform that makes them alike" if layout.shape != other.shape else "a dtype"
    return DataError(
        f'{location}: a step of "{key}" is {layout}, but in {other_location} it is {other}; give its Field {cure}.'
    )


def not_per_step(key: str, location: str, other_location: str) -> DataError:
    return DataError(f'{location}: "{key}" is not one value a step, as it is in {other_location}.')
