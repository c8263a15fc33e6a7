"""The pages of a Parquet column chunk, cut into the smallest spans that can be decompressed alone.

pyarrow reads nothing smaller than a row group, and commonly writes all of a group's pictures as one page.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from episodepipes.libraries import pa

CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI")
_SNAPPY_BLOCK = 2**16  # Snappy's compressors start afresh after this many bytes
_BYTES_PER_TAG = 64  # with fewer, walking through Snappy's tags in Python takes too long


class PageSpan(NamedTuple):
    """Bytes `start` to `stop` of a chunk, which are `size` bytes once decompressed."""

    start: int
    stop: int
    size: int
    codec: int
    """A place in `CODECS`."""


def pages(chunk: bytes, codec: str) -> Iterator[list[PageSpan]]:
    """Each page's values, as spans of which any run decompresses by itself."""
    place = 0
    while place < len(chunk):
        header, place = _struct(chunk, place)
        second = header.get(8, {})  # only a page of version 2 has it, and leaves its levels uncompressed
        levels = second.get(5, 0) + second.get(6, 0)
        used = CODECS.index(codec) if second.get(7, True) else 0
        whole = PageSpan(place + levels, place + max(header[3], 0), header[2] - levels, used)
        if whole.size:
            yield _snappy_blocks(chunk, whole) if CODECS[used] == "SNAPPY" else [whole]
        place = whole.stop


def decompress(data: bytes, size: int, codec: int) -> bytes:
    name = CODECS[codec]
    if name == "UNCOMPRESSED":
        return data
    plain: bytes = pa.decompress(as_varint(size) + data if name == "SNAPPY" else data, size, name, asbytes=True)
    return plain


def _snappy_blocks(chunk: bytes, page: PageSpan) -> list[PageSpan]:
    """Snappy is a length, and then tags that each say "these bytes" or "so many bytes from so far back"."""
    _, start = _varint(chunk, page.start)
    whole = [page._replace(start=start)]
    place, made, cuts = start, 0, [(start, 0)]
    for _ in range(page.size // _BYTES_PER_TAG + 1):
        if place >= page.stop:
            return [PageSpan(a, b, end - begin, page.codec) for (a, begin), (b, end) in pairwise(cuts)]
        kind, count = chunk[place] & 3, chunk[place] >> 2
        if kind == 0:
            extra = max(count - 59, 0)
            count = int.from_bytes(chunk[place + 1 : place + 1 + extra], "little") if extra else count
            place, made = place + extra + count + 2, made + count + 1
        else:
            width = (1, 2, 4)[kind - 1]
            back = int.from_bytes(chunk[place + 1 : place + 1 + width], "little")
            if kind == 1:  # whose tag holds the distance's high bits
                back += count >> 3 << 8
            _, made_before = cuts[-1]
            if made - back < made_before:  # this compressor did not start afresh
                return whole
            place, made = place + width + 1, made + ((count & 7) + 4 if kind == 1 else count + 1)
        if made % _SNAPPY_BLOCK == 0 or place >= page.stop:
            cuts.append((place, made))
    return whole


def _struct(data: bytes, place: int) -> tuple[dict[int, Any], int]:
    """A header in Thrift's compact protocol, by the numbers of its fields, and the place after it."""
    fields: dict[int, Any] = {}
    number = 0
    while mark := data[place]:
        kind, number, place = mark & 15, number + (mark >> 4), place + 1
        if mark < 16 or kind not in (1, 2, 4, 5, 6, 8, 12):
            raise ValueError("a page header has a field of an unknown kind")
        if kind <= 2:
            fields[number] = kind == 1
        elif kind == 12:
            fields[number], place = _struct(data, place)
        else:
            value, place = _varint(data, place)
            if kind == 8:  # bytes, which are passed over
                place += value
            else:
                fields[number] = value >> 1 ^ -(value & 1)
    return fields, place + 1


def _varint(data: bytes, place: int) -> tuple[int, int]:
    value = shift = 0
    while data[place] & 128:
        value, shift, place = value | (data[place] & 127) << shift, shift + 7, place + 1
    return value | data[place] << shift, place + 1


def as_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + as_varint(value >> 7)
