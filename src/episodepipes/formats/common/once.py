"""Work that is put off until it is needed."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from episodepipes.extending import PerProcess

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
