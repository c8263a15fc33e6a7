"""Telling whether an npz file that is there already holds an episode."""

import numpy as np

from episodepipes.extending import Array, ArrayColumn, Column, EncodedColumn, Episode, File, base_of, quoted
from episodepipes.formats.npz.arrays import NpzArray, all_arrays, stored_array
from episodepipes.formats.npz.values import list_columns, read_values

_SMALL = 2**20  # bytes of a stored column that cost too little to leave unread
_ROUNDING = 1e-4  # of the largest value, by which a model's results may differ from run to run


class Comparison:
    """Compares files with episodes for much less than writing them would cost.

    Without `by_value`, only keys and lengths are compared.
    """

    def __init__(self, by_value: bool) -> None:
        self._by_value = by_value
        self._computed: set[str] = set()
        """The keys whose function has given what a file holds, and is not run again."""

    def find_difference(self, episode: Episode, file: File) -> str | None:
        """Say in words how the file differs from the episode, if it does."""
        arrays, columns = all_arrays(file), list_columns(episode)
        if arrays.keys() != columns.keys():
            return f"has the keys {quoted(sorted(arrays))}, and not {quoted(sorted(columns))}"
        for key, column in episode.columns.items():
            if arrays[key].rows != len(column):
                return f'has {arrays[key].rows or 0} rows of "{key}", and not {len(column)}'
        if self._by_value:
            for key, column in columns.items():
                if not self._agrees(episode, key, column, arrays[key]):
                    return f'has another shape, dtype or values in "{key}"'
        return None

    def _agrees(self, episode: Episode, key: str, column: Column, array: NpzArray) -> bool:
        if (source := stored_array(column)) is not None:
            copied = (source.header, source.member.crc) == (array.header, array.member.crc)
            return copied or _equal(source.values(), array.values())
        base, _ = base_of(column)
        if isinstance(base, ArrayColumn):
            return _equal(read_values(episode, key), array.values())
        if isinstance(base, EncodedColumn):
            if key in episode and array.member.size > _SMALL and not column.dtype.hasobject:
                return _starts_alike(column, array)
            return _equal(read_values(episode, key), array.values())
        if key not in self._computed:
            if not _equal(read_values(episode, key), array.values(), _ROUNDING):
                return False
            if len(column):
                self._computed.add(key)
        return True


def _starts_alike(column: Column, array: NpzArray) -> bool:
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
