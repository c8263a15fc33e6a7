"""Going through a pipe for its effects, as `run` does."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from tqdm import tqdm

from episodepipes.base.errors import DataError, DataWarning, Lines, quoted
from episodepipes.base.progress import watched
from episodepipes.chain.report import JobError, Outcome, Report, add_outcome, count_outcomes
from episodepipes.core.episode import Episode
from episodepipes.reading.filling import FillJob, fill
from episodepipes.reading.on_disk import OnDisk

_SHOWN = 10  # errors in a message


def drain(
    items: Iterator[Any], skipped: Callable[[], list[DataError]], total: int | None, progress: bool | None
) -> Report:
    report, jobs = Report(), []
    progress = watched() if progress is None else progress
    with tqdm(total=total) if progress else nullcontext() as bar:  # even a disabled bar starts a thread
        for item in items:
            if isinstance(item, Outcome):
                add_outcome(report, item)
            elif isinstance(item, Episode):
                jobs += [
                    FillJob(item.location, key, one) for key, one in item.columns.items() if isinstance(one, OnDisk)
                ]
            if bar is not None:
                bar.set_postfix_str(count_outcomes(report) if isinstance(item, Outcome) else "", refresh=False)
                bar.update()
    for filled in fill(jobs, progress):
        add_outcome(report, Outcome(filled.status, filled.name, filled.error))
    _check_failures(report, {str(error) for error in skipped()})
    if report.busy:
        message = f"{len(report.busy)} busy files are not finished, and are left to others: {quoted(report.busy, 5)}."
        warnings.warn(message, DataWarning, stacklevel=3)
    return report


def _check_failures(report: Report, allowed: set[str]) -> None:
    """Raise if a file failed whose error no `max_errors` let pass."""
    if not (failed := [file for file in report.failed if str(report.errors.get(file)) not in allowed]):
        return
    causes = [str(report.errors.get(file, file)) for file in failed[:_SHOWN]]
    cure = "This error's `report` lists them all. To allow some failures in locked(), pass it max_errors=."
    error = JobError(Lines.of(f"The job is not finished: {count_outcomes(report)}", *causes, cure))
    error.report = report
    raise error from report.errors.get(failed[0])
