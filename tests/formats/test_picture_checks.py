import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import episodepipes as ep
from episodepipes.formats.common import jpeg, picture_checks
from episodepipes.formats.common.pictures import decode_picture
from episodepipes.formats.lmdb.codecs import Codec
from episodepipes.formats.rlds.decoding import item
from episodepipes.formats.rlds.description import TfdsFeature
from episodepipes.formats.video import demuxer
from videos import write_video

PIXELS = np.random.default_rng(0).integers(0, 255, (17, 23, 3), np.uint8)


def encode(kind, **options):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def of_rlds(data):
    return item(TfdsFeature("a", (-1, -1, 3), np.dtype(np.uint8), "picture"), data)


@pytest.mark.parametrize("with_pillow", {True, jpeg._WITH_PILLOW})
@pytest.mark.parametrize(
    "decode",
    [decode_picture, of_rlds, Codec("jpeg").layout, lambda data: jpeg.decode_jpeg(data, np.empty_like(PIXELS))],
)
def test_a_jpeg_that_claims_a_huge_size_is_refused(monkeypatch, with_pillow, decode):
    monkeypatch.setattr(jpeg, "_WITH_PILLOW", with_pillow)
    with pytest.raises(ep.DataError, match=r"claims.*pixels.*limit"):
        decode(encode("JPEG").replace(struct.pack(">HH", 17, 23), struct.pack(">HH", 60000, 60000)))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 12000, 60000])
@pytest.mark.parametrize("decode", [decode_picture, of_rlds])
def test_a_png_that_claims_a_huge_size_is_refused(side, decode):
    data = bytearray(encode("PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    with pytest.raises(ep.DataError, match=r"claims.*pixels.*limit"):
        decode(bytes(data))


@pytest.mark.parametrize("kind", ["WEBP", "TIFF"])
def test_the_limit_holds_for_other_pictures(monkeypatch, kind):
    monkeypatch.setattr(picture_checks, "MOST_PIXELS", 99)
    with pytest.raises(ep.DataError, match="claims 23 by 17 pixels"):
        decode_picture(encode(kind))


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_the_limit_holds_for_a_videos_header_and_for_its_frames(tmp_path, monkeypatch, codec):
    videos = ep.source([write_video(tmp_path / "a.mp4", 2, codec)])
    with monkeypatch.context() as patch, pytest.raises(ep.DataError, match="claims 64 by 48 pixels"):
        patch.setattr(picture_checks, "MOST_PIXELS", 99)
        list(videos | ep.read_video())
    monkeypatch.setitem(demuxer._LIMIT, "max_pixels", "99")
    with pytest.raises(ep.DataError):
        list(videos | ep.read_video())


def test_a_pngs_checksums_are_checked():
    data = bytearray(encode("PNG", compress_level=0))
    assert np.array_equal(decode_picture(np.frombuffer(data, np.uint8)), PIXELS)
    data[-30] ^= 1
    with pytest.raises(ep.DataError, match="checksum is wrong"):
        decode_picture(data)
