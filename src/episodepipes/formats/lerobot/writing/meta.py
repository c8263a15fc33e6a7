"""The episodes' meta, as further columns of the table of episodes."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from episodepipes.extending import DataError, Episode
from episodepipes.formats.lerobot.further import FINAL, is_further
from episodepipes.formats.lerobot.writing.texts import is_list_of_texts
from episodepipes.libraries import pa


class MetaColumns:
    """The meta of `count` episodes, each of which is added in turn. `taken` has the names of the steps' columns."""

    def __init__(self, count: int, taken: Collection[str]) -> None:
        self._count, self._taken = count, taken
        self._values: defaultdict[str, dict[int, Any]] = defaultdict(dict)

    def add(self, number: int, episode: Episode, left_out: Collection[str]) -> None:
        for key in episode.meta:
            if key in left_out:
                continue
            try:
                value = episode.meta[key]
            except DataError as error:
                raise DataError(f'The meta "{key}" cannot be read; leave it out with select(). {error}') from error
            if value is not None:
                self._values[key][number] = value

    def build(self) -> tuple[dict[str, Any], list[str]]:
        """The Arrow arrays by their names, and the names of those that hold JSON. An episode without a key has null."""
        columns, as_json = {}, []
        for key, by_number in self._values.items():
            is_free = is_further(key) and not key.startswith(FINAL) and key not in self._taken
            name = key if is_free else f"source.{key}"
            if name != key and (name in self._values or name in self._taken):
                raise DataError(f'The meta "{key}" would have the same name as "{name}"; rename() it.')
            values = [by_number.get(number) for number in range(self._count)]
            if (column := _build_plain(values)) is None:
                column = _build_json(key, values)
                as_json.append(name)
            columns[name] = column
        return columns, as_json


def nested_type(dtype: np.dtype[Any], axes: int) -> Any:
    """Arrow's type for an array, in lists of free length: Parquet's lists of fixed length cannot be null."""
    kind = pa.from_numpy_dtype(np.float32 if dtype == np.float16 else dtype)
    for _ in range(axes):
        kind = pa.list_(kind)
    return kind


def _build_plain(values: Sequence[Any]) -> Any:
    """An array of numbers, texts, bytes or lists of texts. None if the values are not all of one of these."""
    present = [value for value in values if value is not None]
    plain = [value.tolist() if isinstance(value, np.ndarray | np.generic) else value for value in values]
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        if all(isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" for value in present):
            dtypes = {value.dtype for value in present}
            dtype = np.result_type(*dtypes)
            if dtype.kind == "f" and all(own.kind != "f" for own in dtypes):  # int64 beside uint64, as seeds are
                dtype = np.dtype(np.uint64)
            cast = [None if value is None else value.astype(dtype, casting="unsafe").tolist() for value in values]
            is_exact = dtype.kind == "f" or cast == plain
            return pa.array(cast, nested_type(dtype, present[0].ndim)) if is_exact else None
        if all(value is None or isinstance(value, str) for value in plain):
            return pa.array(plain, pa.string())
        if all(value is None or isinstance(value, bytes) for value in plain):
            return pa.array(plain, pa.binary())
        if all(value is None or is_list_of_texts(value) for value in plain):
            return pa.array(plain, pa.list_(pa.string()))
    return None


def _build_json(key: str, values: Sequence[Any]) -> Any:
    try:
        return pa.array([None if value is None else json.dumps(value, default=_as_plain) for value in values])
    except (TypeError, ValueError) as error:
        raise DataError(f'LeRobot cannot hold the meta "{key}" ({error}); leave it out with select().') from error


def _as_plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds {type(value).__name__}")
