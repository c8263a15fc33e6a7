"""Going through a pipe for its effects, as `run` does."""

import warnings
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from episodepipes.base.errors import DataWarning, Lines, quoted
from episodepipes.base.progress import watched
from episodepipes.chain.filling import Fillable, Job, fill
from episodepipes.chain.report import JobError, Outcome, Report
from episodepipes.core.episode import Episode

if TYPE_CHECKING:
    from episodepipes.chain.pipe import Pipe

_SHOWN = 10  # errors in a message


def drain(items: "Pipe[Any]", total: int | None, progress: bool | None) -> Report:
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
    for outcome in fill(jobs, progress):
        report._add_(outcome)
    _check_failures(report, {str(error) for error in items.skipped})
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
    error = JobError(Lines.of(f"The job is not finished: {report._counts_()}", *causes, cure))
    error.report = report
    raise error from report.errors.get(failed[0])
