"""How jobs get to a worker process, and results back, without their large parts being copied."""

import io
import os
import pickle
import threading
import traceback
import weakref
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from episodepipes.core.arrays import Array
from episodepipes.core.episode import Segment
from episodepipes.core.errors import WorkerError
from episodepipes.core.memory import CONSUMER, HEADER, SMALLEST, Memory, lease

_MOST_LEASED = 32  # shared tensors that a consumer may keep; further ones are copied out, which bounds /dev/shm
_leased: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()
_leasing = threading.Lock()


def pack_job(job: Any, known: dict[int, int], used: set[int]) -> bytes:
    """A job in which each object that is `known`, by id, is only a number. Those numbers are added to `used`."""
    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file)

    def persistent_id(value: Any) -> Any:
        if type(value) is list and value and all(type(s) is Segment and id(s.episode) in known for s in value):
            # As bytes, or this function would be called for each of their fields.
            rows = [(known[id(s.episode)], s.start, s.length, s.masked, s.source) for s in value]
            used.update(row[0] for row in rows)
            return pickle.dumps(rows)
        if (number := known.get(id(value))) is not None:
            used.add(number)
        return number

    pickler.persistent_id = persistent_id
    pickler.dump(job)
    return file.getvalue()


def unpack_job(packed: bytes, known: Sequence[Any] | Mapping[int, Any]) -> Any:
    return _JobUnpickler(packed, known).load()


class _JobUnpickler(pickle.Unpickler):
    def __init__(self, packed: bytes, known: Sequence[Any] | Mapping[int, Any]) -> None:
        super().__init__(io.BytesIO(packed))
        self._known = known

    def persistent_load(self, name: int | bytes) -> Any:
        if isinstance(name, int):
            return self._known[name]
        return [Segment(self._known[number], *rest) for number, *rest in pickle.loads(name)]


class Parcel(NamedTuple):
    """A worker's result, whose large arrays stay in its slabs."""

    pid: int
    pickled: bytes
    slabs_used: list[int]
    slabs_new: dict[int, torch.Tensor]
    size: int
    seconds: float
    """That its job took."""


class Sender:
    """A worker's side of returning results."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._announced = 0

    def pack(self, result: Any, seconds: float = 0.0) -> Parcel:
        file = io.BytesIO()
        pickler = _ResultPickler(file, self._memory)
        pickler.dump(result)
        for number in pickler.used:
            self._memory.slabs[number][CONSUMER] = 1
        new = dict(enumerate(self._memory.tensors[self._announced :], self._announced))
        self._announced += len(new)
        size = file.tell() + sum(len(self._memory.slabs[number]) for number in pickler.used)
        return Parcel(os.getpid(), file.getvalue(), list(pickler.used), new, size, seconds)


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, memory: Memory) -> None:
        super().__init__(file)
        self._memory = memory
        self.used: dict[int, Array] = {}  # holding the arrays keeps their slabs from being handed out again

    def persistent_id(self, value: Any) -> Any:
        """Tensors and large arrays, as bytes, into which the pickler does not look. Its own way is far slower."""
        if type(value) is np.ndarray:
            return self._placed(value, False) if value.nbytes >= SMALLEST and not value.dtype.hasobject else None
        if type(value) is not torch.Tensor or not value.is_cpu or value.requires_grad:
            return None
        try:
            array = value.numpy()
        except (TypeError, RuntimeError):  # a dtype or layout that NumPy lacks
            return None
        if array.nbytes >= SMALLEST:
            return self._placed(array, True)
        return pickle.dumps((bytearray(array.tobytes()), array.shape, array.dtype.str, 0, None, True))

    def _placed(self, array: Array, tensor: bool) -> bytes:
        address, starts = array.ctypes.data, self._memory.addresses
        for number, slab in enumerate(self._memory.slabs):
            if 0 <= (offset := address - starts[number]) < len(slab):
                self.used[number] = array
                dtype = array.dtype if array.dtype.names else array.dtype.str
                return pickle.dumps((number, array.shape, dtype, offset - HEADER, array.strides, tensor))
        copy = self._memory.empty(array.shape, array.dtype)
        copy[...] = array
        return self._placed(copy, tensor)


class Receiver:
    """The consumer's side. It must be given every parcel, in the order in which each worker sent them."""

    def __init__(self) -> None:
        self._slabs: dict[tuple[int, int], Array] = {}

    def unpack(self, parcel: Parcel) -> Any:
        self._slabs.update({(parcel.pid, number): slab.numpy() for number, slab in parcel.slabs_new.items()})
        leases = {number: lease(self._slabs[parcel.pid, number], CONSUMER) for number in parcel.slabs_used}
        with _leasing:
            crowded = len(_leased) >= _MOST_LEASED
            _leased.update({id(leased): leased for leased in leases.values()})
        return _ResultUnpickler(parcel.pickled, leases, crowded).load()


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, leases: dict[int, Array], copy: bool) -> None:
        super().__init__(io.BytesIO(pickled))
        self._leases = leases
        self._copy = copy

    def persistent_load(self, place: Any) -> Any:
        where, shape, dtype, offset, strides, tensor = pickle.loads(place)
        leased = isinstance(where, int)
        array: Array = np.ndarray(shape, dtype, self._leases[where] if leased else where, offset, strides)
        array = array.copy() if leased and self._copy else array
        return torch.from_numpy(array) if tensor else array


class Failure:
    """A worker's exception with its causes and traceback, all of which plain pickling drops."""

    def __init__(self, error: BaseException) -> None:
        self._trace = "".join(traceback.format_tb(error.__traceback__))
        self._chain: list[BaseException] = []
        cause: BaseException | None = error
        while cause is not None and len(self._chain) < 10:
            try:
                self._chain.append(pickle.loads(cloudpickle.dumps(cause)))
            except Exception:
                self._chain.append(WorkerError("".join(traceback.format_exception_only(cause)).strip()))
            cause = cause.__cause__

    def rebuilt(self) -> BaseException:
        chain, self._chain = self._chain, []  # or raising it would make a cycle, which keeps shared memory alive
        for error, cause in pairwise(chain):
            error.__cause__ = cause
        chain[0].add_note(f"In a worker process:\n{self._trace}")
        return chain[0]
