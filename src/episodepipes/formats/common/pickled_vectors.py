"""Pickled 1-D tensors, recognised by their bytes, which is many times as fast as unpickling them.

GR-1 keeps each JPEG in such a tensor, so no cache spares this work: its batches take 2 to 6 times the CPU without it.
What is not spelled exactly as pickle protocols 4 and 5 spell a whole storage is left to `pickles`.
"""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from episodepipes.extending import Array

STORAGES = {
    "Bool": "?", "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8", "BFloat16": "<u2",
    "Half": "<f2", "Float": "<f4", "Double": "<f8", "ComplexFloat": "<c8", "ComplexDouble": "<c16",
}  # fmt: skip

_OUTER = (
    b"\x8c\x0ctorch._utils\x94\x8c\x12_rebuild_tensor_v2\x94\x93\x94("
    b"\x8c\rtorch.storage\x94\x8c\x10_load_from_bytes\x94\x93\x94B"
)
_INNER = (
    b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.\x80\x02M\xe9\x03.\x80\x02}q\0(X\x10\0\0\0protocol_versionq\x01"
    b"M\xe9\x03X\r\0\0\0little_endianq\x02\x88X\n\0\0\0type_sizesq\x03}q\x04(X\x05\0\0\0shortq\x05K\x02"
    b"X\x03\0\0\0intq\x06K\x04X\x04\0\0\0longq\x07K\x04uu.\x80\x02(X\x07\0\0\0storageq\0ctorch\n"
)
_OUTER_AT = 11  # after the protocol and the frame's length
_INNER_AT = _OUTER_AT + len(_OUTER) + 4  # after the storage's length
_KIND_AT = _INNER_AT + len(_INNER)
_KIND_AND_COUNT = re.compile(
    rb"(Byte|Int|Long|Half|Float|Double)Storage\nq\x01X.\0\0\0([0-9]+)q\x02"
    rb"X\x03\0\0\0cpuq\x03(?:K.|M..)Ntq\x04Q\.\x80\x02\]q\0X.\0\0\0([0-9]+)q\x01a\.(..)\0\0\0\0\0\0",
    re.DOTALL,
)


def vector(data: bytes) -> Array | None:
    """The tensor's elements, as a view of `data`."""
    found = _locate(data)
    return None if found is None else np.frombuffer(data, found[1], found[2], found[0].end())


def storage(data: bytes) -> Array | None:
    """The elements of the storage inside a pickled tensor of any shape, as a view of `data`."""
    if not data.startswith(_INNER) or (head := _KIND_AND_COUNT.match(data, len(_INNER))) is None:
        return None
    dtype, length, size, _ = _rest(head[1], head[4])
    return np.frombuffer(data, dtype, length, head.end()) if len(data) == head.end() + size else None


def stack_vectors(values: list[bytes], out: Array) -> bool:
    """Fill `out` with one tensor a row, if all have its layout."""
    sizes = list(map(len, values))
    if len(kinds := set(sizes)) > 1:  # as the names of the storages differ in length
        if len(kinds) > 4:  # then it is the tensors that differ
            return False
        for size in kinds:
            chosen = [row for row in range(len(values)) if sizes[row] == size]
            part = np.empty_like(out[: len(chosen)])
            if not stack_vectors([values[row] for row in chosen], part):
                return False
            out[chosen] = part
        return True
    if (found := _locate(values[0])) is None:
        return False
    head, dtype, length = found
    if out.dtype != dtype or out.shape[1:] != (length,):
        return False
    rows = np.frombuffer(b"".join(values), np.uint8).reshape(len(values), -1)
    elements = slice(head.end(), head.end() + length * dtype.itemsize)
    differs = rows != rows[0]
    # Only the elements may differ, and the storage's name, which is a memory address.
    differs[:, elements] = differs[:, slice(*head.span(2))] = differs[:, slice(*head.span(3))] = False
    if np.count_nonzero(differs):
        return False
    out.view(np.uint8)[...] = rows[:, elements]
    return True


def _locate(data: bytes) -> tuple[re.Match[bytes], np.dtype[Any], int] | None:
    """The match that ends where the elements start, their dtype and their count."""
    if not (data.startswith(_OUTER, _OUTER_AT) and data.startswith(_INNER, _INNER_AT)):
        return None
    if (head := _KIND_AND_COUNT.match(data, _KIND_AT)) is None:
        return None
    dtype, length, size, tail = _rest(head[1], head[4])
    return (head, dtype, length) if data[head.end() + size :] == tail else None


@lru_cache(maxsize=2**14)
def _rest(kind: bytes, count: bytes) -> tuple[np.dtype[Any], int, int, bytes]:
    """The dtype, count and size of the elements, and what follows them: offset 0, that shape, stride 1."""
    dtype, length = np.dtype(STORAGES[kind.decode()]), int.from_bytes(count, "little")
    spelled = b"K" + count[:1] if length < 256 else b"M" + count
    tail = b"\x85\x94K\x01\x85\x94\x89\x8c\x0bcollections\x94\x8c\x0bOrderedDict\x94\x93\x94)R\x94t\x94R\x94."
    return dtype, length, length * dtype.itemsize, b"\x94\x85\x94R\x94K\0" + spelled + tail
