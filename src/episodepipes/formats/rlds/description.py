"""What `features.json` and `dataset_info.json` say."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from episodepipes.extending import DataError, File, StorageError
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.shapes import check_shape
from episodepipes.formats.common.whole import content

INFO, FEATURES = "dataset_info.json", "features.json"
_USUAL_NAME = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_KINDS = {"featuresDict", "sequence", "tensor", "image", "text", "classLabel"}
_OLD_KINDS = {"FeaturesDict": "featuresDict", "Dataset": "sequence", "Scalar": "tensor", "ClassLabel": "classLabel"}


@dataclass(frozen=True)
class TfdsFeature:
    """One key. A size of -1 is unknown, and text has the dtype `object`."""

    stored: str
    """The name of its entry."""
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(object)  # noqa: RUF009
    encoding: str = "none"
    """Or "bytes", "zlib" or "picture"; or the name of a kind that is not read."""
    sequences: int = 0
    """How many it lies within, beside that of the steps."""
    per_step: bool = False

    @property
    def key(self) -> str:
        return self.stored.removeprefix("steps/") if self.per_step else self.stored

    @property
    def regular(self) -> bool:
        """Whether each step is one array of a known shape."""
        return not self.sequences and -1 not in self.shape and self.encoding in ("none", "bytes", "zlib")


class ShardName(NamedTuple):
    """What a file's name says of it."""

    split: str
    number: int
    exact: bool
    """Whether the name also has the dataset's own name and the split's number of shards, where it has any."""


@dataclass(frozen=True)
class Info:
    """What `dataset_info.json` says."""

    name: str
    config: str
    counts: dict[str, list[int]]
    """For each split, the number of episodes in each shard."""
    patterns: dict[str, tuple[re.Pattern[str], re.Pattern[str]]]
    """For each split, the exact pattern of its shards' names, and one for shards that were renamed."""

    def identify(self, file: File) -> ShardName | None:
        """Tell which shard a file is. The longest split wins, since "a-unseen-test" also ends as a shard of "test"."""
        shards = [
            ShardName(split, int(found[1]), pattern is exact)
            for split, (exact, loose) in self.patterns.items()
            for pattern in (exact, loose)
            if (found := pattern.fullmatch(file.name))
        ]
        return max(shards, key=lambda shard: (shard.exact, len(shard.split)), default=None)


def _beside(file: File, name: str) -> File:
    try:
        return file.sibling(name)
    except StorageError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        raise DataError(
            f"{file}: has no {name} beside it. Only RLDS from TensorFlow Datasets is read, "
            "and not other TFRecords, such as dlimp's."
        ) from error


def info_beside(file: File) -> Info:
    with naming(described := _beside(file, INFO)), understanding("TensorFlow Datasets"):
        info = json.loads(content(described))
        if (stored_as := info.get("fileFormat", "tfrecord")) != "tfrecord" and "tfrecord" not in file.name:
            raise DataError(f'its shards are stored as "{stored_as}", and only "tfrecord" is read')
        name, counts, patterns = str(info.get("name", "")), {}, {}
        for split in info["splits"]:
            counts[split["name"]] = listed = list(map(int, split.get("shardLengths", ())))
            exact = _pattern(split, re.escape(name), f"0*{len(listed)}")
            patterns[split["name"]] = exact, _pattern(split, ".+", r"\d+")
        return Info(name, str(info.get("configName", "")), counts, patterns)


def _pattern(split: dict[str, Any], dataset: str, total: str) -> re.Pattern[str]:
    meanings = {"DATASET": dataset, "SPLIT": re.escape(split["name"]), "FILEFORMAT": "tfrecord", "NUM_SHARDS": total}
    meanings |= {"SHARD_X_OF_Y": rf"(\d+)(?:-of-{total})?", "SHARD_INDEX": r"(\d+)"}
    parts = re.split(r"\{(\w+)\}", split.get("filepathTemplate") or _USUAL_NAME)
    pattern = re.compile("".join(meanings[part] if at % 2 else re.escape(part) for at, part in enumerate(parts)))
    if not pattern.groups or len(parts) > 13:
        raise ValueError("its template for names has no number of a shard, or too many fields")
    return pattern


def features_beside(file: File) -> list[TfdsFeature]:
    with naming(described := _beside(file, FEATURES)), understanding("TensorFlow Datasets"):
        features = list(_features(json.loads(content(described)), TfdsFeature("")))
        if not any(feature.per_step for feature in features):
            raise DataError('it has no sequence named "steps", so the dataset is not RLDS')
        return features


def _kind(node: dict[str, Any]) -> tuple[str, Any]:
    """In today's form, or in the older one with a type and a content."""
    if kinds := _KINDS & node.keys():
        return min(kinds), node[min(kinds)]
    name = (node.get("type") or node["pythonClassName"]).rpartition(".")[2]
    inner = json.loads(node["jsonFeature"]["json"]) if "jsonFeature" in node else node.get("content")
    return _OLD_KINDS.get(name, name.lower()), inner


def _features(node: dict[str, Any], above: TfdsFeature) -> Iterator[TfdsFeature]:
    kind, inner = _kind(node)
    if kind == "featuresDict":
        # The older form lists the features at once. A lone one may be called "features", and its "type" is text.
        nested = inner.keys() == {"features"} and not isinstance(inner["features"].get("type"), str)
        children = inner["features"] if nested else inner
        for name, child in children.items():
            yield from _features(child, replace(above, stored=f"{above.stored}/{name}".removeprefix("/")))
    elif kind == "sequence":
        steps = above.stored == "steps" and not above.per_step
        within = replace(above, per_step=True) if steps else replace(above, sequences=above.sequences + 1)
        yield from _features(inner["feature"], within)
    elif kind in ("tensor", "image"):
        sizes = inner.get("shape", ())
        sizes = sizes.get("dimensions", ()) if isinstance(sizes, dict) else sizes
        shape = tuple(-1 if size is None else int(size) for size in sizes)
        check_shape(tuple(1 if size == -1 else size for size in shape), 2**31)
        name = inner.get("dtype", "uint8")
        dtype = np.dtype(object if name in ("string", "str", "object") else name)
        if dtype.kind not in "biufO":
            raise TypeError(f'"{above.stored}" is {dtype}')
        encoding = "picture" if kind == "image" else (inner.get("encoding") or "none").lower()
        yield replace(above, shape=shape, dtype=dtype, encoding=encoding)
    elif kind == "classLabel":
        yield replace(above, dtype=np.dtype(np.int64))
    else:
        yield above if kind == "text" else replace(above, encoding=kind)
