"""How jobs get to a worker process, and results back, without their large parts being copied."""

import io
import itertools
import pickle
import traceback
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from episodepipes.base.errors import WorkerError
from episodepipes.base.memory import CONSUMER, HEADER, SMALLEST, leases, promise
from episodepipes.core.arrays import Array
from episodepipes.core.episode import Episode
from episodepipes.core.origins import NOTE
from episodepipes.core.table import EpisodeTable
from episodepipes.tensors.values import to_tensor, view_as_array
from episodepipes.tensors.workers import SlabPlace, WorkerMemory

_MOST_SENT, _MOST_SENT_BYTES = 4096, 256 * 2**20  # of the objects that one worker keeps
_MOST_LEASED = 32  # shared tensors that a consumer may keep; further ones are copied out, which bounds /dev/shm


Name = int | str
"""An object's number, or as "3 17" that of a table with an episode's place in it."""


class Known:
    """Objects that workers have, and that a job therefore only names."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects  # kept, so that no other takes one of their ids
        self._numbers = {id(value): number for number, value in enumerate(objects)}
        self._tables = [(number, value) for number, value in enumerate(objects) if type(value) is EpisodeTable]

    def name(self, value: Any) -> Name | None:
        if type(value) is Episode:
            for number, table in self._tables:
                if (place := table.find(value)) is not None:
                    return f"{number} {place}"
        return self._numbers.get(id(value))


def packed(value: Any, name: Callable[[Any], Name | None]) -> bytes:
    """Pickled, with a name in place of each object within it that has one."""
    pickler = cloudpickle.Pickler(file := io.BytesIO())
    pickler.persistent_id = lambda inner: None if inner is value else name(inner)
    pickler.dump(value)
    return file.getvalue()


def unpacked(data: bytes, objects: Mapping[int, Any]) -> Any:
    return _Unpickler(data, objects).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, objects: Mapping[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects

    def persistent_load(self, name: Name) -> Any:
        if isinstance(name, int):
            return self._objects[name]
        table, place = map(int, name.split())
        return self._objects[table][place]


class Order(NamedTuple):
    """A bundle of jobs, the objects that the worker needs for them and lacks, and those that it can then forget."""

    jobs: bytes
    new: dict[int, bytes]
    old: list[int]

    def unpacked(self, objects: dict[int, Any]) -> Any:
        for number, data in self.new.items():
            objects[number] = unpacked(data, objects)
        jobs = unpacked(self.jobs, objects)
        for number in self.old:
            del objects[number]
        return jobs


class Sent:
    """The episodes and tables that came up after a worker's start, as those of a stream do. Each is sent once."""

    def __init__(self, known: Known) -> None:
        self._known, self._numbers = known, itertools.count(len(known.objects))
        self._kept: OrderedDict[Any, tuple[int, int]] = OrderedDict()  # each one's number and size
        self._size = 0

    def order(self, jobs: list[Any]) -> Order:
        new: dict[Any, tuple[int, bytes]] = {}
        data, old = packed(jobs, partial(self._name, new)), []
        for value, (number, pickled) in new.items():
            self._kept[value] = number, len(pickled)
            self._size += len(pickled)
        while self._size > _MOST_SENT_BYTES or len(self._kept) > _MOST_SENT:
            number, size = self._kept.popitem(last=False)[1]
            self._size -= size
            old.append(number)
        return Order(data, dict(new.values()), old)

    def _name(self, new: dict[Any, tuple[int, bytes]], value: Any) -> Name | None:
        if (name := self._known.name(value)) is not None or type(value) not in (Episode, EpisodeTable):
            return name
        if value in self._kept:
            self._kept.move_to_end(value)
            return self._kept[value][0]
        if value not in new:
            new[value] = next(self._numbers), packed(value, partial(self._name, new))
        return new[value][0]


class Message(NamedTuple):
    """A worker's result, whose large arrays stay in its slabs."""

    pickled: bytes
    slabs_used: list[int]
    slabs_new: list[SlabPlace]
    regions_new: list[Any]
    """Tensors in shared memory."""
    size: int
    seconds: float
    """That its job took."""


class Sender:
    """A worker's side of returning results."""

    def __init__(self, memory: WorkerMemory) -> None:
        self._memory = memory
        self._slabs = self._regions = 0  # how many the consumer has been told of

    def pack(self, result: Any, seconds: float = 0.0) -> Message:
        file = io.BytesIO()
        pickler = _ResultPickler(file, self._memory)
        pickler.dump(result)
        for number in pickler.used:
            promise(self._memory.slabs[number], CONSUMER)
        slabs, regions = self._memory.places[self._slabs :], self._memory.regions[self._regions :]
        self._slabs, self._regions = len(self._memory.places), len(self._memory.regions)
        size = file.tell() + sum(len(self._memory.slabs[number]) for number in pickler.used)
        return Message(file.getvalue(), list(pickler.used), slabs, regions, size, seconds)


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, memory: WorkerMemory) -> None:
        super().__init__(file)
        self._memory = memory
        self.used: dict[int, Array] = {}  # holding the arrays keeps their slabs from being handed out again

    def persistent_id(self, value: Any) -> Any:
        """Tensors and large arrays, as bytes, into which the pickler does not look. Its own way is far slower."""
        if type(value) is np.ndarray:
            return self._placed(value, False) if value.nbytes >= SMALLEST and not value.dtype.hasobject else None
        if (array := view_as_array(value)) is None:
            return None
        note = getattr(value, NOTE, None)
        if array.nbytes >= SMALLEST:
            return self._placed(array, True, note)
        return pickle.dumps((bytearray(array.tobytes()), array.shape, array.dtype.str, 0, None, True, note))

    def _placed(self, array: Array, tensor: bool, note: object = None) -> bytes:
        address, starts = array.ctypes.data, self._memory.addresses
        for number, slab in enumerate(self._memory.slabs):
            if 0 <= (offset := address - starts[number]) < len(slab):
                self.used[number] = array
                dtype = array.dtype if array.dtype.names else array.dtype.str
                return pickle.dumps((number, array.shape, dtype, offset - HEADER, array.strides, tensor, note))
        copy = self._memory.empty(array.shape, array.dtype)
        copy[...] = array
        return self._placed(copy, tensor, note)


class Receiver:
    """The consumer's side, for one worker. It must `register` the messages in the order in which they were sent."""

    def __init__(self) -> None:
        self._regions: list[Array] = []
        self._slabs: list[Array] = []

    def register(self, messages: list[Message]) -> None:
        for message in messages:
            self._regions += [region.numpy() for region in message.regions_new]
            self._slabs += [self._regions[region][start:stop] for region, start, stop in message.slabs_new]

    def unpack(self, message: Message) -> Any:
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
        value = to_tensor(array) if tensor else array
        if note is not None:
            setattr(value, NOTE, note)
        return value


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
