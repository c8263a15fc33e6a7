"""What became of each file of a job."""

import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

from episodepipes.base.errors import DataWarning, Lines
from episodepipes.base.progress import watched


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

    def _counts_(self) -> str:
        return ", ".join(f"{len(getattr(self, name))} {name}" for name in ("written", "skipped", "busy", "failed"))

    def __str__(self) -> str:
        return Lines.of(self._counts_(), *(f"{file}: busy" for file in self.busy), *map(str, self.errors.values()))


def drain(items: Iterable[Any], total: int | None, progress: bool | None) -> Report:
    report = Report()
    progress = watched() if progress is None else progress
    with tqdm(total=total) if progress else nullcontext() as bar:  # even a disabled bar starts a thread
        for item in items:
            if isinstance(item, Outcome):
                getattr(report, item.status).append(item.file)
                if item.error is not None:
                    report.errors[item.file] = item.error
            if bar is not None:
                bar.set_postfix_str(report._counts_() if isinstance(item, Outcome) else "", refresh=False)
                bar.update()
    if report.busy or report.failed:
        warnings.warn(Lines(f"The job is not finished: {report}"), DataWarning, stacklevel=3)
    return report
