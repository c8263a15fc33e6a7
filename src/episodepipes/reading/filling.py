"""Filling the disk cache ahead of training, as `run` does."""

import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

from tqdm import tqdm

from episodepipes.base.errors import DataError, StorageError
from episodepipes.reading.on_disk import OnDisk
from episodepipes.storage.disk_cache import BYTES, FOLDER, disk_cache
from episodepipes.tensors.ranks import cpu_share

_STRETCH = 16  # pieces that one thread decodes without a seek
_PROBES = 8  # columns of each key that are tried with the codec


class FillJob(NamedTuple):
    """One key of one episode."""

    location: str
    key: str
    column: OnDisk


class FillResult(NamedTuple):
    """What became of a job."""

    status: Literal["written", "skipped", "busy", "failed"]
    name: str
    error: DataError | None = None


class _FillStretch(NamedTuple):
    job: FillJob
    pieces: list[range]


def fill(jobs: list[FillJob], progress: bool) -> Iterator[FillResult]:
    """Store the pieces that the jobs' columns lack, and say what became of each job."""
    errors: dict[int, DataError] = {}
    busy: set[int] = set()
    missing = [_unless_damaged(job, errors, partial(_find_missing, job.column)) or [] for job in jobs]
    if stretches := [
        _FillStretch(job, pieces[first : first + _STRETCH])
        for job, pieces in zip(jobs, missing, strict=True)
        for first in range(0, len(pieces), _STRETCH)
    ]:
        sound = [job for job in jobs if id(job) not in errors]
        busy = {id(left.job) for left in _store_all(stretches, _check_room(sound, stretches), errors, progress)}
    for job, pieces in zip(jobs, missing, strict=True):
        name = f'{job.location}: "{job.key}"'
        if id(job) in errors:
            yield FillResult("failed", name, errors[id(job)])
        elif id(job) in busy:
            yield FillResult("busy", name)
        else:
            yield FillResult("written" if pieces else "skipped", name)


def _find_missing(column: OnDisk) -> list[range]:
    return [piece for piece in column.pieces() if not column.has(piece)]


def _unless_damaged(job: FillJob, errors: dict[int, DataError], work: Callable[[], list[range]]) -> list[range] | None:
    try:
        return work()
    except DataError as error:
        errors.setdefault(id(job), error)
        return None


def _check_room(jobs: list[FillJob], stretches: list[_FillStretch]) -> float:
    """About how many bytes all will take. Raises if the cache or its disk has no room for that."""
    columns: dict[str, list[OnDisk]] = defaultdict(list)
    for job in jobs:
        if job.column.pieces():
            columns[job.key].append(job.column)
    shares = {key: _guess_share(some) for key, some in columns.items()}
    total = sum(shares[key] * len(one) * one._layout_().nbytes for key, some in columns.items() for one in some)
    more = sum(shares[job.key] * sum(map(len, pieces)) * job.column._layout_().nbytes for job, pieces in stretches)
    disk, cures = disk_cache(), 'or make the data smaller with conform() and cache(codec="jpeg")'
    if total > disk.capacity:
        message = f"The cache would take about {_format_size(total)}, and its bound is {_format_size(disk.capacity)}."
        raise StorageError(f"{message} Raise {BYTES}, {cures}.")
    with disk.required():
        os.makedirs(disk.folder, exist_ok=True)
        free = shutil.disk_usage(disk.folder).free
    if more > free:
        message = (
            f"The cache would take about {_format_size(more)} more, and {disk.folder} has {_format_size(free)} free."
        )
        raise StorageError(f"{message} Set {FOLDER}, {cures}.")
    return total


def _guess_share(columns: list[OnDisk]) -> float:
    shares = []
    for column in columns[:: -(-len(columns) // _PROBES)]:
        with suppress(DataError):  # filling it reports that
            shares.append(column.guess_share())
    return fmean(shares or [1.0])


def _format_size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def _store_all(
    stretches: list[_FillStretch], size: float, errors: dict[int, DataError], progress: bool
) -> list[_FillStretch]:
    """Store first what no other process is at, and then the rest, with waiting. Gives what is left to a stuck one."""
    total, stopping = sum(len(piece) for stretch in stretches for piece in stretch.pieces), threading.Event()
    title = f"Caching about {_format_size(size)}"
    with tqdm(desc=title, total=total, unit="step") if progress else nullcontext() as bar:

        def store_stretch(stretch: _FillStretch, wait: bool) -> list[range]:
            """Store a stretch's pieces, and give those that are left."""
            left: list[range] = []
            for done, piece in enumerate(stretch.pieces):
                if stopping.is_set() or (left and not wait):  # whoever is at one piece will do those after it
                    return left + stretch.pieces[done:]
                if not stretch.job.column.store(piece, wait=wait):
                    left.append(piece)
                elif bar is not None:
                    with bar.get_lock():
                        bar.update(len(piece))
            return left

        def attempt(wait: bool, stretch: _FillStretch) -> _FillStretch:
            return _FillStretch(
                stretch.job, _unless_damaged(stretch.job, errors, partial(store_stretch, stretch, wait)) or []
            )

        with ThreadPoolExecutor(cpu_share()) as threads:
            try:
                for wait in (False, True):
                    stretches = [left for left in threads.map(partial(attempt, wait), stretches) if left.pieces]
            finally:
                stopping.set()
    return stretches
