"""Whether a process that was forked some time ago still does a job as this process would.

It does if the job needs only the library's code, data that cannot change, and stages whose attributes are as they were.
All else is foreign: a user's function may have side effects, hold a GPU or read anything, and an array may be written.
Objects are gone through by a pickler, which is quick and leaves out caches. Nothing that it writes is ever loaded.
"""

import io
import pickle
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from episodepipes.core.column import ArrayColumn
from episodepipes.core.encoded import EncodedColumn
from episodepipes.core.episode import Episode
from episodepipes.core.schema import Schema
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.runtime.job import Job
from episodepipes.storage.file import File
from episodepipes.tensors.values import view_as_array

_PLAIN_PACKAGES = {"datetime", "fractions", "numcodecs", "pathlib", "pyarrow", "re", "uuid"}  # of values, not of code
_PLAIN_TYPES = {"torch.device", "torch.dtype", "builtins.complex", "builtins.ellipsis", "builtins.object"}
_HOLDERS = (OrderedDict, defaultdict, deque, range, slice)


@dataclass
class Verdict:
    """What was found among some objects."""

    foreign: str | None = None
    """The first foreign thing, in words."""
    cacheable: bool = True
    """Whether what is decoded from them stays true. That of a user's `EncodedColumn` does, by its identity."""
    stages: dict[int, Any] = field(default_factory=dict)
    """The library's stages, by their ids."""

    def add(self, other: "Verdict") -> None:
        self.foreign, self.cacheable = self.foreign or other.foreign, self.cacheable and other.cacheable
        self.stages |= other.stages


class Audit:
    """The `verdict` on all jobs that were given to one set of processes."""

    def __init__(self) -> None:
        self.verdict = Verdict()
        self._attributes: dict[int, bytes] = {}  # of each stage, when it was first met
        self._arguments: dict[int, Any] = {}  # of jobs, which were looked at already
        self._last: list[Any] = []
        self._of_data: WeakKeyDictionary[Episode | EpisodeTable, Verdict] = WeakKeyDictionary()

    def restart(self) -> None:
        """Forget the jobs, but not what is known of their tables."""
        self.verdict, self._attributes, self._arguments, self._last = Verdict(), {}, {}, []

    def add(self, jobs: list[Any]) -> None:
        if not self.verdict.cacheable:
            return
        read, after = list[Any](), list[Any]()
        for job in jobs:
            chain = [job]
            while type(chain[-1]) is Job and type(chain[-1].item) is Job:
                chain.append(chain[-1].item)
            if type(first := chain[-1]) is not Job or first.merger is None:
                read.append(job)
            elif not self._repeats_last(chain):  # the first is `collate`'s, before which lies all that is cached
                read.append(first.item)
                after += map(self.list_new_parts, chain)
        if not read:
            return
        self.verdict.add(_Inspector(self).inspect(read))
        later = _Inspector(self).inspect(after)
        self.verdict.add(Verdict(later.foreign, True, later.stages))
        for number in self.verdict.stages.keys() - self._attributes.keys():
            self._attributes[number] = self._describe(self.verdict.stages[number])

    def _repeats_last(self, chain: list[Job]) -> bool:
        """Whether the same stages are applied to windows of the same table as before, as in most jobs."""
        if type(windows := chain[-1].item) is not Windows:
            return False
        last, self._last = (
            self._last,
            [windows.table, *(part for job in chain for part in (job.function, *job.arguments[:1]))],
        )
        return len(last) == len(self._last) and all(map(is_, last, self._last))

    def has_changed(self) -> bool:
        """Whether a stage has other attributes than when it was first met."""
        stages = self.verdict.stages
        if changed := any(self._describe(stages[number]) != then for number, then in list(self._attributes.items())):
            self._of_data.clear()  # a table may lead to that stage
        return changed

    def _describe(self, stage: Any) -> bytes:
        public = {name: value for name, value in vars(stage).items() if not name.startswith("_")}
        _Inspector(self, file := io.BytesIO()).inspect(public)
        return file.getvalue()

    def list_new_parts(self, job: Job) -> list[Any]:
        """A job's function and arguments, but for stages and dicts that earlier jobs had, which may be large."""
        new = [value for value in job.arguments if id(value) not in self._arguments]
        self._arguments |= {id(value): value for value in new if _is_stage(value) or type(value) is dict}
        return [job.function, *new]

    def judge(self, data: Episode | EpisodeTable) -> Verdict:
        if (verdict := self._of_data.get(data)) is None:
            self._of_data[data] = Verdict()  # in case it leads back to itself
            verdict = self._of_data[data] = _Inspector(self, root=data).inspect(data)
        return verdict


class _Spoilt(Exception):
    """Ends an inspection that has nothing more to find."""


class _Nowhere:
    def write(self, data: object) -> None:
        pass


class _Inspector(pickle.Pickler):
    """Goes through the objects of one value. The values of arrays are written only if there is a `file`."""

    def __init__(self, audit: Audit, file: io.BytesIO | None = None, root: object = None) -> None:
        super().__init__(file or _Nowhere())
        self._audit, self._describing, self._root, self._verdict = audit, file is not None, root, Verdict()
        self._ordinary: set[type] = {*_HOLDERS}  # classes whose objects are only gone through

    def inspect(self, value: Any) -> Verdict:
        try:
            self.dump(value)
        except Exception as error:
            self._verdict.add(Verdict(f"something that cannot be pickled ({error})", cacheable=False))
        return self._verdict

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._ordinary or value is tuple:
            return NotImplemented
        if (
            array := value if kind is np.ndarray or isinstance(value, np.generic) else view_as_array(value)
        ) is not None:
            contents = array.tolist() if array.dtype.hasobject else self._describing and array.tobytes()
            return _stand_in(array.shape, contents)
        if kind is MethodType:
            return _stand_in(value.__func__, value.__self__)
        if kind is FunctionType and _is_ours(value.__globals__.get("__name__", "")):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return _stand_in(value.__qualname__, value.__defaults__, value.__kwdefaults__, cells)
        if kind is BuiltinFunctionType and value.__name__ == "__getitem__":
            return _stand_in(value.__self__)
        if kind is MappingProxyType:
            return _stand_in(dict(value))
        if isinstance(value, type) and _is_plain_class(value):
            return NotImplemented if "<" not in value.__qualname__ else _stand_in(value.__qualname__)
        if _is_ours(kind.__module__):
            return self._look_into(value)
        if kind is partial and type(value.func) is not np.ufunc:  # whose arguments would be a user's arrays
            return NotImplemented
        if isinstance(value, np.dtype) or _is_plain_value(kind) or (kind is np.ufunc and value.__name__ in vars(np)):
            return _stand_in(self._describing and repr(value))
        named = value if hasattr(value, "__qualname__") else kind
        return self._note_foreign(f"your {named.__qualname__}", cacheable=isinstance(value, EncodedColumn))

    def _look_into(self, value: Any) -> Any:
        """How to go on with an object of one of the library's classes."""
        if isinstance(value, ArrayColumn) and not value._stable_:
            return self._note_foreign("an array in memory", cacheable=False)
        if isinstance(value, File | Schema):  # plain data, and most of a long list of episodes
            return _stand_in(id(value))
        if type(value) is Job:
            return _stand_in(value.item, self._audit.list_new_parts(value))
        # The episodes within a table are gone through together, since they have much in common.
        if value is not self._root and isinstance(
            value, EpisodeTable | Episode if self._root is None else EpisodeTable
        ):
            self._verdict.add(self._audit.judge(value))
            return _stand_in(id(value))
        if _is_stage(value):
            self._verdict.stages[id(value)] = value
        elif not isinstance(value, EpisodeTable | Episode):
            self._ordinary.add(type(value))
        return NotImplemented

    def _note_foreign(self, name: str, *, cacheable: bool) -> Any:
        self._verdict.add(Verdict(name, cacheable))
        if not cacheable:
            raise _Spoilt
        return _stand_in()


def _stand_in(*contents: Any) -> tuple[Any, ...]:
    """A reduction that only leads the pickler to the contents. They are its state, so they may lead back to it."""
    return tuple, (), contents


def _is_ours(module: str) -> bool:
    return module.startswith("episodepipes.")


def _is_stage(value: object) -> bool:
    return hasattr(type(value), "_open_")


def _is_plain_value(kind: type) -> bool:
    module = kind.__module__
    return module.partition(".")[0] in _PLAIN_PACKAGES or f"{module}.{kind.__name__}" in _PLAIN_TYPES


def _is_plain_class(kind: type) -> bool:
    module = kind.__module__
    return _is_ours(module) or module == "builtins" or kind in (*_HOLDERS, partial) or issubclass(kind, np.generic)
