import io
import json
import zlib

import numpy as np
import pytest
from PIL import Image

import episodepipes as ep
from episodepipes.formats.rlds import protobuf
from episodepipes.testing.made_formats import describe_rlds, record, tensor, write_rlds
from support import check_resumes, count_bytes, plain

RNG = np.random.default_rng(0)


def picture(pixels, format="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def one_key(folder, declared, stored):
    """A dataset of one episode of three steps."""
    entries = {"steps/reward": np.zeros(3)} | {f"steps/key{suffix}": values for suffix, values in stored.items()}
    (folder / "a-train.tfrecord-00000-of-00001").write_bytes(record(entries))
    describe_rlds(folder, {"key": declared, "reward": tensor("float32")}, {}, {"train": [1]})
    return ep.open_dataset(folder).peek()


def numbers(dtype, *shape):
    return (RNG.random((3, *shape)) * 200).astype(dtype)


def plainly(values, **more):
    return tensor(str(values.dtype), *values.shape[1:], **more), {"": values}, values


def as_items(values, encoding, pack=bytes):
    return plainly(values, encoding=encoding)[0], {"": [pack(step.tobytes()) for step in values]}, values


def as_pictures(values, pixels):
    return plainly(values, kind="image")[0], {"": list(map(picture, pixels))}, values


GREY, DEPTH, FLOATS = numbers("uint8", 4, 5, 1), numbers("uint16", 4, 5, 1) * 300, numbers("float32", 4, 5, 1)
KINDS = {
    "floats": plainly(numbers("float32", 2)),
    "many floats": plainly(numbers("float32", 200, 200)),
    "halves": plainly(numbers("float16")),
    "flags": plainly(np.array([True, False, True])),
    "negative": plainly(np.array([[-1, 300], [2**40, -(2**63)], [0, 127]])),
    "unsigned": plainly(np.array([2**64 - 1, 0, 2**63], np.uint64)),
    "bytes": as_items(numbers("float64", 3), "bytes"),
    "large zlib": as_items(numbers("int16", 60, 60), "zlib", zlib.compress),
    "colour": as_pictures(RGB := numbers("uint8", 4, 5, 3), RGB),
    "alpha": as_pictures(RGBA := numbers("uint8", 4, 5, 4), RGBA),
    "grey": as_pictures(GREY, GREY[..., 0]),
    "depth": as_pictures(DEPTH, DEPTH[..., 0]),
    "float depth": as_pictures(FLOATS, FLOATS.view(np.uint8)),
    "label": ({"classLabel": {"numClasses": "3"}}, {"": np.arange(3)}, np.arange(3)),
    "text": ({"text": {}}, {"": ["é".encode(), b"", b"\xff"]}, np.array(["é", "", b"\xff"], object)),
    "older form": (
        {
            "type": "tensorflow_datasets.core.features.tensor_feature.Tensor",
            "content": {"shape": [1], "dtype": "int32"},
        },
        {"": np.arange(3)},
        np.arange(3, dtype=np.int32)[:, None],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_feature(tmp_path, kind):
    declared, stored, expected = KINDS[kind]
    column = one_key(tmp_path, declared, stored)["key"]
    assert column.dtype == expected.dtype and column[:].tolist() == expected.tolist() == plain(list(column))


def test_steps_that_differ_in_shape(tmp_path):
    ragged = {"/ragged_flat_values": np.arange(6.0), "/ragged_row_lengths_0": np.array([2, 0, 1])}
    episode = one_key(tmp_path, {"sequence": {"feature": tensor("float32", 2)}}, ragged)
    assert plain(list(episode["key"])) == [[[0, 1], [2, 3]], [], [[4, 5]]]
    shaped = {"/value": [b"\1\2", b"\3\4", b"\5"], "/shape": np.array([1, 2, 2, 1, 1, 1])}
    episode = one_key(tmp_path, tensor("uint8", -1, -1, encoding="bytes"), shaped)
    assert plain(list(episode["key"])) == [[[1, 2]], [[3], [4]], [[5]]]
    sizes = [picture(np.zeros((n, 8, 3), np.uint8), kind) for n, kind in [(8, "JPEG"), (8, "PNG"), (16, "JPEG")]]
    column = one_key(tmp_path, tensor("uint8", -1, -1, 3, kind="image"), {"": sizes})["key"]
    assert column[:2].shape == (2, 8, 8, 3) and column[2].shape == (16, 8, 3)
    with pytest.raises(ep.DataError, match="step 2 is uint8"):
        column[:]


def test_what_is_absent_or_unknown_stops_only_its_own_key(tmp_path):
    assert list(one_key(tmp_path, tensor("float32", optional="true"), {})) == ["reward"]
    episode = one_key(tmp_path, {"pythonClassName": "os.system.Audio", "audio": {}}, {"": np.arange(3)})
    with pytest.raises(ep.DataError, match=r"\(audio\).*keys="):
        episode["key"][:]
    assert list(ep.open_dataset(tmp_path, keys=["reward"]).peek()) == ["reward"]


def test_numbers_that_are_not_packed():
    data = b"\x08\x01\x08\xac\x02\x0a\x02\x03\x04"
    assert protobuf.values(protobuf.within(data), protobuf.Entry(3, 0, len(data))).tolist() == [1, 300, 3, 4]


def test_a_full_shuffle_resumes_and_a_second_opening_reads_no_shard(tmp_path, monkeypatch):
    write_rlds(tmp_path, [3, 1, 4], size=16)
    check_resumes(lambda: ep.open_dataset(tmp_path) | ep.segment(None) | ep.shuffle() | ep.batch(3) | ep.collate())
    read = count_bytes(monkeypatch)
    assert list(map(len, ep.open_dataset(tmp_path))) == [3, 1, 4]
    assert sum(read) <= 2 * sum(path.stat().st_size for path in tmp_path.glob("*.json"))


def test_splits_and_missing_shards(tmp_path):
    write_rlds(tmp_path, [3, 1, 4, 2, 5], size=16)
    info = json.loads((tmp_path / "dataset_info.json").read_text())
    info["splits"] += [{"name": "val", "shardLengths": ["1"]}, {"name": "test", "shardLengths": ["1"]}]
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    (tmp_path / "ball-train.tfrecord-00002-of-00003").rename(tmp_path / "ball-val.tfrecord-00000-of-00001")
    assert list(map(len, ep.open_dataset(tmp_path, split="val"))) == [5]
    with pytest.raises(ep.DataError, match='split= may be "train", "val"'):
        ep.open_dataset(tmp_path, split="test")
    with pytest.raises(ep.DataError, match=r"lacks 1 of its 3 shards.*2.*max_errors=1"):
        ep.open_dataset(tmp_path)
    with pytest.warns(ep.DataWarning, match="lacks 1"):
        assert len(ep.open_dataset(tmp_path, max_errors=1)) == 4
    assert len(ep.open_dataset(tmp_path / "ball-val.tfrecord-00000-of-00001")) == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "cut short"),
        (lambda data: data[: 16 + int.from_bytes(data[:8], "little")], "has 1 episodes, where 2 are listed"),
        (lambda data: b"\1" + data[1:], "record at byte 0 is damaged"),
        (lambda data: b"version https://git-lfs.github.com", "git lfs pull"),
    ],
)
def test_a_damaged_shard_is_refused_or_skipped(tmp_path, damage, message):
    write_rlds(tmp_path, [3, 1, 4], size=16)
    (shard := min(tmp_path.glob("*.tfrecord*"))).write_bytes(damage(shard.read_bytes()))
    with pytest.raises(ep.DataError, match=f"{shard.name}.*{message}"):
        list(ep.open_dataset(tmp_path))
    with pytest.warns(ep.DataWarning, match=message):
        assert list(map(len, ep.open_dataset(tmp_path, max_errors=1))) == [4]


@pytest.mark.parametrize("key", ["action", "observation/image"])
def test_a_flipped_bit_masks_just_its_episode(tmp_path, key):
    write_rlds(tmp_path, [3, 2], size=16)
    data = bytearray((shard := min(tmp_path.glob("*.tfrecord*"))).read_bytes())
    data[data.index(b"steps/action") + 25] ^= 1
    shard.write_bytes(data)
    with pytest.warns(ep.DataWarning, match="checksum is wrong"):
        (batch,) = ep.open_dataset(tmp_path) | ep.segment(None) | ep.batch(5) | ep.collate([key], max_errors=3)
    assert batch["mask"].tolist() == [False] * 3 + [True] * 2


def large_record(folder):
    entries = {"steps/reward": np.ones(9), "steps/wide": np.ones((9, 2**15)), "name": np.array([1])}
    (shard := folder / "ball-train.tfrecord-00000-of-00001").write_bytes(record(entries))
    steps = {"reward": tensor("float32"), "wide": tensor("float32", 2**15)}
    describe_rlds(folder, steps, {"name": tensor("int64")}, {"train": [1]})
    return shard


def test_a_large_record_from_a_store(tmp_path, cloud):
    large_record(tmp_path)
    steps = ep.open_dataset(cloud.publish(tmp_path), storage_options=cloud.options) | ep.segment(None) | ep.batch(3)
    assert [batch["wide"].mean() + batch["reward"].mean() for batch in steps | ep.collate()] == [2, 2, 2]


@pytest.mark.parametrize("key", ["reward", "wide", "name"])
def test_a_large_record_is_checked_once_before_any_value_is_given(tmp_path, monkeypatch, key):
    def first():
        episode = ep.open_dataset(tmp_path).peek()
        return episode.meta[key] if key == "name" else episode[key][0].max()

    data = bytearray((shard := large_record(tmp_path)).read_bytes())
    assert first() == 1
    read = count_bytes(monkeypatch)
    assert first() == 1 and sum(read) < len(data) / 4
    data[len(data) // 2] ^= 1
    shard.unlink()
    shard.write_bytes(data)
    with pytest.raises(ep.DataError, match="checksum is wrong"):
        first()


@pytest.mark.parametrize("name", ["type", "features", "content"])
def test_a_feature_may_be_named_like_a_field_of_the_description(tmp_path, name):
    older = {"type": "features.Tensor", "content": {"shape": [], "dtype": "int64"}}
    today = {"featuresDict": {"features": {name: tensor("int64")}}}
    for declared in today, {"type": "features.FeaturesDict", "content": {name: older}}:
        assert one_key(tmp_path, declared, {f"/{name}": np.arange(3)})[f"key/{name}"][2] == 2


def change_info(folder, **fields):
    (info := folder / "dataset_info.json").write_text(json.dumps(json.loads(info.read_text()) | fields))


@pytest.mark.parametrize("prefix", ["ball", "re-named"])
def test_a_split_has_only_its_own_shards(tmp_path, prefix):
    splits = {"test": [4], "unseen-test": [7]}
    for name, lengths in splits.items():
        write_rlds(tmp_path, lengths, size=16)
        shard = tmp_path / f"{prefix}-{name}.tfrecord-00000-of-00001"
        (tmp_path / "ball-train.tfrecord-00000-of-00001").rename(shard)
    change_info(tmp_path, splits=[{"name": name, "shardLengths": ["1"]} for name in splits])
    assert {name: list(map(len, ep.open_dataset(tmp_path, split=name))) for name in splits} == splits


def test_shards_that_an_earlier_run_left_are_not_read(tmp_path):
    write_rlds(tmp_path, [1, 2, 3], size=16, per_shard=1)
    write_rlds(tmp_path, [4], size=16)
    assert list(map(len, ep.open_dataset(tmp_path))) == [4]


def test_the_newest_version_is_read_unless_others_are_named(tmp_path):
    for length, folder in enumerate(["ball/1.9.0", "ball/1.10.0", "ball/2.0.0.incompleteXY", "cube/1.0.0"], 1):
        write_rlds(tmp_path / folder, [length], size=16)
    assert list(map(len, ep.open_dataset(tmp_path))) == [2, 4]
    assert list(map(len, ep.open_dataset(tmp_path / "ball/1.9.0"))) == [1]
    assert list(map(len, ep.open_dataset([tmp_path / "ball/1.9.0", tmp_path / "ball/1.10.0"]))) == [1, 2]


def test_several_configurations_must_be_named(tmp_path):
    for config in "large", "small":
        write_rlds(tmp_path / config / "1.0.0", [2], size=16)
        change_info(tmp_path / config / "1.0.0", configName=config)
    with pytest.raises(ep.DataError, match='small are two configurations of "ball"'):
        ep.open_dataset(tmp_path)
    assert len(ep.open_dataset([tmp_path / "large", tmp_path / "small"])) == 2


def test_other_tfrecords_are_refused_by_name(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(record({"x": np.zeros(1)}))
    with pytest.raises(ep.DataError, match="dlimp"):
        ep.open_dataset(tmp_path)
    (tmp_path / "a.tfrecord").rename(tmp_path / "a-train.array_record-00000-of-00001")
    (tmp_path / "dataset_info.json").write_text('{"fileFormat": "array_record"}')
    with pytest.raises(ep.DataError, match='stored as "array_record"'):
        ep.open_dataset(tmp_path)
