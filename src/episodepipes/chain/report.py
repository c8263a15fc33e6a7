"""What became of each file of a job."""

import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tqdm import tqdm

from episodepipes.base.errors import DataWarning, Lines
from episodepipes.base.progress import watched
from episodepipes.chain.filling import Fillable, Job, fill
from episodepipes.core.episode import Episode

Status = Literal["written", "skipped", "busy", "failed"]


class Outcome(NamedTuple):
    """What a stage that writes gives for each file."""

    status: Status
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

    def _add_(self, outcome: Outcome) -> None:
        getattr(self, outcome.status).append(outcome.file)
        if outcome.error is not None:
            self.errors[outcome.file] = outcome.error

    def _counts_(self) -> str:
        return ", ".join(f"{len(getattr(self, name))} {name}" for name in ("written", "skipped", "busy", "failed"))

    def __str__(self) -> str:
        return Lines.of(self._counts_(), *(f"{file}: busy" for file in self.busy), *map(str, self.errors.values()))


def drain(items: Iterable[Any], total: int | None, progress: bool | None) -> Report:
    report, jobs = Report(), []
    progress = watched() if progress is None else progress
    with tqdm(total=total) if progress else nullcontext() as bar:  # even a disabled bar starts a thread
        for item in items:
            if isinstance(item, Outcome):
                report._add_(item)
            elif isinstance(item, Episode):
                jobs += [Job(item.location, key, one) for key, one in item.columns.items() if isinstance(one, Fillable)]
            if bar is not None:
                bar.set_postfix_str(report._counts_() if isinstance(item, Outcome) else "", refresh=False)
                bar.update()
    for job, was_missing, error in fill(jobs, progress):
        status: Status = "failed" if error else "written" if was_missing else "skipped"
        report._add_(Outcome(status, f'{job.location}: "{job.key}"', error))
    if report.busy or report.failed:
        warnings.warn(Lines(f"The job is not finished: {report}"), DataWarning, stacklevel=3)
    return report
