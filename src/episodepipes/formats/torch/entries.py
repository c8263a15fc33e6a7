"""The entries of a dict from `torch.save`, as lazy columns."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    File,
    Ints,
    Session,
    WholeArray,
    as_steps,
)
from episodepipes.formats.common import zips
from episodepipes.formats.common.errors import check_claim, naming
from episodepipes.formats.common.pickles import apply_deferred, from_bfloat16
from episodepipes.formats.common.stored import READ_WHOLE, Held, RangeColumn, Stored, bytes_of, extent
from episodepipes.formats.torch import torch_pickle
from episodepipes.formats.torch.torch_pickle import Tensor
from episodepipes.libraries import deflate


def read_entries(
    file: File, choose: Callable[[list[str]], list[str]], max_bytes: int, verify: bool
) -> dict[str, Stored]:
    """The entries that `choose` picks from the keys of all. No tensor is read."""
    entries, members = _entries(file, max_bytes)
    found: dict[str, Stored] = {}
    for key in choose(list(entries)):
        value = entries[key]
        if isinstance(value, Tensor):
            found[key] = stored_tensor(file, key, value, members, verify)
        elif isinstance(value, str | int | float | np.generic | None):
            found[key] = Held(value)
        else:
            timed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
            found[key] = _Pickled(file, key, len(value) if timed else None, max_bytes)
    return found


def stored_tensor(file: File, key: str, tensor: Tensor, members: Mapping[str, zips.Member], verify: bool) -> Stored:
    return _StoredTensor(file, key, tensor, members[tensor.storage], verify)


def _entries(file: File, max_bytes: int) -> tuple[dict[str, Any], dict[str, zips.Member]]:
    value, members = torch_pickle.load(file, max_bytes)
    if not isinstance(value, Mapping):
        kind = "a single tensor" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        cure = "; read_pickle() opens a list of episodes" if isinstance(value, list | tuple) else ""
        raise DataError(f"{file}: holds {kind}, where an episode is a dict of named tensors{cure}.")
    leaves = list(_leaves(value))
    if len(entries := dict(leaves)) < len(leaves):
        raise DataError(f'{file}: two of its entries have one name, once nested keys are joined with "/".')
    return entries, members


def _leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _values(tensor: Tensor, storage: bytearray) -> Array:
    if 0 in tensor.shape:
        values = np.empty(tensor.shape, tensor.dtype)
    else:
        size = tensor.dtype.itemsize
        values = np.ndarray(tensor.shape, tensor.dtype, storage, tensor.offset * size, _byte_strides(tensor))
    return apply_deferred(from_bfloat16(values) if tensor.bfloat16 else values, tensor.deferred)


def _count_bytes(value: Any) -> int:
    """Count the bytes of all tensors in a value, which may be views of one storage."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_count_bytes, value.values() if isinstance(value, dict) else value))
    return math.prod(value.shape) * value.dtype.itemsize if isinstance(value, Tensor) else 0


def _byte_strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)


@dataclass(frozen=True, slots=True)
class _StoredTensor:
    file: File
    key: str
    tensor: Tensor
    member: zips.Member
    verify: bool

    @property
    def rows(self) -> int | None:
        return self.tensor.shape[0] if self.tensor.shape else None

    def column(self, *, per_step: bool) -> Column:
        tensor = self.tensor
        plain = not (self.member.compressed or tensor.bfloat16 or tensor.deferred or 0 in tensor.shape)
        if per_step and plain and self.member.size > READ_WHOLE and not self.verify:
            step = tensor.shape[1:]
            if extent(step, tensor.strides[1:], 1) <= 2 * math.prod(step):  # a step lies in one stretch of the file
                return _TensorRows(self)
        return _WholeTensor(self, per_step)


class _TensorRows(RangeColumn):
    def __init__(self, stored: _StoredTensor) -> None:
        tensor, self._member = stored.tensor, stored.member
        offset = stored.member.offset + tensor.offset * tensor.dtype.itemsize
        super().__init__(stored.file, stored.key, offset, tensor.shape, tensor.dtype, _byte_strides(tensor))

    def _check(self, stream: IO[bytes], offset: int, whole: Array) -> None:
        if self._strides is None and whole.nbytes == self._member.size:
            self._member.check(deflate.crc32(bytes_of(whole)))


class _WholeTensor(EncodedColumn, WholeArray):
    cheap_below = READ_WHOLE
    returns_new = True

    def __init__(self, stored: _StoredTensor, per_step: bool) -> None:
        shape = stored.tensor.shape if per_step else (1, *stored.tensor.shape)
        place = stored.key, stored.member.offset, stored.tensor.offset, stored.tensor.shape, stored.tensor.strides
        dtype = np.float32 if stored.tensor.bfloat16 else stored.tensor.dtype
        super().__init__(shape[0], shape[1:], dtype, identity=(stored.file, place, per_step))
        self._stored = stored

    def by_rows(self) -> Column:
        return self._stored.column(per_step=True)

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        member = self._stored.member
        return [(self._stored.file, member.offset, member.offset + member.stored_size)]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> Array:
        stored = self._stored
        with naming(stored.file, stored.key), stored.file.open() as stream:
            return np.array(_values(stored.tensor, stored.member.whole(stream)), order="C").reshape(self.shape)


@dataclass(frozen=True, slots=True)
class _Pickled:
    """A list, a NumPy array or other data inside the pickle, which is loaded again when it is wanted."""

    file: File
    key: str
    rows: int | None
    max_bytes: int

    def column(self, *, per_step: bool) -> Column:
        return _FromPickle(self, per_step)


class _FromPickle(EncodedColumn):
    def __init__(self, stored: _Pickled, per_step: bool) -> None:
        super().__init__(stored.rows or 0 if per_step else 1, identity=(stored.file, stored.key, per_step))
        self._stored, self._per_step = stored, per_step

    def decode(self, block: int, rows: Ints, out: Array | None, session: Session) -> Array:
        file, key = self._stored.file, self._stored.key
        entries, members = session.once(("torch", file), lambda: _entries(file, self._stored.max_bytes))
        with naming(file, key), file.open() as stream:
            value = with_values(entries[key], stream, members, self._stored.max_bytes)
        return as_steps(value if self._per_step else [value])


def with_values(value: Any, stream: IO[bytes], members: Mapping[str, zips.Member], max_bytes: int) -> Any:
    """Part of a saved value, with its tensors read."""
    storages: dict[str, bytearray] = {}

    def fill_in(value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.storage not in storages:
                storages[value.storage] = members[value.storage].whole(stream)
            return _values(value, storages[value.storage]).copy()
        if isinstance(value, dict):
            return {name: fill_in(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(fill_in, value))
        return np.asarray(value) if isinstance(value, np.ndarray) else value

    check_claim(_count_bytes(value), max_bytes)
    return fill_in(value)
