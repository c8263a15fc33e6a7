"""NumPy's format for one array."""

import io
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as numpy_format

from episodepipes.extending import Array, DataError
from episodepipes.formats.common import pickles
from episodepipes.formats.common.shapes import check_shape

LONGEST_HEADER = 10_012  # NumPy's own limit, with the magic, version and length before it


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    size: int
    """Of the header itself."""

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def native(self) -> np.dtype[Any]:
        return self.dtype if self.dtype.isnative else self.dtype.newbyteorder("=")


def header_size(start: bytes) -> int:
    """The size of the header, from a file's first 12 bytes."""
    if start[:6] != numpy_format.MAGIC_PREFIX or len(start) < 12:
        raise DataError("not an npy array")
    size = 10 + int.from_bytes(start[8:10], "little") if start[6] == 1 else 12 + int.from_bytes(start[8:12], "little")
    if size > LONGEST_HEADER:
        raise DataError(f"the npy header claims to be {size:,} bytes long, past the limit of {LONGEST_HEADER:,}")
    return size


def read_header(start: bytes) -> Header:
    return _parse_header(start[: header_size(start)])


@lru_cache(maxsize=4096)  # parsing costs more than reading, and a dataset has few distinct headers
def _parse_header(header: bytes) -> Header:
    readers = {(1, 0): numpy_format.read_array_header_1_0, (2, 0): numpy_format.read_array_header_2_0}
    file = io.BytesIO(header)
    if (version := numpy_format.read_magic(file)) not in readers:
        raise DataError(f"npy version {version[0]}.{version[1]} is not supported")
    try:
        shape, fortran, dtype = readers[version](file)
    except Exception as error:
        raise DataError(f"the npy header is damaged ({error})") from error
    if min(shape, default=0) < 0 or dtype.shape:
        raise DataError(f"the npy header is damaged: it claims {dtype} {list(shape)}")
    check_shape(shape, math.prod(shape) if dtype.itemsize else 0)
    return Header(shape, fortran, dtype, len(header))


def loads(data: bytes | bytearray) -> Array:
    """The array in a whole npy file, as a view of `data` where it can be."""
    header = read_header(bytes(data[:LONGEST_HEADER]))
    body = memoryview(data)[header.size :]
    if header.dtype.hasobject:
        array = pickles.loads(bytes(body))
        if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (header.shape, header.dtype):
            raise DataError("the pickled array does not match its npy header")
        return array
    if len(body) < header.data_size:
        raise DataError(f"the npy header claims {header.data_size:,} bytes, but {len(body):,} follow it")
    array = np.ndarray(header.shape, header.dtype, body, order="F" if header.fortran else "C")
    return array.astype(header.native, order="C", copy=False)
