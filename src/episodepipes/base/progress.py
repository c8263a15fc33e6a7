"""Progress bars for work that is usually too quick to need one."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

from episodepipes.base.errors import printable

T = TypeVar("T")


def watched() -> bool:
    """Whether a person is likely to see the output: in a notebook or on a terminal."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class SlowProgress(AbstractContextManager["SlowProgress"]):
    """A bar that shows once its work has been waited for a while. Into a log it writes only now and then."""

    patience = 3.0  # seconds

    def __init__(self, title: str, total: int | None, unit: str) -> None:
        self._options = {"desc": printable(title), "total": total, "unit": unit, "unit_scale": unit == "B"}
        self._waited, self._done = 0.0, 0
        self._bar: Any = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def over(self, items: Iterable[T]) -> Iterator[T]:
        began = time.perf_counter()
        for item in items:
            yield item
            self._waited = time.perf_counter() - began
            self.advance(1)

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._waited >= self.patience:
            seconds = 0.1 if watched() else 30
            self._bar = tqdm(initial=self._done, mininterval=seconds, maxinterval=10 * seconds, **self._options)
        if self._done == self._options["total"]:
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
