"""`episodepipes check`."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import DataError, DataWarning, MissingKeyError, PipeError, quoted
from episodepipes.base.progress import SlowProgress
from episodepipes.chain.bases import Executor
from episodepipes.cli.apart import each_apart
from episodepipes.cli.dataset import GivenDataset, advice
from episodepipes.cli.result import Result
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, keys_under
from episodepipes.formats.hdf5.format import Hdf5
from episodepipes.formats.known import Recognised
from episodepipes.formats.lmdb.format import Lmdb
from episodepipes.pipes.map import map
from episodepipes.pipes.open_dataset import open_recognised
from episodepipes.pipes.source import source
from episodepipes.reading.reader import StepReader, part_length
from episodepipes.storage.file import File

_MOST_SHOWN = 100


class Finding(NamedTuple):
    """One fault, and where it is."""

    kind: str
    location: str
    key: str | None
    step: int | None
    message: str


class _CheckedEpisode(NamedTuple):
    location: str
    steps: int
    keys: list[str]
    forms: dict[str, str]
    """Each key's layout in words, or "" if it cannot be read."""
    findings: list[Finding]


def check(dataset: GivenDataset, keys: list[str] | None, workers: int | None, executor: Executor) -> Result:
    """Read everything, and report damage, unequal lengths, differing shapes and NaNs. It changes nothing."""
    recognised = dataset.recognise(sys.maxsize, verify=True)
    reads: list[_CheckedEpisode] = []
    findings: list[Finding] = []
    if isinstance(recognised.format, Hdf5 | Lmdb):
        files = list(recognised.found.files)
        results = each_apart(lambda file: _check_files(recognised, [file], keys, 0, "threads"), files, workers)
        with SlowProgress("Checking", len(files), "file") as progress:
            for file, result in progress.over(results):
                message = f"{file}: is damaged, and its library crashes or hangs on it."
                more, unopened = result or ([], [Finding("crashes", file.url, None, None, message)])
                reads += more
                findings += unopened
    else:
        reads, findings = _check_files(recognised, None, keys, workers, executor)
    for key in keys or ():
        if reads and not any(keys_under(key, read.keys) for read in reads):
            raise MissingKeyError(f'{reads[0].location}: no key "{key}"; it has {quoted(reads[0].keys)}.')
    findings += [*(finding for read in reads for finding in read.findings), *_find_differences(reads)]
    steps = sum(read.steps for read in reads)
    lines = [finding.message for finding in findings[:_MOST_SHOWN]]
    if len(findings) > _MOST_SHOWN:
        lines.append(f"and {len(findings) - _MOST_SHOWN:,} more, which --json lists")
    lines += advice(" ".join(lines))
    lines += [f"{len(reads):,} episodes and {steps:,} steps read; findings: {len(findings):,}"]
    data = {"episodes": len(reads), "steps": steps, "findings": [finding._asdict() for finding in findings]}
    return Result(data, lines, 1 if findings else 0)


def _check_files(
    dataset: Recognised, files: list[File] | None, keys: list[str] | None, workers: int | None, executor: Executor
) -> tuple[list[_CheckedEpisode], list[Finding]]:
    """Check the episodes that open. With them come the findings of the files that do not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped ", DataWarning)
        try:
            _, pipe = open_recognised(dataset.narrow(files) if files else dataset)
            episodes, errors = list(pipe), pipe.skipped
        except DataError as error:
            episodes, errors = [], [error.__cause__ if files and isinstance(error.__cause__, DataError) else error]
    each = source(episodes) | map(partial(_check_episode, StepReader(), keys), workers=workers, executor=executor)
    with each, SlowProgress("Checking", len(episodes), "episode") as progress:
        reads = list(progress.over(each))
    return reads, [Finding("unopened", str(error).partition(": ")[0], None, None, str(error)) for error in errors]


def _check_episode(reader: StepReader, keys: list[str] | None, episode: Episode) -> _CheckedEpisode:
    read = _CheckedEpisode(episode.location, len(episode), [*episode, *episode.meta], {}, [])
    if not len(episode):
        read.findings.append(Finding("empty", episode.location, None, None, f"{episode.location}: has no steps."))
    with reader.episode():
        for key, column in episode._all_columns_.items():
            if keys is None or any(keys_under(name, [key]) for name in keys):
                read.forms[key] = ""
                read.findings.extend(_check_column(episode, key, column, read.forms))
    return read


def _check_column(episode: Episode, key: str, column: Column, forms: dict[str, str]) -> Iterator[Finding]:
    def make_finding(kind: str, step: int, text: str) -> Finding:
        where = f'{episode.location}: "{key}"' + (f", step {step}" if key in episode else "")
        return Finding(kind, episode.location, key, step if key in episode else None, f"{where}: {text}")

    done, unsound = 0, list[Any]()
    try:
        for first, steps in StepReader.parts(column, len(column)):
            if steps.dtype.kind in "fc":
                unsound += (first + np.flatnonzero(~np.isfinite(steps).reshape(len(steps), -1).all(1))).tolist()
            done = first + len(steps)
        if len(column):
            forms[key] = _describe_form(column) if key in episode else "not per step"
    except PipeError as error:
        named, _, cause = str(error).partition(": ")
        text = cause if episode.location.startswith(named) else str(error)
        yield make_finding("unreadable", _find_failing_step(column, done), text)
    if unsound:
        others = f", as are {len(unsound) - 1:,} more up to step {unsound[-1]}" if unsound[1:] else ""
        yield make_finding("not finite", unsound[0], f"NaN or infinite{others}.")


def _describe_form(column: Column) -> str:
    return "text or objects" if column.dtype.kind in "OSU" else str(column._layout_())


def _find_failing_step(column: Column, start: int) -> int:
    """Find the first step that cannot be read, by halving the part that failed."""
    try:
        stop = min(start + part_length(column), len(column))
    except PipeError:
        return start
    low, high = start, stop
    while low < high:
        try:
            column[low : (middle := (low + high) // 2) + 1]
            low = middle + 1
        except PipeError:
            high = middle
    return start if low == stop else low


def _find_differences(reads: list[_CheckedEpisode]) -> Iterator[Finding]:
    """Find the episodes in which a key is otherwise than in most."""
    for key in dict.fromkeys(key for read in reads for key in read.forms):
        forms = {read.location: form for read in reads if (form := read.forms.get(key, "missing"))}
        for usual, count in Counter(forms.values()).most_common(1):
            for location, form in forms.items():
                if form != usual:
                    message = f'{location}: "{key}" is {form}, but in {count:,} episodes it is {usual}.'
                    yield Finding("differs", location, key, None, message)
