"""Going through a pipe for its effects, as `run` does."""

import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from tqdm import tqdm

from episodepipes.base.errors import DataWarning, Lines
from episodepipes.base.progress import watched
from episodepipes.chain.filling import Fillable, Job, fill
from episodepipes.chain.report import Outcome, Report
from episodepipes.core.episode import Episode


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
    for outcome in fill(jobs, progress):
        report._add_(outcome)
    if report.busy or report.failed:
        warnings.warn(Lines(f"The job is not finished: {report}"), DataWarning, stacklevel=3)
    return report
