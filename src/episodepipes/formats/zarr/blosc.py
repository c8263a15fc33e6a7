"""Decoding a part of a Blosc chunk, whose blocks are compressed one by one.

    header | where each block starts | blocks, in any order

The wanted blocks are given a header of their own, and so become a smaller chunk.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from episodepipes.extending import DataError
from episodepipes.libraries import numcodecs

_HEADER = struct.Struct("<2sBBIII")  # versions, flags, size of an element, decoded size, size of a block, stored size
_NOT_COMPRESSED = 2
_FIRST_READ = 2**16


def part(read: Callable[[int, int], Any], stored: range, decoded: int, wanted: range) -> Any:
    """The `wanted` bytes of the `decoded` that a chunk holds, which is `stored` at those bytes of what is `read`."""
    origin, length = stored.start, len(stored)
    head = memoryview(read(origin, origin + min(length, _FIRST_READ)))

    def between(begin: int, end: int) -> Any:
        if not 0 <= begin <= end <= length:
            raise DataError("it is damaged")
        return head[begin:end] if end <= len(head) else read(origin + begin, origin + end)

    versions, flags, width, size, block, claimed = _HEADER.unpack(between(0, _HEADER.size))
    if size != decoded or claimed != length or not 0 < block <= size:
        raise DataError("it is damaged (its size is not the one in its header)")
    if flags & _NOT_COMPRESSED:
        return between(_HEADER.size + wanted.start, _HEADER.size + wanted.stop)
    count, after = -(-size // block), -(-wanted.stop // block)
    first = min(wanted.start // block, size // block - 1)  # a chunk must have one whole block
    places = struct.unpack(f"<{count}I", between(_HEADER.size, _HEADER.size + 4 * count))
    chosen, bounds = places[first:after], [*sorted(places), length]
    begin = min(chosen)
    body = between(begin, bounds[bisect_right(bounds, max(chosen), hi=count)])
    before = _HEADER.size + 4 * len(chosen)
    header = _HEADER.pack(versions, flags, width, min(after * block, size) - first * block, block, before + len(body))
    starts = struct.pack(f"<{len(chosen)}I", *[before + place - begin for place in chosen])
    try:
        data = numcodecs.blosc.decompress(b"".join([header, starts, body]))
    except RuntimeError as error:
        raise DataError(f"it is damaged ({error})") from error
    return memoryview(data)[wanted.start - first * block : wanted.stop - first * block]
