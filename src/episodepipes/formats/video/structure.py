"""The outer structure of MP4, Matroska and AVI files. FFmpeg reads past a cut or a hole in them without a word."""

import struct
from collections.abc import Iterator

from episodepipes.extending import DataError
from episodepipes.formats.hdf5.watched import Watched

_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
# What a Matroska segment and its clusters may hold. A live recording leaves their sizes open, so both come as one run.
_IN_SEGMENT = {0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367, 0xEC, 0xBF}
_IN_CLUSTER = {0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF}


def check_whole(stream: Watched) -> bool:
    """Refuse a file that lacks bytes which it declares. True if it is an MP4 whose header lists every packet."""
    start = _bytes(stream, 0, 12)
    if start.startswith(b"\x1a\x45\xdf\xa3"):
        _check_matroska(stream)
    elif start.startswith(b"RIFF"):
        _check_avi(stream)
    elif start[4:8] in (b"ftyp", b"moov", b"mdat", b"free", b"wide"):
        boxes = set(_boxes(stream))
        if b"moov" not in boxes:
            raise DataError("the MP4 has no index, so it is cut short or its recording never finished")
        return b"moof" not in boxes
    return False


def _bytes(stream: Watched, offset: int, count: int) -> bytes:
    stream.seek(offset)
    return stream.read(count)


def _require_bytes(stream: Watched, end: int) -> None:
    if end > stream.file.size:
        raise DataError(f"the file is cut short: it has {stream.file.size:,} of at least {end:,} bytes")


def _boxes(stream: Watched) -> Iterator[bytes]:
    offset = 0
    while len(header := _bytes(stream, offset, 16)) >= 8:
        size, kind, large = struct.unpack(">I4sQ", header.ljust(16, b"\0"))
        size = large if size == 1 else size or stream.file.size - offset
        if size < 8 or not kind.isalnum():  # cameras append data of their own
            if b"moof" in _bytes(stream, offset, 2**20):
                raise DataError(f"the file is damaged at byte {offset:,}")
            return
        offset += size
        if kind in (b"moov", b"moof", b"mdat"):
            _require_bytes(stream, offset)
        yield kind


def _check_avi(stream: Watched) -> None:
    offset = 0
    while len(header := _bytes(stream, offset, 8)) == 8 and header.startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        if size == 2**32 - 1:  # written to a pipe
            return
        _require_bytes(stream, offset + 8 + size)
        offset += 8 + size + size % 2


def _check_matroska(stream: Watched) -> None:
    offset, end, inside = 0, stream.file.size, False
    while offset < end:
        header = _bytes(stream, offset, 12).ljust(12, b"\0")
        name_width = 9 - header[0].bit_length()
        size_width = 9 - header[name_width].bit_length()
        name = int.from_bytes(header[:name_width], "big")
        known = name in _IN_SEGMENT or name in _IN_CLUSTER or name == _CLUSTER or not inside
        if not known or name_width > 4 or size_width > 8:
            _require_bytes(stream, offset + 12)
            raise DataError(f"the file is damaged at byte {offset:,}")
        unknown_size = (1 << 7 * size_width) - 1
        size = int.from_bytes(header[name_width:][:size_width], "big") & unknown_size
        offset += name_width + size_width
        if size != unknown_size:
            _require_bytes(stream, offset + size)
        if name == _SEGMENT:
            end, inside = end if size == unknown_size else offset + size, True
        elif name != _CLUSTER:
            offset += size
