"""`episodepipes check`."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from episodepipes.base.errors import DataError, DataWarning, MissingKeyError, quoted
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor
from episodepipes.cli.apart import each_apart
from episodepipes.cli.dataset import GivenDataset, advice
from episodepipes.cli.result import Result
from episodepipes.core.episode import Episode, keys_under
from episodepipes.formats.hdf5.format import Hdf5
from episodepipes.formats.known import Recognised
from episodepipes.formats.lmdb.format import Lmdb
from episodepipes.pipes.map import map
from episodepipes.pipes.open_dataset import open_recognised
from episodepipes.pipes.source import source
from episodepipes.quality.findings import Finding
from episodepipes.quality.judging import judge
from episodepipes.quality.reading import EpisodeReading, find_differences, read_episode
from episodepipes.reading.reader import StepReader
from episodepipes.storage.file import File

_MOST_SHOWN = 100


def check(
    dataset: GivenDataset, keys: list[str] | None, quality: bool, workers: int | None, executor: Executor
) -> Result:
    """Read everything, and report damage, unequal lengths, differing shapes and NaNs. It changes nothing."""
    recognised = dataset.recognise(sys.maxsize, verify=True)
    reads: list[EpisodeReading] = []
    findings: list[Finding] = []
    read_one = partial(read_episode, StepReader(), keys, quality)
    if isinstance(recognised.format, Hdf5 | Lmdb):
        files = list(recognised.found.files)
        results = each_apart(lambda file: _check_files(recognised, [file], read_one, 0, "threads"), files, workers)
        with SlowProgress("Checking", len(files), "file") as progress:
            for file, result in progress.over(results):
                message = f"{file}: is damaged, and its library crashes or hangs on it."
                more, unopened = result or ([], [Finding("crashes", file.url, None, None, message)])
                reads += more
                findings += unopened
    else:
        reads, findings = _check_files(recognised, None, read_one, workers, executor)
    for key in keys or ():
        if reads and not any(keys_under(key, read.keys) for read in reads):
            raise MissingKeyError(f'{reads[0].location}: no key "{key}"; it has {quoted(reads[0].keys)}.')
    report = judge(reads) if quality else None
    if report:
        findings += report.findings
    else:
        findings += [*(finding for read in reads for finding in read.findings), *find_differences(reads)]
    steps = sum(read.steps for read in reads)
    lines = [finding.message for finding in findings[:_MOST_SHOWN]]
    if len(findings) > _MOST_SHOWN:
        lines.append(f"and {len(findings) - _MOST_SHOWN:,} more, which --json lists")
    lines += advice(" ".join(lines))
    lines += report.summarize() if report else []
    lines += [f"{len(reads):,} episodes and {steps:,} steps read; findings: {len(findings):,}"]
    data: dict[str, Any] = {
        "episodes": len(reads),
        "steps": steps,
        "findings": [finding._asdict() for finding in findings],
    }
    if report:
        rows = [vars(row) | {"findings": [finding._asdict() for finding in row.findings]} for row in report]
        data |= {"episodes": rows, "lags": report.lags, "notes": report.notes}
    return Result(data, lines, 1 if findings else 0)


def _check_files(
    dataset: Recognised,
    files: list[File] | None,
    read_one: Callable[[Episode], EpisodeReading],
    workers: int | None,
    executor: Executor,
) -> tuple[list[EpisodeReading], list[Finding]]:
    """Check the episodes that open. With them come the findings of the files that do not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped ", DataWarning)
        try:
            _, pipe = open_recognised(dataset.narrow(files) if files else dataset)
            episodes, errors = list(pipe), pipe.skipped
        except DataError as error:
            episodes, errors = [], [error.__cause__ if files and isinstance(error.__cause__, DataError) else error]
    each = source(episodes) | map(read_one, workers=workers, executor=executor)
    with each, SlowProgress("Checking", len(episodes), "episode") as progress:
        reads = list(progress.over(each))
    return reads, [Finding("unopened", str(error).partition(": ")[0], None, None, str(error)) for error in errors]
