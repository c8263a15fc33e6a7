"""Against stores that zarr itself writes."""

import json
import shutil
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


def test_a_codec_that_could_run_code_is_refused_and_the_advice_works(tmp_path):
    with_codec(path := store(tmp_path / "a.zarr", 2), {"id": "pickle"})
    zarr.open_group(path).create_array("data/other", data=VALUES)
    with pytest.raises(ep.DataError, match=r'"data/key": it needs the codec "pickle".*keys='):
        list(ep.open_dataset(path))
    assert list(ep.open_dataset(path, keys=["other"]).peek()) == ["other"]


def test_a_missing_chunk(tmp_path):
    (store(tmp_path / "a.zarr", 2, fill_value=-1) / "data/key/1.0.0").unlink()
    with pytest.warns(ep.DataWarning, match='1 of "data/key"'):
        assert whole(tmp_path)[5:7] == [VALUES[5].tolist(), [[-1] * 3] * 5]
    assert whole(tmp_path, missing="fill")[11] == [[-1] * 3] * 5
    steps = ep.open_dataset(tmp_path, missing="error") | ep.segment(None) | ep.batch(20)
    with pytest.warns(ep.DataWarning, match="is missing"):
        (batch,) = steps | ep.collate(max_errors=6)
    assert np.flatnonzero(~batch["mask"]).tolist() == list(range(6, 12))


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
    with pytest.warns(ep.DataWarning, match="the 2 steps beyond"):
        assert list(map(len, ep.open_dataset(tmp_path))) == [7, 1, 10, 2]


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
    with pytest.warns(ep.DataWarning, match="videos beside the Zarr store"):
        assert plain(ep.open_dataset(tmp_path)) == ["a.zarr/0", "a.zarr/1", "b.zarr/0", "b.zarr/1"]
