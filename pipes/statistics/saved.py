"""A dataset's statistics, and their file."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, MissingKeyError, StorageError, one_of, quoted
from episodepipes.core.arrays import Array
from episodepipes.storage.atomic import replacing, write_errors
from episodepipes.storage.file import Location, as_file, resolve

VERSION = 1
_ARRAYS = ("mean", "std", "min", "max")


class Summary(NamedTuple):
    """One key's statistics, as float64 arrays that broadcast against a step."""

    samples: int
    mean: Array
    std: Array
    min: Array
    max: Array
    quantiles: dict[float, Array]
    rank_error: float
    """The q quantile lies between the true ones at q - rank_error and q + rank_error. With 0 it is NumPy's."""


class Stats(Mapping[str, Summary]):
    """What `stats` gives: for each key its `samples`, `mean`, `std`, `min`, `max`, `quantiles` and `rank_error`."""

    _precisions: Mapping[str, str] = {}

    def __init__(self, summaries: Mapping[str, Summary], _precisions: Mapping[str, str] | None = None) -> None:
        self._summaries, self._precisions = dict(summaries), dict(_precisions or {})

    def _precision_(self, key: str) -> str:
        """The float that holds the key's values. If that was not noted, its extremes tell, as they are among them."""
        if key in self._precisions:
            return self._precisions[key]
        extremes = np.stack([self[key].min, self[key].max])
        with np.errstate(over="ignore"):
            return "float32" if (extremes.astype(np.float32) == extremes).all() else "float64"

    def __getitem__(self, key: str) -> Summary:
        if key not in self._summaries:
            raise MissingKeyError(f'There are no statistics of "{key}", only of {quoted(self)}.')
        return self._summaries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._summaries)

    def __len__(self) -> int:
        return len(self._summaries)

    def __repr__(self) -> str:
        return f"<Stats of {quoted(self)}>"

    def save(self, path: Location) -> None:
        """As JSON, in a local file, which is replaced at once or not at all."""
        store, local = resolve(path)
        if store is not None:
            raise StorageError(f"{path}: statistics are saved to a disk; upload the file afterwards.")
        keys = {key: summary._asdict() | {"precision": self._precision_(key)} for key, summary in self.items()}
        plain = {"version": VERSION, "keys": keys}
        with write_errors(local):
            os.makedirs(os.path.dirname(local), exist_ok=True)
            with replacing(local) as file:
                file.write(json.dumps(plain, default=np.ndarray.tolist, indent=1).encode())

    @classmethod
    def load(cls, url: Location, *, storage_options: Mapping[str, Any] | None = None) -> "Stats":
        with (file := as_file(url, storage_options)).open() as stream:
            data = stream.read()
        try:
            if (version := (plain := json.loads(data))["version"]) == VERSION:
                entries = plain["keys"].items()
                precisions = {key: entry["precision"] for key, entry in entries if "precision" in entry}
                return cls({key: _parsed(entry) for key, entry in entries}, precisions)
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise DataError(f"{file}: is not what Stats.save writes, or is damaged ({error!r}).") from error
        raise DataError(f"{file}: has version {version!r}, and this release reads {VERSION}; upgrade episodepipes.")


def _parsed(entry: Mapping[str, Any]) -> Summary:
    mean, std, least, most = arrays = [np.array(entry[name], np.float64) for name in _ARRAYS]
    quantiles = {float(share): np.array(values, np.float64) for share, values in entry["quantiles"].items()}
    if not all(array.shape == mean.shape and np.isfinite(array).all() for array in (*arrays, *quantiles.values())):
        raise ValueError("a key's arrays must be finite and of one shape")
    one_of(("float32", "float64"), precision=entry.get("precision", "float32"))
    return Summary(int(entry["samples"]), mean, std, least, most, quantiles, float(entry["rank_error"]))
