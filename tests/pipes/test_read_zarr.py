"""Against stores that zarr itself writes."""

import json
import lzma
import re
import shutil
import struct
import zipfile

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.testing import write_zarr
from support import plain

zarr, numcodecs, imagecodecs = map(pytest.importorskip, ["zarr", "numcodecs", "imagecodecs"])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore::FutureWarning")

VALUES, ENDS = np.random.default_rng(0).integers(1, 250, (20, 5, 3)), [7, 8, 20]
TEXT = np.array([f"étape {n}" for n in range(20)], object)


def store(path, version, values=VALUES, dtype="int32", **options):
    root = zarr.open_group(path, mode="w", zarr_format=version, attributes={"fps": 10})
    root.create_array("meta/episode_ends", data=np.array(ENDS))
    root.create_array("data/key", shape=values.shape, dtype=dtype, **{"chunks": (6, *values.shape[1:])} | options)[
        :
    ] = values
    return path


def whole(path, **options):
    episodes = list(ep.open_dataset(path, **options))
    assert list(map(len, episodes)) == [7, 1, 12] and episodes[0].meta["fps"] == 10
    return np.concatenate([episode["key"][:] for episode in episodes]).tolist()


OPTIONS = [
    *(
        (2, {"compressors": numcodecs.get_codec({"id": name})})
        for name in ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma")
    ),
    (2, {"compressors": numcodecs.Blosc("zstd", shuffle=2), "chunks": (1, 5, 3)}),
    (2, {"compressors": numcodecs.LZMA(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "preset": 0}])}),
    (2, {"compressors": numcodecs.CRC32C("start")}),
    (2, {"compressors": None, "order": "F", "chunks": (6, 2, 2), "dtype": ">f8"}),
    (2, {"filters": [numcodecs.Delta("<i4"), numcodecs.Shuffle(4), numcodecs.CRC32()]}),
    (2, {"chunk_key_encoding": {"name": "v2", "separator": "/"}}),
    (2, {"values": TEXT, "dtype": str}),
    (2, {"values": TEXT, "dtype": "<U8"}),
    (3, {}),
    (3, {"values": TEXT, "dtype": str}),
    (3, {"chunks": (1, 2, 3), "compressors": [zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()]}),
    (3, {"filters": [zarr.codecs.TransposeCodec(order=(1, 2, 0))], "serializer": zarr.codecs.BytesCodec(endian="big")}),
    (3, {"chunks": (2, 2, 3), "shards": (8, 4, 3), "compressors": zarr.codecs.BloscCodec()}),
    (3, {"chunks": (1, 5, 3), "shards": {"shape": (8, 5, 3), "index_location": "start"}}),
    (3, {"chunk_key_encoding": {"name": "v2", "separator": "."}}),
]


@pytest.mark.parametrize(("version", "options"), OPTIONS)
def test_as_a_folder_and_as_zips(tmp_path, version, options):
    expected, path = options.get("values", VALUES).tolist(), store(tmp_path / "a/replay.zarr", version, **options)
    assert whole(path) == whole(path.parent) == expected
    assert whole(shutil.make_archive(tmp_path / "packed.zarr", "zip", path.parent)) == expected
    with zipfile.ZipFile(tmp_path / "b.zarr.zip", "w") as archive:
        for member in path.rglob("*"):
            archive.write(member, member.relative_to(path))
    assert whole(tmp_path / "b.zarr.zip") == whole(tmp_path / "b.zarr.zip") == expected
    assert whole(path.rename(tmp_path / "no suffix")) == expected


@pytest.mark.parametrize("name", ["lz4", "zstd"])
@pytest.mark.parametrize(("level", "shuffle"), [(5, 0), (5, 1), (5, 2), (0, 0)])
def test_frames_are_decoded_without_the_rest_of_their_chunk(tmp_path, monkeypatch, name, level, shuffle):
    frames = np.random.default_rng(0).integers(0, 9, (20, 101, 101, 3)).astype(np.float32)
    packer, sizes, real = numcodecs.Blosc(name, level, shuffle, 2**15), [], numcodecs.blosc.decompress
    path = store(tmp_path / "a.zarr", 2, frames, "float32", chunks=(9, 101, 101, 3), compressors=packer)
    episodes = list(ep.open_dataset(path))
    monkeypatch.setattr(numcodecs.blosc, "decompress", lambda *data: sizes.append(len(found := real(*data))) or found)
    for episode, expected in zip(episodes, np.split(frames, ENDS[:-1]), strict=True):
        assert all(np.array_equal(episode["key"][step], frame) for step, frame in enumerate(expected))
    assert max(sizes, default=0) < frames[:4].nbytes and len(sizes) == (20 if level else 0)
    monkeypatch.setattr(numcodecs.blosc, "decompress", real)
    assert whole(path) == frames.tolist()
    (chunk := path / "data/key/0.0.0.0").write_bytes(chunk.read_bytes()[:-1])
    with pytest.raises(ep.DataError, match="damaged"):
        whole(path)


def with_codec(path, codec):
    described = json.loads((file := path / "data/key/.zarray").read_text())
    file.write_text(json.dumps(described | {"compressor": codec}))


@pytest.mark.parametrize("name", ["jpegxl", "jpeg2k"])
def test_a_picture_in_each_chunk(tmp_path, name):
    frames = VALUES.astype(np.uint8)[:, None].repeat(8, 1)
    path = store(tmp_path / "umi.zarr", 2, frames, "uint8", chunks=(1, 8, 5, 3))
    with_codec(path, {"id": f"imagecodecs_{name}", "level": 99})
    encode, decode = (getattr(imagecodecs, f"{name}_{way}") for way in ("encode", "decode"))
    # imagecodecs 2024.6 returns the whole of a JPEG 2000's buffer, and stray bytes at its end can fail any decoder.
    pictures = [bytes(encode(frame, out=bytearray(4096))) for frame in frames]
    for step, picture in enumerate(pictures):
        (path / f"data/key/{step}.0.0.0").write_bytes(picture)
    assert whole(path) == [decode(picture).tolist() for picture in pictures]
    (path / "data/key/3.0.0.0").write_bytes(encode(np.zeros((99, 99, 3), np.uint8)))
    with pytest.raises(ep.DataError, match=r"chunk \[3, 0, 0, 0\]: it is damaged"):
        whole(path)


RGBA = np.dstack([np.random.default_rng(0).integers(0, 255, (16, 20, 3), np.uint8), np.full((16, 20), 255, np.uint8)])


def one_picture(path, codec, frame):
    """Give the column of a store whose one frame is encoded by `codec`, and the chunk's file."""
    zarr.open_group(path, mode="w", zarr_format=2).create_array("data/key", data=frame[None], chunks=(1, *frame.shape))
    with_codec(path, codec.get_config())
    (chunk := path / "data/key/0.0.0.0").write_bytes(codec.encode(frame))
    return lambda: ep.open_dataset(path).peek()["data/key"][0], chunk


@pytest.mark.parametrize(
    ("name", "options", "frame"),
    [
        ("Jpeg2k", {"planar": True}, RGBA[..., :3].transpose(2, 0, 1).copy()),
        ("Jpeg2k", {}, RGBA[..., :3].transpose(2, 0, 1).copy()),
        ("Webp", {"lossless": True, "hasalpha": True}, RGBA),
        ("Webp", {"lossless": True}, RGBA),
        ("Jpeg", {"colorspace_data": "YCbCr", "colorspace_jpeg": "YCbCr"}, RGBA[..., :3].copy()),
    ],
)
def test_a_picture_is_decoded_with_its_codecs_options(tmp_path, name, options, frame):
    codec = getattr(pytest.importorskip("imagecodecs.numcodecs"), name)(**options)
    read, chunk = one_picture(tmp_path / "a.zarr", codec, frame)
    assert np.array_equal(read(), codec.decode(chunk.read_bytes()) if name == "Jpeg" else frame)


def test_a_picture_that_claims_a_huge_size_is_not_decoded(tmp_path):
    codec = pytest.importorskip("imagecodecs.numcodecs").Jpeg2k()
    read, chunk = one_picture(tmp_path / "a.zarr", codec, RGBA)
    chunk.write_bytes(chunk.read_bytes().replace(struct.pack(">II", 20, 16), struct.pack(">II", 60000, 60000)))
    with pytest.raises(ep.DataError, match="claims 60,000 by 60,000 pixels"):
        read()
    (described := chunk.with_name(".zarray")).write_text(re.sub(r"\b(16|20)\b", "60000", described.read_text()))
    with pytest.raises(ep.DataError, match="past the limit of 67,108,864 pixels"):
        read()


def test_a_codec_that_could_run_code_is_refused_and_the_advice_works(tmp_path):
    with_codec(path := store(tmp_path / "a.zarr", 2), {"id": "pickle"})
    zarr.open_group(path).create_array("data/other", data=VALUES)
    with pytest.raises(ep.DataError, match=r'"data/key": it needs the codec "pickle".*keys='):
        list(ep.open_dataset(path))
    assert list(ep.open_dataset(path, keys=["other"]).peek()) == ["other"]


def test_a_missing_chunk(tmp_path):
    (store(tmp_path / "a.zarr", 2, fill_value=-1) / "data/key/1.0.0").unlink()
    with pytest.raises(ep.DataError, match=r'"data/key", chunk \[1, 0, 0\]: it is missing.*missing="fill"'):
        whole(tmp_path)
    with pytest.warns(ep.DataWarning, match='1 of "data/key"'):
        assert whole(tmp_path, missing="warn")[5:7] == [VALUES[5].tolist(), [[-1] * 3] * 5]
    assert whole(tmp_path, missing="fill")[11] == [[-1] * 3] * 5
    steps = ep.open_dataset(tmp_path, missing="error") | ep.segment(None) | ep.batch(20)
    with pytest.warns(ep.DataWarning, match="is missing"):
        (batch,) = steps | ep.collate(max_errors=6)
    assert np.flatnonzero(~batch["mask"]).tolist() == list(range(6, 12))


@pytest.mark.parametrize("options", [{}, {"shards": (12, 5, 3)}])
def test_absent_chunks_are_filled_only_in_keys_of_one_number(tmp_path, options):
    values, rewards = VALUES * (np.arange(20) >= 6)[:, None, None], np.eye(20)[-1]
    root = zarr.open_group(store(tmp_path / "a.zarr", 3, values, **options))
    root.create_array("data/reward", data=rewards[:, None], chunks=(4, 1))
    root.create_array("meta/seed", data=np.array(0))
    assert whole(tmp_path, missing="fill") == values.tolist()
    (batch,) = ep.open_dataset(tmp_path) | ep.segment(None) | ep.batch(20) | ep.collate(["reward", "meta/seed"])
    assert batch["reward"][:, 0].tolist() == rewards.tolist() and not batch["meta/seed"].any()
    with pytest.raises(ep.DataError, match='missing="fill"'):
        whole(tmp_path)
    with pytest.raises(ep.DataError, match="it is missing"):
        ep.open_dataset(tmp_path, missing="error").peek()["reward"][:]
    (tmp_path / "a.zarr/meta/episode_ends/c/0").unlink()
    with pytest.raises(ep.DataError, match=r"episode_ends.*it is missing\.$"):
        list(ep.open_dataset(tmp_path))


def test_a_zips_checksum_covers_a_frame_that_is_read_alone(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (20, 64, 64, 3), np.uint8)
    path = store(tmp_path / "a.zarr", 2, frames, "uint8", compressors=numcodecs.Blosc(clevel=0))
    with zipfile.ZipFile(packed := tmp_path / "b.zarr.zip", "w") as archive:
        for member in path.rglob("*"):
            archive.write(member, member.relative_to(path))
    packed.write_bytes(packed.read_bytes().replace(frames[4, 0].tobytes(), bytes(192)))
    with pytest.raises(ep.DataError, match="checksum is wrong"):
        ep.open_dataset(packed).peek()["key"][4]


@pytest.mark.parametrize(("version", "options"), [*OPTIONS[:7], OPTIONS[-3]])
def test_a_chunk_that_is_cut_or_too_large_is_an_error(tmp_path, version, options):
    path = store(tmp_path / "a.zarr", version, **options)
    chunk = min(file for file in (path / "data/key").rglob("[0-9]*") if file.is_file())
    chunk.write_bytes(chunk.read_bytes()[:-5])
    with pytest.raises(ep.DataError, match='"data/key", chunk'):
        whole(path)
    if version == 2:
        chunk.write_bytes(options["compressors"].encode(np.zeros(10**6, np.int32)))
        with pytest.raises(ep.DataError, match="decodes to more than"):
            whole(path)


def test_ends_that_do_not_fit(tmp_path):
    ends = zarr.open_array(store(tmp_path / "a.zarr", 3) / "meta/episode_ends")
    ends[:] = 7, 8, 21
    with pytest.raises(ep.DataError, match="goes up to 21, but there are 20 steps"):
        whole(tmp_path)
    ends[:] = 7, 8, 18
    with pytest.raises(ep.DataError, match=r'2 steps lie beyond.*tail="keep"'):
        whole(tmp_path)
    assert list(map(len, ep.open_dataset(tmp_path, tail="keep"))) == [7, 1, 10, 2]
    assert [len(episode["key"]) for episode in ep.open_dataset(tmp_path, tail="drop")] == [7, 1, 10]


@pytest.mark.parametrize("version", [2, 3])
def test_stores_without_ends(tmp_path, version):
    flat, grouped = (zarr.open_group(tmp_path / name, mode="w", zarr_format=version) for name in ("flat", "groups"))
    flat.create_array("done", data=np.arange(6) % 3 == 2)
    for number in (10, 2):
        grouped.create_array(f"episode_{number}/action", data=np.full(4, number))
    assert list(map(len, ep.open_dataset(tmp_path / "flat"))) == [3, 3]
    assert [episode["action"][0] for episode in ep.open_dataset(tmp_path / "groups")] == [2, 10]


def test_several_stores_and_videos_beside_them(tmp_path):
    for name in "ab":
        write_zarr(tmp_path / f"{name}.zarr", [2, 3], size=16)
    (tmp_path / "0.mp4").touch()
    with pytest.warns(ep.DataWarning, match='left out: "0.mp4"'):
        assert plain(ep.open_dataset(tmp_path)) == ["a.zarr/0", "a.zarr/1", "b.zarr/0", "b.zarr/1"]
    (tmp_path / "videos/0").mkdir(parents=True)
    (tmp_path / "videos/0/1.mp4").touch()
    with pytest.raises(ep.DataError, match=r'videos/0/1.mp4: is a video of an episode.*layout="zarr"'):
        ep.open_dataset(tmp_path)
    assert len(ep.open_dataset(tmp_path, layout="zarr")) == 4


@pytest.mark.parametrize("version", [2, 3])
def test_a_group_within_a_store_is_opened_alone(tmp_path, version):
    def actions(*places):
        return [episode["action"][:].tolist() for episode in ep.open_dataset([tmp_path / place for place in places])]

    each, parts = (zarr.open_group(tmp_path / name, mode="w", zarr_format=version) for name in ("a.zarr", "b.zarr"))
    each.create_group("aside")
    each.create_array("info/rate", data=np.array([10]))
    for number in 1, 2, 3:
        each.create_array(f"data/demo_{number}/action", data=np.array([number]))
    for part, values in ("train", [1, 2]), ("valid", [3, 4]):
        parts.create_array(f"{part}/data/action", data=np.array(values))
        parts.create_array(f"{part}/meta/episode_ends", data=np.array([1, 2]))
    assert actions("a.zarr") == actions("a.zarr/*") == actions("a.zarr/data") == [[1], [2], [3]]
    assert ep.open_dataset(tmp_path / "a.zarr").peek().meta["info/rate"] == [10]
    assert actions("a.zarr/data/demo_2") == [[2]]
    assert actions("a.zarr/data/demo_[13]") == actions("a.zarr/data/demo_1", "a.zarr/data/demo_3") == [[1], [3]]
    assert actions("b.zarr/valid") == [[3], [4]] and actions("b.zarr") == [[1], [2], [3], [4]]
    assert plain(ep.open_dataset(tmp_path / "b.zarr"))[1:3] == ["b.zarr/train/1", "b.zarr/valid/0"]
    markers = ep.list_files(tmp_path / "b.zarr", f"valid/{'.zgroup' if version == 2 else 'zarr.json'}")
    assert plain(markers | ep.read_zarr()) == ["valid/0", "valid/1"]
    with pytest.raises(ep.DataError, match="is no Zarr group"):
        actions("a.zarr/data/demo_2/action")


def test_a_group_of_a_remote_store_is_opened_alone(tmp_path, cloud):
    root = zarr.open_group(tmp_path / "a.zarr", mode="w")
    for number in 1, 2:
        root.create_array(f"episode_{number}/action", data=np.array([number]))
    group = ep.open_dataset(f"{cloud.publish(tmp_path).rstrip('/')}/a.zarr/episode_2", storage_options=cloud.options)
    assert [episode["action"][0] for episode in group] == [2]
