"""Named arrays and texts in one file, which is mapped rather than loaded. Every index is kept in this form.

The layout is that of safetensors: 8 bytes with the size of a JSON header, the header, and the arrays end to end. The
header's metadata has our version, and one checksum of its entries and all arrays. `Texts` under "name" are the arrays
"name.data" and "name.bounds". Nothing in the file depends on where it lies.
"""

import ctypes
import io
import json
import math
import mmap
import os
import sys
import weakref
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from episodepipes.base.texts import Texts
from episodepipes.libraries import deflate

SavedTable = Mapping[str, Any]
"""Arrays of numbers, and `Texts`. Those that come from a file cannot be written to."""

VERSION = "1"
_DTYPES = {"I64": "<i8", "F64": "<f8", "I32": "<i4", "U8": "|u1"}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LEAST_MAPPED = 2**15  # bytes; a process may have only some 65,000 mappings
_PIECE = 2**20  # bytes that are checked at once


def pack_table(table: SavedTable) -> list[memoryview]:
    """The parts of the table's file, in order."""
    arrays: dict[str, NDArray[Any]] = {}
    for name, value in table.items():
        if isinstance(value, Texts):
            arrays[f"{name}.data"], arrays[f"{name}.bounds"] = value.data, value.bounds
        else:
            arrays[name] = value
    entries, parts, size = {}, [], 0
    for name, array in sorted(arrays.items(), key=lambda pair: -pair[1].itemsize):  # which keeps each one aligned
        offsets = size, (size := size + array.nbytes)
        entries[name] = {"dtype": _CODES[array.dtype.str], "shape": array.shape, "data_offsets": offsets}
        parts.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    checksum = deflate.crc32(json.dumps(entries).encode())
    for part in parts:
        checksum = deflate.crc32(part, checksum)
    header = json.dumps({"__metadata__": {"episodepipes": VERSION, "crc32": str(checksum)}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    return [memoryview(len(header).to_bytes(8, "little") + header), *parts]


def map_table(file: IO[bytes]) -> SavedTable | None:
    """The table in a file, which may then be closed or removed. None if it is damaged or of another version."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if (start := 8 + int.from_bytes(file.read(8), "little")) > size:
        return None
    try:
        entries = json.loads(file.read(start - 8))
        about = entries.pop("__metadata__")
        checksum = deflate.crc32(json.dumps(entries).encode())
        while piece := file.read(min(_PIECE, size)):  # not through the mapping, whose pages would count as ours
            checksum = deflate.crc32(piece, checksum)
        if about != {"episodepipes": VERSION, "crc32": str(checksum)}:
            return None
        file.seek(0)
        content, table = (size >= _LEAST_MAPPED and map_file(file, size)) or file.read(), dict[str, Any]()
        for name, entry in entries.items():
            count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
            table[name] = np.frombuffer(content, _DTYPES[entry["dtype"]], count, offset).reshape(entry["shape"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    for name in [name.removesuffix(".data") for name in table if name.endswith(".data")]:
        table[name] = Texts(table.pop(f"{name}.data"), table.pop(f"{name}.bounds"))
    return table


def map_file(file: IO[bytes], size: int) -> memoryview | None:
    """Map a file, if it can be. Before Python 3.13 an `mmap` holds a descriptor, and a dataset has many tables."""
    if sys.platform == "win32" or not isinstance(file, io.FileIO):
        return None
    libc, length = ctypes.CDLL(None), ctypes.c_size_t(size)
    libc.mmap.restype = ctypes.c_ssize_t
    if (address := libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_int64(0))) == -1:
        return None
    pages = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(pages, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(pages).toreadonly()
