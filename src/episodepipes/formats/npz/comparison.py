"""Telling whether an npz file that is there already holds an episode."""

import hashlib
import time
import zipfile

import numpy as np

from episodepipes.extending import (
    Array,
    ArrayColumn,
    Column,
    Computed,
    EncodedColumn,
    Episode,
    File,
    Rows,
    base_of,
    identity_on_disk,
    quoted,
)
from episodepipes.formats.npz.arrays import NpzArray, all_arrays, stored_array
from episodepipes.formats.npz.values import list_columns, read_values

_SMALL = 2**20  # bytes of a stored column that cost too little to leave unread
_ROUNDING = 1e-4  # of the largest value, by which a model's results may differ from run to run
_SECONDS_AT_FIRST, _SECONDS_A_FILE = 1.0, 0.05  # that computing one key may take of a resumed job


def stamp_sources(episode: Episode) -> bytes:
    """A digest of the versions of the files that an episode is decoded or computed from, for its zip's comment."""
    columns = list_columns(episode)
    named = [(key, _name_sources(columns[key])) for key in sorted(columns) if stored_array(columns[key]) is None]
    if not (named := [(key, sources) for key, sources in named if sources]):
        return b""
    return hashlib.blake2b(repr(named).encode(errors="surrogatepass"), digest_size=16).hexdigest().encode()


def _name_sources(column: Column) -> list[object]:
    if (array := stored_array(column)) is not None:
        return [(array.member.crc, array.member.size)]  # which a copy of the file shares
    if isinstance(base_of(column)[0], EncodedColumn):
        return [identity_on_disk(column)]
    if isinstance(column, Rows):
        return _name_sources(column.base)
    inputs = column.inputs if isinstance(column, Computed) else ()
    return [name for one in inputs if isinstance(one, Column) for name in _name_sources(one)]


class Comparison:
    """Compares files with episodes. While their sources are unchanged, that costs much less than writing them would.

    Without `by_value`, only keys and lengths are compared.
    """

    def __init__(self, by_value: bool) -> None:
        self._by_value = by_value
        self._seconds_left: dict[str, float] = {}
        """For computing each key. A cheap function never uses them up, and a dear one is run now and then."""

    def find_difference(self, episode: Episode, file: File) -> str | None:
        """Say in words how the file differs from the episode, if it does."""
        arrays, columns = all_arrays(file), list_columns(episode)
        if arrays.keys() != columns.keys():
            return f"has the keys {quoted(sorted(arrays))}, and not {quoted(sorted(columns))}"
        for key, column in episode.columns.items():
            if arrays[key].rows != len(column):
                return f'has {arrays[key].rows or 0} rows of "{key}", and not {len(column)}'
        if self._by_value:
            same_sources = stamp_sources(episode) == _read_stamp(file)
            for key, column in columns.items():
                if not self._agrees(episode, key, column, arrays[key], same_sources):
                    return f'has another shape, dtype or values in "{key}"'
        return None

    def _agrees(self, episode: Episode, key: str, column: Column, array: NpzArray, same_sources: bool) -> bool:
        if (source := stored_array(column)) is not None:
            copied = (source.header, source.member.crc) == (array.header, array.member.crc)
            return copied or _equal(source.values(), array.values())
        base, _ = base_of(column)
        if isinstance(base, ArrayColumn):
            return _equal(read_values(episode, key), array.values())
        if isinstance(base, EncodedColumn):
            is_dear = key in episode and array.member.size > _SMALL
            return (is_dear and same_sources) or _equal(read_values(episode, key), array.values())
        left = self._seconds_left[key] = self._seconds_left.get(key, _SECONDS_AT_FIRST) + _SECONDS_A_FILE
        if left <= 0 and same_sources:
            return True
        started, stored = time.perf_counter(), array.values()
        if not _equal(read_values(episode, key), stored, _ROUNDING):
            return False
        if same_sources and np.count_nonzero(stored):  # zeros say little of a function
            self._seconds_left[key] -= time.perf_counter() - started
        return True


def _read_stamp(file: File) -> bytes:
    with file.open_latest() as (stream, _), zipfile.ZipFile(stream) as archive:
        return archive.comment


def _equal(values: Array, stored: Array, rounding: float = 0) -> bool:
    if (values.shape, values.dtype) != (stored.shape, stored.dtype):
        return False
    if rounding and stored.dtype in (np.float16, np.float32):
        largest = float(np.abs(stored[np.isfinite(stored)]).max(initial=0))
        share = max(rounding, float(np.finfo(stored.dtype).eps))
        return np.allclose(values, stored, rtol=0, atol=share * largest, equal_nan=True)
    return values.tobytes() == stored.tobytes()
