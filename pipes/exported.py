"""Telling whether an npz file that is there already holds an episode."""

from collections.abc import Callable

import numpy as np

from episodepipes.base.errors import quoted
from episodepipes.core.arrays import Array
from episodepipes.core.column import ArrayColumn, Column
from episodepipes.core.encoded import EncodedColumn, FromColumns
from episodepipes.core.episode import Episode
from episodepipes.core.rows import base_of
from episodepipes.formats.npz import arrays as npz
from episodepipes.storage.file import File

_SMALL = 2**20  # bytes of a stored column that cost too little to leave unread
_ROUNDING = 1e-4  # of the largest value, by which a model's results may differ from run to run


class Comparison:
    """Compares files with episodes for much less than writing them would cost.

    `values` gives a key of an episode as it is written. Without `by_value`, only keys and lengths are compared.
    """

    def __init__(self, values: Callable[[Episode, str], Array], by_value: bool) -> None:
        self._values, self._by_value = values, by_value
        self._computed: set[str] = set()
        """The keys whose function has given what a file holds, and is not run again."""

    def difference(self, episode: Episode, file: File) -> str | None:
        """What the file has that the episode has not, if anything."""
        arrays, columns = npz.all_arrays(file), episode._all_columns_
        if arrays.keys() != columns.keys():
            return f"has the keys {quoted(sorted(arrays))}, and not {quoted(sorted(columns))}"
        for key, column in episode.columns.items():
            if arrays[key].rows != len(column):
                return f'has {arrays[key].rows or 0} rows of "{key}", and not {len(column)}'
        if self._by_value:
            for key in columns:
                if not self._agrees(episode, key, arrays[key]):
                    return f'has another shape, dtype or values in "{key}"'
        return None

    def _agrees(self, episode: Episode, key: str, array: npz.NpzArray) -> bool:
        column = episode._all_columns_[key]
        if (source := npz.stored_array(column)) is not None:
            copied = (source.header, source.member.crc) == (array.header, array.member.crc)
            return copied or _equal(source.values(), array.values())
        base, _ = base_of(column)
        if isinstance(base, ArrayColumn):
            return _equal(self._values(episode, key), array.values())
        if isinstance(base, EncodedColumn) and not isinstance(base, FromColumns):
            if key in episode and array.member.size > _SMALL and not column.dtype.hasobject:
                return _starts_alike(column, array)
            return _equal(self._values(episode, key), array.values())
        if key not in self._computed:
            if not _equal(self._values(episode, key), array.values(), _ROUNDING):
                return False
            if len(column):
                self._computed.add(key)
        return True


def _starts_alike(column: Column, array: npz.NpzArray) -> bool:
    header = array.header
    if (column.shape, column.dtype) != (header.shape, header.dtype):
        return False
    first = column[:1].tobytes()
    with array.opened() as (stream, member):
        return member.head(stream, header.size + len(first)).startswith(first, header.size)


def _equal(values: Array, stored: Array, rounding: float = 0) -> bool:
    if (values.shape, values.dtype) != (stored.shape, stored.dtype):
        return False
    if rounding and stored.dtype in (np.float16, np.float32):
        largest = float(np.abs(stored[np.isfinite(stored)]).max(initial=0))
        share = max(rounding, float(np.finfo(stored.dtype).eps))
        return np.allclose(values, stored, rtol=0, atol=share * largest, equal_nan=True)
    return values.tobytes() == stored.tobytes()
