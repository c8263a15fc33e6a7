"""A dataset's statistics, and their file."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, MissingKeyError, StorageError, one_of, quoted
from episodepipes.core.arrays import Array, as_array
from episodepipes.core.origins import Form
from episodepipes.storage.atomic import replacing, write_errors
from episodepipes.storage.file import File, Location, as_file, resolve

VERSION = 1
_ARRAYS = ("mean", "std", "min", "max")
_OPENPI_NAMES = {"state": "state", "observation.state": "state", "actions": "actions", "action": "actions"}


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
    precision: str | None = None
    """The float that holds the key's values: "float32" or "float64"."""
    names: Sequence[str] | None = None
    """Those of the elements, in the order of the statistics."""
    form: Form | None = None
    """Whether the values were those "stored", or those of a `Field` that made them "relative", say."""
    size: int | None = None
    """How many elements were real, if `conform` had padded every step alike."""
    pooled: "Summary | None" = None
    """For a `Field` of a vector at several offsets: the statistics of all those together."""


def find_precision(summary: Summary) -> str:
    """If a key's precision was not noted, its extremes tell, as they are among its values."""
    if summary.precision is not None:
        return summary.precision
    extremes = np.stack([summary.min, summary.max])
    with np.errstate(over="ignore"):
        return "float32" if (extremes.astype(np.float32) == extremes).all() else "float64"


class Stats(Mapping[str, Summary]):
    """What `stats` gives: for each key its `samples`, `mean`, `std`, `min`, `max`, `quantiles` and `rank_error`."""

    _lineage_: frozenset[str | int] = frozenset()
    """That of the pipe that was measured. Only its digests are saved, since its tokens mean nothing to another run."""

    def __init__(self, summaries: Mapping[str, Summary]) -> None:
        self._summaries = dict(summaries)

    def _measured_on_(self, lineage: Iterable[str | int]) -> "Stats":
        self._lineage_ = frozenset(lineage)
        return self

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

    def save(self, path: Location, *, format: Literal["episodepipes", "openpi"] = "episodepipes") -> None:
        """Write the statistics as JSON to a local file, which is replaced at once or not at all.

        "openpi" gives its `norm_stats.json`, of "state" and "actions": pooled over a chunk, and without padding.
        """
        one_of(("episodepipes", "openpi"), format=format)
        if partial := [key for key, one in self.items() if any(np.isnan(getattr(one, name)).any() for name in _ARRAYS)]:
            raise ValueError(f"The statistics of {quoted(partial)} are not whole; keep the file that they came from.")
        if format == "openpi":
            write_json(path, {"norm_stats": _describe_for_openpi(self)})
        else:
            keys = {key: _describe(summary) for key, summary in self.items()}
            sources = sorted(one for one in self._lineage_ if isinstance(one, str))
            write_json(path, {"version": VERSION, "keys": keys, "sources": sources})

    @classmethod
    def load(cls, url: File | Location, *, storage_options: Mapping[str, Any] | None = None) -> "Stats":
        """What `save` wrote, LeRobot's `meta/stats.json`, or openpi's `norm_stats.json`.

        LeRobot's statistics of pictures are scaled to bytes. Any that are not finite are refused only when used.
        """
        with (file := as_file(url, storage_options)).open() as stream:
            data = stream.read()
        try:
            if (plain := json.loads(data)) and not {"version", "keys"} & plain.keys():
                return parse_foreign_stats(plain)
            if (version := plain["version"]) == VERSION:
                stats = cls({key: _parse_summary(entry) for key, entry in plain["keys"].items()})
                return stats._measured_on_(plain.get("sources", ()))
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise DataError(f"{file}: is not what Stats.save writes, or is damaged ({error!r}).") from error
        raise DataError(f"{file}: has version {version!r}, and this release reads {VERSION}; upgrade episodepipes.")


def write_json(path: Location, plain: Mapping[str, Any]) -> None:
    store, local = resolve(path)
    if store is not None:
        raise StorageError(f"{path}: statistics are saved to a disk; upload the file afterwards.")
    with write_errors(local):
        os.makedirs(os.path.dirname(local), exist_ok=True)
        with replacing(local) as file:
            file.write(json.dumps(plain, default=np.ndarray.tolist, indent=1).encode())


def _describe(summary: Summary) -> dict[str, Any]:
    pooled = summary.pooled and _describe(summary.pooled)
    return summary._asdict() | {"precision": find_precision(summary), "pooled": pooled}


def _describe_for_openpi(stats: Stats) -> dict[str, Any]:
    entries = {}
    for key, summary in stats.items():
        one, name = summary.pooled or summary, _OPENPI_NAMES.get(key)
        if name is None or name in entries or one.mean.ndim != 1 or not {0.01, 0.99} <= one.quantiles.keys():
            raise ValueError(
                f'openpi has no use for these statistics of "{key}". It takes two vectors, with the quantiles 0.01 and '
                '0.99, as from ep.stats(episodes, {"state": ..., "actions": ep.Field(..., range(50), pad="edge")}).'
            )
        arrays = {"mean": one.mean, "std": one.std, "q01": one.quantiles[0.01], "q99": one.quantiles[0.99]}
        entries[name] = {statistic: array[: summary.size] for statistic, array in arrays.items()}
    return entries


def parse_foreign_stats(plain: Mapping[str, Any]) -> Stats:
    """Statistics from LeRobot's or openpi's dict. What it lacks, or has no finite number for, is NaN."""
    entries = {key: entry for key, entry in plain.get("norm_stats", plain).items() if entry != {}}  # as of text
    return Stats({key: _parse_foreign_summary(entry) for key, entry in entries.items()})


def _parse_summary(entry: Mapping[str, Any]) -> Summary:
    mean, std, least, most = arrays = [np.array(entry[name], np.float64) for name in _ARRAYS]
    quantiles = {float(share): np.array(values, np.float64) for share, values in entry["quantiles"].items()}
    if not all(array.shape == mean.shape and np.isfinite(array).all() for array in (*arrays, *quantiles.values())):
        raise ValueError("a key's arrays must be finite and of one shape")
    one_of(("float32", "float64"), precision=entry.get("precision", "float32"))
    if not isinstance(entry.get("form"), str | None):
        raise TypeError("a form is a text")
    size = None if entry.get("size") is None else int(entry["size"])
    pooled = _parse_summary(entry["pooled"]) if entry.get("pooled") else None
    noted = entry.get("precision"), tuple(map(str, entry.get("names") or ())) or None, entry.get("form"), size, pooled
    return Summary(int(entry["samples"]), mean, std, least, most, quantiles, float(entry["rank_error"]), *noted)


def _parse_foreign_summary(entry: Mapping[str, Any]) -> Summary:
    """LeRobot has pictures from 0 to 1 where steps have bytes, and gives a number the shape [1]."""
    known = (
        name for name, values in entry.items() if values is not None and re.fullmatch(r"mean|std|min|max|q\d\d", name)
    )
    arrays = {name: as_array(entry[name]).astype(np.float64) for name in known}
    if len(shapes := {array.shape for array in arrays.values()}) != 1:
        raise ValueError("a key needs arrays of one shape, named mean, std, min, max or as q01 is")
    if len(arrays) < 2:
        raise ValueError("a key needs two statistics to be scaled by")
    shape = shapes.pop()
    arrays = {name: np.where(np.isfinite(array), array, np.nan) for name, array in arrays.items()}
    scale = 255 if shape == (3, 1, 1) and not any((array > 1).any() for array in arrays.values()) else 1
    arrays = {name: scale * array.reshape(() if shape == (1,) else shape) for name, array in arrays.items()}
    quantiles = {int(name[1:]) / 100: array for name, array in arrays.items() if name[0] == "q"}
    lacking = np.full_like(next(iter(arrays.values())), np.nan)
    mean, std, least, most = (arrays.get(name, lacking) for name in _ARRAYS)
    return Summary(int(np.sum(entry.get("count", 0))), mean, std, least, most, quantiles, math.nan, "float32")
