"""How jobs get to a worker process: with names in place of the large objects that it already has."""

import io
import itertools
import pickle
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable

_MOST_SENT, _MOST_SENT_BYTES = 4096, 256 * 2**20  # of the objects that one worker keeps
_NEVER_NAMED = {int, bool, float, type(None), type}  # most of a job's objects


ObjectName = int | str
"""An object's number, or as "3 17" that of a table with an episode's place in it."""


def number_in(name: ObjectName) -> int:
    """The number of the object that a name needs: its own, or its table's."""
    return name if isinstance(name, int) else int(name.partition(" ")[0])


def list_tables(objects: list[Any]) -> list[EpisodeTable]:
    return [value for value in objects if type(value) is EpisodeTable]


class KnownObjects:
    """Objects that workers have, and that a job therefore only names."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects  # kept, so that no other takes one of their ids
        self._numbers = {id(value): number for number, value in enumerate(objects)}
        self._tables = [(number, value) for number, value in enumerate(objects) if type(value) is EpisodeTable]

    def holds(self, objects: list[Any]) -> bool:
        """Whether all these are known. An empty dict need not be, as it costs nothing to send."""
        return all(id(value) in self._numbers or (type(value) is dict and not value) for value in objects)

    def name(self, value: Any) -> ObjectName | None:
        if type(value) is Episode:
            for number, table in self._tables:
                if (place := table.find(value)) is not None:
                    return f"{number} {place}"
        return self._numbers.get(id(value))


def pack_with_names(value: Any, name: Callable[[Any], ObjectName | None]) -> bytes:
    """Pickle a value, with a name in place of each object within it that has one."""
    pickler = cloudpickle.Pickler(file := io.BytesIO())
    pickler.persistent_id = lambda inner: None if type(inner) in _NEVER_NAMED or inner is value else name(inner)
    pickler.dump(value)
    return file.getvalue()


def unpack_with_names(data: bytes, objects: Mapping[int, Any]) -> Any:
    return _NameUnpickler(data, objects).load()


class _NameUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, objects: Mapping[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects

    def persistent_load(self, name: ObjectName) -> Any:
        if isinstance(name, int):
            return self._objects[name]
        table, place = map(int, name.split())
        return self._objects[table][place]


class WorkOrder(NamedTuple):
    """A bundle of jobs, the objects that the worker needs for them and lacks, and those that it can then forget."""

    jobs: bytes
    new: dict[int, bytes]
    old: list[int]

    def unpack(self, objects: dict[int, Any]) -> Any:
        for number, data in self.new.items():
            objects[number] = unpack_with_names(data, objects)
        jobs = unpack_with_names(self.jobs, objects)
        for number in self.old:
            del objects[number]
        return jobs


class _KeptObject(NamedTuple):
    number: int
    size: int


class SentObjects:
    """The episodes and tables that came up after a worker's start, as those of a stream do.

    Each is sent once, and the worker forgets it when this process has.
    """

    def __init__(self, known: KnownObjects) -> None:
        self._known, self._numbers = known, itertools.count(len(known.objects))
        self._kept: OrderedDict[weakref.ref[Any], _KeptObject] = OrderedDict()
        self._dead: deque[weakref.ref[Any]] = deque()
        self._size = 0

    def order(self, jobs: list[Any]) -> WorkOrder:
        new: dict[Any, tuple[int, bytes]] = {}
        data, old = pack_with_names(jobs, partial(self._name, new)), []
        for value, (number, pickled) in new.items():
            self._kept[weakref.ref(value, self._dead.append)] = _KeptObject(number, len(pickled))
            self._size += len(pickled)
        while self._dead or self._size > _MOST_SENT_BYTES or len(self._kept) > _MOST_SENT:
            if gone := self._kept.pop(self._dead.popleft() if self._dead else next(iter(self._kept)), None):
                self._size -= gone.size
                old.append(gone.number)
        return WorkOrder(data, dict(new.values()), old)

    def _name(self, new: dict[Any, tuple[int, bytes]], value: Any) -> ObjectName | None:
        if (name := self._known.name(value)) is not None or type(value) not in (Episode, EpisodeTable):
            return name
        if (reference := weakref.ref(value)) in self._kept:
            self._kept.move_to_end(reference)
            return self._kept[reference].number
        if value not in new:
            new[value] = next(self._numbers), pack_with_names(value, partial(self._name, new))
        number, _ = new[value]
        return number
