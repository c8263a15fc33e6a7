"""The one loader of pickles. It builds arrays, tensors (as arrays) and plain data, and runs nothing else.

No function of NumPy or torch is ever handed to the unpickler: torch's storage loader would unpickle its argument
without restriction, and NumPy's constructors can be made to read raw bytes as pointers.
"""

import inspect
import io
import math
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial, wraps
from typing import IO, Any, NoReturn

import numpy as np

from episodepipes.extending import Array, DataError, PipeError
from episodepipes.formats.common import pickle_limits
from episodepipes.formats.common.pickled_vectors import STORAGES, storage, vector
from episodepipes.formats.common.shapes import check_shape

TORCH_MAGIC = 119547037146038801333356


def loads(data: bytes) -> Any:
    """The value of a pickle. Arrays may be read-only views of `data`."""
    if (plain := vector(data)) is not None:
        return plain
    return finish(Restricted(io.BytesIO(data), data))


def finish(unpickler: "Restricted") -> Any:
    try:
        value = unpickler.load()
    except (PipeError, OSError):
        raise
    except Exception as error:
        raise DataError(f"not a whole pickle ({type(error).__name__}: {error})") from error
    return np.asarray(value) if isinstance(value, LoadedArray) else value


class Restricted(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], whole: bytes | None = None, encoding: str = "ASCII") -> None:
        """`whole` is all of the stream, if that is one pickle."""
        super().__init__(stream, encoding=encoding)
        self._stream, self._whole = stream, whole

    def load(self) -> Any:
        if self._whole is None:
            pickle_limits.check(self._stream)
        else:
            pickle_limits.check_bytes(self._whole, self._stream)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        known = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        if (allowed := _ALLOWED.get(f"{known}.{name}")) is None:
            raise DataError(
                f"the pickle names {module}.{name}; only arrays, tensors and plain data are loaded, "
                "because anything else could run code"
            )
        return allowed


class Sealed:
    """A function whose attributes a pickle cannot set."""

    __slots__ = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __setstate__(self, state: Any = None) -> NoReturn:
        raise DataError("the pickle tampers with a function")


def _only_named(*arguments: Any) -> NoReturn:
    raise DataError("the pickle calls a type that may only be named")


class _Dtype:
    """Stands in for a dtype, whose own `__setstate__` trusts the flags that it is given."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcSUO":
            raise DataError(f"the pickle holds an array of dtype {self.dtype}, which is not supported")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class LoadedArray(np.ndarray[Any, Any]):
    """An array that checks the state which a pickle gives it."""

    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, fortran, data = state
        if dtype.dtype.hasobject and (type(data) is not list or len(data) != math.prod(shape)):
            raise DataError("the pickle holds an array whose shape and content disagree")
        if getattr(self, "_filled", False):  # again, it would free memory that is in use
            raise DataError("the pickle fills an array twice")
        check_shape(shape, len(data))
        super().__setstate__((version, shape, dtype.dtype, fortran, data))
        self._filled = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any, axes: Any = None) -> Array:
    flat = np.frombuffer(bytes(memoryview(data)), dtype.dtype)
    check_shape(shape, len(flat))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.dtype)[0] if dtype.dtype.itemsize else dtype.dtype.type()


class _StorageReader(Restricted):
    def find_class(self, module: str, name: str) -> Any:
        kind = name.removesuffix("Storage")
        return kind if module.split(".")[0] == "torch" and kind in STORAGES else super().find_class(module, name)

    def persistent_load(self, description: Any) -> Any:
        return description


def _storage(data: bytes) -> Array:
    """A storage in torch's legacy format: five pickles, the count of elements, then the elements."""
    if (plain := storage(data)) is not None:
        return plain
    file = io.BytesIO(data)
    magic, _, system, description, _ = (_StorageReader(file).load() for _ in range(5))
    count = int.from_bytes(file.read(8), "little")
    if magic != TORCH_MAGIC or not system["little_endian"] or count != description[4]:
        raise DataError("the pickle holds a damaged tensor")
    elements = np.frombuffer(data, STORAGES[description[1]], count, file.tell())
    return from_bfloat16(elements) if description[1] == "BFloat16" else elements


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def check_within(count: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """Refuse a tensor that a storage of `count` elements cannot hold."""
    check_shape(shape, count)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and (min(offset, *strides, 0) < 0 or last >= count):
        raise DataError("the pickle holds a tensor that reaches outside its storage")


def _tensor(storage: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: Any) -> Array:
    if type(storage) is not np.ndarray or storage.dtype.hasobject:
        raise DataError("the pickle holds a damaged tensor")
    check_within(storage.size, offset, shape, strides)
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    size = storage.itemsize
    values: Array = np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])
    return apply_deferred(values, rest[2] if len(rest) > 2 and rest[2] else {})


def apply_deferred(values: Array, deferred: dict[str, bool]) -> Array:
    """Apply the two operations that torch may have put off."""
    values = values.conj() if deferred.get("conj") else values
    return -values if deferred.get("neg") else values


def _of_plain_data(function: Callable[..., Any]) -> Callable[..., Any]:
    """Guard a constructor against arrays, of whose every element it would make an object."""

    @wraps(function, updated=())
    def call(*arguments: Any) -> Any:
        if any(isinstance(argument, np.ndarray) for argument in arguments):
            raise DataError("the pickle takes an array apart")
        return function(*arguments)

    return call


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.storage._load_from_bytes": _storage,
    "torch.Size": _of_plain_data(tuple),
    "numpy.ndarray": _only_named,
    "numpy.dtype": _Dtype,
    "numpy._core.multiarray._reconstruct": lambda *_: LoadedArray(0),
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin-1"),
    "collections.OrderedDict": _of_plain_data(OrderedDict),
    "collections.deque": _of_plain_data(lambda items=(), maxlen=None: list(items)),
    "collections.Counter": _of_plain_data(Counter),
    "collections.defaultdict": lambda factory=None: defaultdict(factory and inspect.unwrap(factory.function)),
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": _of_plain_data(lambda data=b"": bytearray(memoryview(data))),
    "builtins.long": int,
    **{f"builtins.{kind.__name__}": wraps(kind, updated=())(partial(_only_named)) for kind in (bool, str, tuple)},
    **{f"builtins.{kind.__name__}": _of_plain_data(kind) for kind in (set, frozenset, complex, list, dict, int, float)},
}
_ALLOWED = {name: Sealed(function) for name, function in _FUNCTIONS.items()}
