"""Small made-up datasets in RLDS, Zarr and tar, written without their own libraries."""

import json
import struct
import tarfile
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from episodepipes.formats.common.jpeg import encode_jpeg
from episodepipes.formats.rlds.records import checksum
from episodepipes.testing.made_research import write_mp4
from episodepipes.testing.made_robots import made_up

_CLASSES = {
    "featuresDict": "features_dict.FeaturesDict",
    "sequence": "dataset_feature.Dataset",
    "tensor": "tensor_feature.Tensor",
    "image": "image_feature.Image",
    "text": "text_feature.Text",
}


def _varint(number: int) -> bytes:
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _list(values: Any) -> bytes:
    if not isinstance(values, np.ndarray):
        return _field(1, b"".join(_field(1, item) for item in values))
    if values.dtype.kind == "f":
        return _field(2, _field(1, values.astype("<f4").tobytes()))
    return _field(3, _field(1, b"".join(map(_varint, values.ravel().tolist()))))


def record(entries: Mapping[str, Any]) -> bytes:
    """Encode one record of a TFRecord file. Each entry is an array of numbers, or a list of bytes."""
    data = _field(1, b"".join(_field(1, _field(1, key.encode()) + _field(2, _list(entries[key]))) for key in entries))
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", checksum(length)) + data + struct.pack("<I", checksum(data))


def _with_classes(node: Any) -> Any:
    """TensorFlow Datasets wants each feature to name its class."""
    if not isinstance(node, dict):
        return node
    kind = next(iter(node), None) if len(node) == 1 else None
    named = {"pythonClassName": f"tensorflow_datasets.core.features.{_CLASSES[kind]}"} if kind in _CLASSES else {}
    return named | {key: _with_classes(value) for key, value in node.items()}


def describe_rlds(folder: Path, steps: dict[str, Any], meta: dict[str, Any], splits: Mapping[str, list[int]]) -> None:
    listed = [{"name": name, "shardLengths": list(map(str, counts))} for name, counts in splits.items()]
    features = {"steps": {"sequence": {"feature": {"featuresDict": {"features": steps}}, "length": "-1"}}, **meta}
    (folder / "features.json").write_text(json.dumps(_with_classes({"featuresDict": {"features": features}})))
    (folder / "dataset_info.json").write_text(
        json.dumps({"name": "ball", "version": "1.0.0", "fileFormat": "tfrecord", "splits": listed})
    )


def tensor(dtype: str, *shape: int, kind: str = "tensor", **more: str) -> dict[str, Any]:
    return {kind: {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **more}}


def write_rlds(folder: Path, lengths: Sequence[int], seed: int = 0, size: int = 64, per_shard: int = 2) -> None:
    """Write a made-up RLDS dataset with episodes of these lengths, as the split "train"."""
    rng, records = np.random.default_rng(seed), []
    for number, length in enumerate(lengths):
        frames, states, actions = made_up(rng, length, size)
        steps = {"observation/image": list(map(encode_jpeg, frames)), "observation/state": states, "action": actions}
        entries = {f"steps/{key}": values for key, values in (steps | {"is_first": np.arange(length) == 0}).items()}
        records.append(record(entries | {"episode_metadata/name": [b"ball %d" % number]}))
    shards = [records[first : first + per_shard] for first in range(0, len(records), per_shard)]
    folder.mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(shards):
        (folder / f"ball-train.tfrecord-{number:05d}-of-{len(shards):05d}").write_bytes(b"".join(shard))
    observation = {"image": tensor("uint8", size, size, 3, kind="image"), "state": tensor("float32", 2)}
    declared = {"observation": {"featuresDict": {"features": observation}}, "action": tensor("float32", 2)}
    meta: dict[str, Any] = {"episode_metadata": {"featuresDict": {"features": {"name": {"text": {}}}}}}
    describe_rlds(folder, declared | {"is_first": tensor("bool")}, meta, {"train": list(map(len, shards))})


def write_zarr(folder: Path, lengths: Sequence[int], seed: int = 0, size: int = 64) -> None:
    """Write a made-up Zarr store as diffusion_policy lays it out, in version 2 and with chunks of 4 steps."""
    rng = np.random.default_rng(seed)
    steps = map(np.concatenate, zip(*(made_up(rng, length, size) for length in lengths), strict=True))
    arrays = dict(zip(["data/img", "data/state", "data/action"], steps, strict=True))
    for path, array in (arrays | {"meta/episode_ends": np.cumsum(lengths)}).items():
        (folder / path).mkdir(parents=True)
        described = {"zarr_format": 2, "shape": array.shape, "chunks": (4, *array.shape[1:]), "dtype": array.dtype.str}
        described |= {"compressor": {"id": "zlib"}, "fill_value": 0, "filters": None, "order": "C"}
        (folder / path / ".zarray").write_text(json.dumps(described))
        for number, first in enumerate(range(0, len(array), 4)):
            chunk = array.take(np.arange(first, first + 4), 0, mode="clip")
            (folder / path / (str(number) + ".0" * (array.ndim - 1))).write_bytes(zlib.compress(chunk.tobytes()))
    for group in ("", "data", "meta"):
        (folder / group / ".zgroup").write_text('{"zarr_format": 2}')


def write_tar(path: Path, lengths: Sequence[int], seed: int = 0, size: int = 64) -> None:
    """Write a made-up WebDataset shard, with a video and its actions for each of these lengths."""
    rng = np.random.default_rng(seed)
    with tarfile.open(path, "w") as archive, tempfile.TemporaryDirectory() as folder:
        for number, length in enumerate(lengths):
            frames, _, actions = made_up(rng, length, size)
            np.save(Path(folder, "action.npy"), actions)
            write_mp4(Path(folder, "front.mp4"), frames)
            Path(folder, "txt").write_text(f"follow ball {number}")
            for field in ("action.npy", "front.mp4", "txt"):
                archive.add(Path(folder, field), f"clip{number}.{field}")
