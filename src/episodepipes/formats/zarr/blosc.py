"""Decoding a part of a Blosc chunk, whose blocks are compressed one by one.

    header | where each block starts | blocks, in any order

The wanted blocks are given a header of their own, and so become a smaller chunk.
"""

import struct
from collections.abc import Callable
from typing import Any

from episodepipes.extending import DataError
from episodepipes.libraries import numcodecs

_HEADER = struct.Struct("<2sBBIII")  # versions, flags, size of an element, decoded size, size of a block, stored size
_NOT_COMPRESSED = 2
_FIRST_READ = 2**16


def part(read: Callable[[int, int], Any], stored: int, decoded: int, start: int, stop: int) -> Any:
    """Bytes `start` to `stop` of the `decoded` that a chunk of `stored` bytes holds."""
    head = read(0, min(stored, _FIRST_READ))

    def between(begin: int, end: int) -> Any:
        if not 0 <= begin <= end <= stored:
            raise DataError("it is damaged")
        return head[begin:end] if end <= len(head) else read(begin, end)

    versions, flags, width, size, block, length = _HEADER.unpack(between(0, _HEADER.size))
    if (size, length) != (decoded, stored) or not 0 < block <= size:
        raise DataError("it is damaged (its size is not the one in its header)")
    if flags & _NOT_COMPRESSED:
        return between(_HEADER.size + start, _HEADER.size + stop)
    count, after = -(-size // block), -(-stop // block)
    first = min(start // block, size // block - 1)  # a chunk must have one whole block
    places = struct.unpack(f"<{count}I", between(_HEADER.size, _HEADER.size + 4 * count))
    wanted = places[first:after]
    begin, last = min(wanted), max(wanted)
    body = between(begin, min((place for place in places if place > last), default=stored))
    before = _HEADER.size + 4 * len(wanted)
    header = _HEADER.pack(versions, flags, width, min(after * block, size) - first * block, block, before + len(body))
    starts = struct.pack(f"<{len(wanted)}I", *(before + place - begin for place in wanted))
    try:
        data = numcodecs.blosc.decompress(b"".join([header, starts, body]))
    except RuntimeError as error:
        raise DataError(f"it is damaged ({error})") from error
    return memoryview(data)[start - first * block : stop - first * block]
