"""Files that are opened only when a step of them is wanted, as metadata gives the lengths."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from episodepipes.core.arrays import Array, Ints, Layout
from episodepipes.core.column import Column, Needs
from episodepipes.core.errors import DataError
from episodepipes.core.per_process import PerProcess
from episodepipes.storage.fetcher import fetch_later
from episodepipes.storage.file import File

T = TypeVar("T")


class Lazy(Generic[T]):
    """`make()`, called once however many threads ask. It is not pickled along."""

    __slots__ = "_lock", "_make", "value"

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._lock = make, PerProcess(threading.Lock)
        self.value: T | None = None

    def __call__(self) -> T:
        if self.value is None:
            with self._lock.get():
                if self.value is None:
                    self.value = self._make()
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (self._make,)


class LazyColumn(Column):
    """The column that `make(name)` gives on first use, from `file`."""

    def __init__(self, file: File, name: str, length: int, make: Callable[[str], Column], part: object) -> None:
        self._file, self._name, self._length_, self._make = file, name, length, make
        self._key_ = file._stamp, name, part, length
        self._made: Column | None = None

    def _column(self) -> Column:
        if self._made is None:
            self._made = self._make(self._name)
        return self._made

    def _layout_(self) -> Layout:
        return self._column()._layout_()

    def _needs_(self, start: int, stop: int) -> Needs:
        if not self._file._distant:
            return [], True
        if self._made is not None:
            return self._made._needs_(start, stop)
        fetch_later(lambda: self._column()._needs_(start, stop)[0], (self._key_, start, stop))
        return [], False

    def read(self, steps: Ints, out: Array) -> None:
        self._column().read(steps, out)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None}


class Absent(Column):
    """A key that is declared and has no data, which is an error only for whoever wants it."""

    def __init__(self, length: int, message: str) -> None:
        self._length_, self.message = length, message

    def _layout_(self) -> Layout:
        raise DataError(self.message)

    def read(self, steps: Ints, out: Array) -> None:
        raise DataError(self.message)
