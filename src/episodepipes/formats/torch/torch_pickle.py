"""What `torch.save` wrote, with each tensor left where it is in the file."""

import io
import operator
import zipfile
from dataclasses import dataclass, field, replace
from typing import IO, Any, NoReturn

import numpy as np

from episodepipes.extending import DataError, File
from episodepipes.formats.common import zips
from episodepipes.formats.common.errors import check_claim, naming, placeholder
from episodepipes.formats.common.pickled_vectors import STORAGES
from episodepipes.formats.common.pickles import TORCH_MAGIC, Restricted, Sealed, check_within, finish
from episodepipes.formats.common.stored import BATCH_DIMS
from episodepipes.libraries import load_library, torch

_KINDS = {f"{kind}Storage": code for kind, code in STORAGES.items()}
_KINDS |= {"UntypedStorage": "u1", "uint16": "<u2", "uint32": "<u4", "uint64": "<u8"}


@dataclass(frozen=True)
class _Storage:
    name: str
    kind: str
    size: int

    def __setstate__(self, state: Any) -> NoReturn:
        raise DataError("the pickle tampers with a tensor")


@dataclass(frozen=True)
class Tensor:
    """A view of the storage of that name. Offset and strides count elements."""

    storage: str
    dtype: np.dtype[Any]
    bfloat16: bool
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    deferred: dict[str, bool] = field(default_factory=dict)

    def __setstate__(self, state: Any) -> NoReturn:
        raise DataError("the pickle tampers with a tensor")

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, tuple(vars(self).values())


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any, kind: str = "") -> Tensor:
    if kind and kind not in _KINDS:
        raise DataError(f"it holds a tensor of {kind}, which NumPy lacks")
    dtype = np.dtype(_KINDS[kind or storage.kind])
    offset, shape, strides = operator.index(offset), tuple(map(int, shape)), tuple(map(int, strides))
    check_within(storage.size // dtype.itemsize, offset, shape, strides)
    deferred = dict(rest[2]) if len(rest) > 2 and rest[2] else {}
    return Tensor(storage.name, dtype, storage.kind == "BFloat16Storage", offset, shape, strides, deferred)


def _tensor_of_newer_dtype(*arguments: Any) -> Tensor:
    return _tensor(*arguments[:6], *arguments[7:], kind=arguments[6])


class _NonTensor:
    """Stands in for tensordict's wrapper of any other value."""

    data: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.data = state["non_tensordict"]["data"]


class _TensorDict(dict[str, Any]):
    """Stands in for a TensorDict, as its entries and "batch_dims", which counts the axes that they share."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state["_tensordict"].items():
            self[key] = value.data if isinstance(value, _NonTensor) else value
            if isinstance(value, _TensorDict):
                value.pop(BATCH_DIMS, None)
        self.setdefault(BATCH_DIMS, len(state["_batch_size"]))


def _tensor_dict(_type: Any, state: dict[str, Any]) -> _TensorDict:
    (made := _TensorDict()).__setstate__(state)
    return made


_OF_TENSORDICT = {"TensorDict": _TensorDict, "NonTensorData": _NonTensor, "_make_td": Sealed(_tensor_dict)}
_FUNCTIONS: dict[str, Any] = {
    "_rebuild_tensor_v2": Sealed(_tensor),
    "_rebuild_tensor_v3": Sealed(_tensor_of_newer_dtype),
    "_rebuild_from_type_v2": Sealed(lambda rebuild, _type, arguments, _attributes: rebuild(*arguments)),
    "device": Sealed(lambda *parts: ":".join(map(str, parts))),
}


def _is_inert(name: str) -> bool:
    """Whether a name of torch is one that a pickle may give but not call. Each such name stands for itself."""
    return name in _KINDS or name == "Tensor" or isinstance(vars(load_library(torch)).get(name), torch.dtype)


class _Unpickler(Restricted):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "torch" and (name in _FUNCTIONS or _is_inert(name)):
            return _FUNCTIONS.get(name, name)
        if module.split(".")[0] == "tensordict" and name in _OF_TENSORDICT:
            return _OF_TENSORDICT[name]
        return super().find_class(module, name)

    def persistent_load(self, description: Any) -> _Storage:
        _, kind, name, _device, count, *view = description
        if any(view):
            raise DataError("it was saved by torch 0.3 or older; load it and save it again")
        size = operator.index(count) * np.dtype(_KINDS[kind]).itemsize
        return self.storages.setdefault(str(name), _Storage(str(name), kind, size))


def load(file: File, max_bytes: int) -> tuple[Any, dict[str, zips.Member]]:
    """The saved value, with `Tensor`s for its tensors, and where each of their storages lies."""
    with file.open() as stream:
        start = stream.read(64)
        if start.startswith(b"PK"):
            entries = zips.directory(file, stream, lambda _, error: f"the file is cut short or damaged ({error})")
        elif not start.startswith(b"\x80") or TORCH_MAGIC.to_bytes(10, "little") not in start:
            raise DataError(f"{file}: {placeholder(start) or 'not a file from torch.save'}.")
        with naming(file):
            return _from_zip(stream, entries, max_bytes) if start.startswith(b"PK") else _from_legacy(stream, file.size)


def _from_zip(stream: IO[bytes], listed: list[zipfile.ZipInfo], max_bytes: int) -> tuple[Any, dict[str, zips.Member]]:
    entries = {entry.filename.partition("/")[2]: entry for entry in listed}  # all lie in one folder, of any name

    def member(name: str) -> zips.Member:
        if name not in entries:
            raise DataError(f'it lacks the record "{name}", so it is damaged or not from torch.save')
        found = zips.member(stream, entries[name], "torch.save")
        check_claim(found.size, max_bytes)
        found.check_size()
        return replace(found, crc=found.crc or None)  # torch can be told to leave checksums out

    if "byteorder" in entries and member("byteorder").whole(stream) != b"little":
        raise DataError("it was saved on a big-endian machine; load it and save it again")
    unpickler = _Unpickler(io.BytesIO(member("data.pkl").whole(stream)))
    value = finish(unpickler)
    members = {name: member(f"data/{name}") for name in unpickler.storages}
    if any(members[name].size < storage.size for name, storage in unpickler.storages.items()):
        raise DataError("a tensor is larger than its record, so the file is damaged")
    return value, members


def _from_legacy(stream: IO[bytes], size: int) -> tuple[Any, dict[str, zips.Member]]:
    """Read the form before torch 1.6: five pickles, then each storage behind a count of its elements."""
    stream.seek(0)
    _, _, system = (finish(Restricted(stream)) for _ in range(3))
    value = finish(unpickler := _Unpickler(stream))
    names, storages = finish(Restricted(stream)), unpickler.storages
    if not isinstance(system, dict) or not system.get("little_endian") or names != sorted(storages):
        raise DataError("it is damaged, or was saved on a big-endian machine")
    members, offset = {}, stream.tell()
    for name in names:
        members[name] = zips.Member(offset + 8, storages[name].size, storages[name].size, False, None)
        offset += 8 + storages[name].size
    if offset > size:
        raise DataError(f"the file is cut short: it has {size:,} of {offset:,} bytes")
    return value, members
