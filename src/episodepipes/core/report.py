"""What became of each file of a job."""

import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from tqdm import tqdm

from episodepipes.core.errors import DataWarning, Lines, printable

T = TypeVar("T")


class Outcome(NamedTuple):
    """What a stage that writes gives for each file."""

    status: Literal["written", "skipped", "busy", "failed"]
    file: str
    error: Exception | None = None


@dataclass
class Report:
    """The files that a job wrote, found finished, found locked, or failed on, and the error of each that failed."""

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    busy: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    errors: dict[str, Exception] = field(default_factory=dict)

    def _counts(self) -> str:
        return ", ".join(f"{len(getattr(self, name))} {name}" for name in ("written", "skipped", "busy", "failed"))

    def __str__(self) -> str:
        return Lines.of(self._counts(), *(f"{file}: busy" for file in self.busy), *map(str, self.errors.values()))


def drain(items: Iterable[Any], total: int | None, progress: bool | None) -> Report:
    report = Report()
    progress = _watched() if progress is None else progress
    with tqdm(total=total) if progress else nullcontext() as bar:  # even a disabled bar starts a thread
        for item in items:
            if isinstance(item, Outcome):
                getattr(report, item.status).append(item.file)
                if item.error is not None:
                    report.errors[item.file] = item.error
            if bar is not None:
                bar.set_postfix_str(report._counts() if isinstance(item, Outcome) else "", refresh=False)
                bar.update()
    if report.busy or report.failed:
        warnings.warn(Lines(f"The job is not finished: {report}"), DataWarning, stacklevel=3)
    return report


def _watched() -> bool:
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
            seconds = 0.1 if _watched() else 30
            self._bar = tqdm(initial=self._done, mininterval=seconds, maxinterval=10 * seconds, **self._options)
        if self._done == self._options["total"]:
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
