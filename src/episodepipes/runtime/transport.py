"""How results and errors get back from a worker process, without their large arrays being copied."""

import io
import pickle
import traceback
from itertools import pairwise
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from episodepipes.base.errors import WorkerError
from episodepipes.base.memory import CONSUMER, HEADER, SMALLEST, leases, promise
from episodepipes.core.arrays import Array
from episodepipes.core.origins import read_note, write_note
from episodepipes.runtime.regions import Region, SlabPlace, WorkerMemory
from episodepipes.tensors.values import to_tensor, view_as_array

_MOST_LEASED = 32  # shared tensors that a consumer may keep; further ones are copied out, which bounds /dev/shm


class PackedResult(NamedTuple):
    """A worker's result, whose large arrays stay in its slabs."""

    pickled: bytes
    slabs_used: list[int]
    slabs_new: list[SlabPlace]
    regions_new: list[Region]
    size: int
    seconds: float
    """The time that the job took."""


class Sender:
    """A worker's side of returning results."""

    def __init__(self, memory: WorkerMemory) -> None:
        self._memory = memory
        self._slabs = self._regions = 0  # how many the consumer has been told of

    def pack(self, result: Any, seconds: float = 0.0) -> PackedResult:
        file = io.BytesIO()
        pickler = _ResultPickler(file, self._memory)
        pickler.dump(result)
        for number in pickler.used:
            promise(self._memory.slabs[number], CONSUMER)
        slabs, regions = self._memory.places[self._slabs :], self._memory.regions[self._regions :]
        self._slabs, self._regions = len(self._memory.places), len(self._memory.regions)
        size = file.tell() + sum(len(self._memory.slabs[number]) for number in pickler.used)
        return PackedResult(file.getvalue(), list(pickler.used), slabs, regions, size, seconds)


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, memory: WorkerMemory) -> None:
        super().__init__(file)
        self._memory = memory
        self.used: dict[int, Array] = {}  # holding the arrays keeps their slabs from being handed out again

    def persistent_id(self, value: Any) -> Any:
        """Describe a tensor or an array in bytes, into which the pickler does not look. That is far quicker."""
        tensor = type(value) is not np.ndarray
        if (array := view_as_array(value) if tensor else value) is None or array.dtype.hasobject:
            return None
        note = read_note(value)
        if array.nbytes >= SMALLEST:
            return self._place_in_slab(array, tensor, note)
        if note is None and not tensor:
            return None
        return pickle.dumps((bytearray(array.tobytes()), array.shape, _name_dtype(array), 0, None, tensor, note))

    def _place_in_slab(self, array: Array, tensor: bool, note: object) -> bytes:
        address, starts = array.ctypes.data, self._memory.addresses
        for number, slab in enumerate(self._memory.slabs):
            if 0 <= (offset := address - starts[number]) < len(slab):
                self.used[number] = array
                dtype = _name_dtype(array)
                return pickle.dumps((number, array.shape, dtype, offset - HEADER, array.strides, tensor, note))
        copy = self._memory.empty(array.shape, array.dtype)
        copy[...] = array
        return self._place_in_slab(copy, tensor, note)


def _name_dtype(array: Array) -> object:
    """Text is quicker to pickle, and says all of NumPy's own plain types."""
    return array.dtype.str if array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1 else array.dtype


class Receiver:
    """The consumer's side, for one worker. It must `register` the messages in the order in which they were sent."""

    def __init__(self) -> None:
        self._regions: list[Array] = []
        self._slabs: list[Array] = []

    def register(self, messages: list[PackedResult]) -> None:
        for message in messages:
            self._regions += [region.array for region in message.regions_new]
            self._slabs += [self._regions[region][start:stop] for region, start, stop in message.slabs_new]

    def unpack(self, message: PackedResult) -> Any:
        ours = leases.get()
        ours.settle()
        crowded = ours.held[CONSUMER] >= _MOST_LEASED
        leased = {number: ours.take(self._slabs[number], CONSUMER) for number in message.slabs_used}
        return _ResultUnpickler(message.pickled, leased, crowded).load()


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, leases: dict[int, Array], copy: bool) -> None:
        super().__init__(io.BytesIO(pickled))
        self._leases = leases
        self._copy = copy

    def persistent_load(self, place: Any) -> Any:
        where, shape, dtype, offset, strides, tensor, note = pickle.loads(place)
        leased = isinstance(where, int)
        array: Array = np.ndarray(shape, dtype, self._leases[where] if leased else where, offset, strides)
        array = array.copy() if leased and self._copy else array
        return restore_entry(array, tensor, note)


def restore_entry(array: Array, tensor: bool, note: object) -> Any:
    """A tensor or an array that has travelled, with the note of its origin if it had one."""
    return write_note(to_tensor(array) if tensor else array, note)


class PackedError:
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

    def unpack(self) -> BaseException:
        """Give the error, with its causes and the worker's traceback. Ask only once."""
        chain, self._chain = self._chain, []  # or raising it would make a cycle, which keeps shared memory alive
        for error, cause in pairwise(chain):
            error.__cause__ = cause
        chain[0].add_note(f"In a worker process:\n{self._trace}")
        return chain[0]
