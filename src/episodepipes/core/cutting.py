"""The episodes that lie end to end in one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.core.arrays import Ints
from episodepipes.core.column import Column, ConstantColumn
from episodepipes.core.episode import Episode, missing_key
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.rows import Rows
from episodepipes.core.table import EpisodeTable


class WholeArray(ABC):
    """A column of one step that is a whole stored array, as meta is."""

    @abstractmethod
    def by_rows(self) -> Column:
        """The same array, with its first axis for time."""


def rows_of(episode: Episode, key: str) -> Column:
    """A column, or an array in meta, by its first axis."""
    if key in episode:
        return episode[key]
    if (column := episode.meta_columns.get(key)) is None:
        raise missing_key(episode, key)
    if not column.step_shape:
        raise DataError(f'{episode.location}: "{key}" is one value, where an array is needed.')
    return column.by_rows() if isinstance(column, WholeArray) else ConstantColumn(column[0])


def cut_up(episode: Episode, bounds: Ints, each: Sequence[str] = (), final: Sequence[str] = ()) -> EpisodeTable:
    """Cut an episode into pieces at `bounds`, which rise from 0 to its length.

    Arrays in `each` have a row for each piece, and those in `final` one row more for each than it has steps.
    """
    count = len(bounds) - 1
    arrays = {key: rows_of(episode, key) for key in (*each, *final)}
    for key, array in arrays.items():
        if len(array) != (needed := count + len(episode) if key in final else count):
            raise DataError(
                f'{episode.location}: "{key}" has {len(array)} rows, where {count} episodes with {len(episode)} steps '
                f"need {needed}."
            )
    columns = {key: PieceRows(column, bounds[:-1]) for key, column in episode.columns.items() if key not in arrays}
    columns |= {key: PieceRows(arrays[key], bounds[:-1] + np.arange(count), True) for key in final}
    return Pieces(episode, np.diff(bounds), columns, {key: arrays[key] for key in each}).table()


class PieceRows(NamedTuple):
    """One key of all pieces: the column that holds them, and the row at which each starts."""

    column: Column
    starts: Ints
    has_final_rows: bool = False


class Pieces:
    """The episodes that are cut from a `whole` one. The columns in `each` have a row for each, which is its meta."""

    def __init__(
        self, whole: Episode, lengths: Ints, columns: Mapping[str, PieceRows], each: Mapping[str, Column]
    ) -> None:
        self._whole, self._lengths, self._columns, self._each = whole, lengths, columns, each
        self._meta = {key: column for key, column in whole.meta_columns.items() if key not in columns}

    def _id(self, place: int) -> str:
        return f"{self._whole.id}/{place}"

    def table(self) -> EpisodeTable:
        return EpisodeTable(list(map(self._id, range(len(self._lengths)))), self._lengths, self._episode)

    def _episode(self, place: int) -> Episode:
        return Episode(
            self._id(place),
            int(self._lengths[place]),
            LazyColumns(self._columns, partial(self._column, place)),
            meta_columns=self._meta
            | {key: Rows(column, range(place, place + 1)) for key, column in self._each.items()},
            location=f"{self._whole.location}, episode {place}",
            file=self._whole.file,
            source=self._whole.source,
            schema=self._whole.schema,
        )

    def _column(self, place: int, key: str) -> Column:
        column, starts, final = self._columns[key]
        start, length = int(starts[place]), int(self._lengths[place])
        is_last = place == len(self._lengths) - 1
        spare = is_last and key in self._whole and column is self._whole[key] and len(column) > len(self._whole)
        return Rows(column, range(start, start + length + 1 if final or spare else start + length))


def read_counts(episode: Episode, given: str | Sequence[int]) -> Ints:
    """Whole numbers that are given, or that the episode has under a key."""
    values = rows_of(episode, given)[:] if isinstance(given, str) else np.asarray(given)
    if values.size != len(values) or values.dtype.kind not in "iuf" or not ((values >= 0) & (values % 1 == 0)).all():
        named = f'"{given}"' if isinstance(given, str) else "what is given"
        raise DataError(f"{episode.location}: {named} must be a list of whole numbers, none negative.")
    return values.reshape(-1).astype(np.int64)


def bounds_from_lengths(episode: Episode, lengths: str | Sequence[int]) -> Ints:
    """The bounds of pieces with these lengths, which must fill the episode."""
    bounds: Ints = np.concatenate([[0], read_counts(episode, lengths).cumsum()])
    if bounds[-1] != len(episode):
        raise DataError(f"{episode.location}: the lengths add up to {bounds[-1]} steps, but it has {len(episode)}.")
    return bounds


def bounds_from_starts(episode: Episode, starts: Ints) -> Ints:
    """The bounds of pieces that start at these steps. The episode's start and end may be among them or not."""
    bounds, total = starts.tolist(), len(episode)
    if bounds[:1] != [0]:
        bounds.insert(0, 0)
    if starts[-1:].tolist() != [total]:
        bounds.append(total)
    if (np.diff(bounds) < 0).any():
        raise DataError(f"{episode.location}: the indices must rise, and stay within its {total} steps.")
    return np.array(bounds)
