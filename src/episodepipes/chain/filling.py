"""Filling the disk cache ahead of training, as `run` does."""

import os
import shutil
import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from statistics import fmean
from typing import NamedTuple

from tqdm import tqdm

from episodepipes.base.errors import DataError, StorageError
from episodepipes.chain.report import Outcome
from episodepipes.core.column import Column
from episodepipes.storage.disk_cache import BYTES, FOLDER, disk_cache
from episodepipes.tensors.ranks import cpu_share

_STRETCH = 16  # pieces that one thread decodes without a seek
_PROBES = 8  # columns of each key that are tried with the codec


class Fillable(Column):
    """A column that keeps its steps in the disk cache, in pieces."""

    @abstractmethod
    def _all_pieces_(self) -> list[range]: ...

    @abstractmethod
    def _has_(self, piece: range) -> bool: ...

    @abstractmethod
    def _stored_share_(self) -> float:
        """A guess at its bytes on disk over those in memory."""

    @abstractmethod
    def _fill_piece_(self, piece: range, *, wait: bool) -> bool:
        """False if it is still missing, since another is at it. With `wait`, that one is stuck."""


class FillJob(NamedTuple):
    location: str
    key: str
    column: Fillable


class _Stretch(NamedTuple):
    job: FillJob
    pieces: list[range]


def fill(jobs: list[FillJob], progress: bool) -> Iterator[Outcome]:
    """What became of each job."""
    errors: dict[int, DataError] = {}
    busy: set[int] = set()
    missing = [_unless_damaged(job, errors, partial(_missing, job.column)) or [] for job in jobs]
    if stretches := [
        _Stretch(job, pieces[first : first + _STRETCH])
        for job, pieces in zip(jobs, missing, strict=True)
        for first in range(0, len(pieces), _STRETCH)
    ]:
        sound = [job for job in jobs if id(job) not in errors]
        busy = {id(left.job) for left in _fill(stretches, _checked_sizes(sound, stretches), errors, progress)}
    for job, pieces in zip(jobs, missing, strict=True):
        name = f'{job.location}: "{job.key}"'
        if id(job) in errors:
            yield Outcome("failed", name, errors[id(job)])
        elif id(job) in busy:
            yield Outcome("busy", name)
        else:
            yield Outcome("written" if pieces else "skipped", name)


def _missing(column: Fillable) -> list[range]:
    return [piece for piece in column._all_pieces_() if not column._has_(piece)]


def _unless_damaged(job: FillJob, errors: dict[int, DataError], work: Callable[[], list[range]]) -> list[range] | None:
    try:
        return work()
    except DataError as error:
        errors.setdefault(id(job), error)
        return None


def _checked_sizes(jobs: list[FillJob], stretches: list[_Stretch]) -> float:
    """About how many bytes all will take. Raises if the cache or its disk has no room for that."""
    columns: dict[str, list[Fillable]] = defaultdict(list)
    for job in jobs:
        if job.column._all_pieces_():
            columns[job.key].append(job.column)
    shares = {key: _share(some) for key, some in columns.items()}
    total = sum(shares[key] * len(one) * one._layout_().nbytes for key, some in columns.items() for one in some)
    more = sum(shares[job.key] * sum(map(len, pieces)) * job.column._layout_().nbytes for job, pieces in stretches)
    disk, cures = disk_cache(), 'or make the data smaller with conform() and cache(codec="jpeg")'
    if total > disk.capacity:
        message = f"The cache would take about {_size(total)}, and its bound is {_size(disk.capacity)}."
        raise StorageError(f"{message} Raise {BYTES}, {cures}.")
    with disk.required():
        os.makedirs(disk.folder, exist_ok=True)
        free = shutil.disk_usage(disk.folder).free
    if more > free:
        message = f"The cache would take about {_size(more)} more, and {disk.folder} has {_size(free)} free."
        raise StorageError(f"{message} Set {FOLDER}, {cures}.")
    return total


def _share(columns: list[Fillable]) -> float:
    shares = []
    for column in columns[:: -(-len(columns) // _PROBES)]:
        with suppress(DataError):  # filling it reports that
            shares.append(column._stored_share_())
    return fmean(shares or [1.0])


def _size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def _fill(stretches: list[_Stretch], size: float, errors: dict[int, DataError], progress: bool) -> list[_Stretch]:
    """First all that no other process is at, and then the rest, with waiting. Gives what is left to a stuck one."""
    total, stopping = sum(len(piece) for stretch in stretches for piece in stretch.pieces), threading.Event()
    title = f"Caching about {_size(size)}"
    with tqdm(desc=title, total=total, unit="step") if progress else nullcontext() as bar:

        def filled(stretch: _Stretch, wait: bool) -> list[range]:
            """Gives the pieces that are left."""
            left: list[range] = []
            for done, piece in enumerate(stretch.pieces):
                if stopping.is_set() or (left and not wait):  # whoever is at one piece will do those after it
                    return left + stretch.pieces[done:]
                if not stretch.job.column._fill_piece_(piece, wait=wait):
                    left.append(piece)
                elif bar is not None:
                    with bar.get_lock():
                        bar.update(len(piece))
            return left

        def attempt(wait: bool, stretch: _Stretch) -> _Stretch:
            return _Stretch(stretch.job, _unless_damaged(stretch.job, errors, partial(filled, stretch, wait)) or [])

        with ThreadPoolExecutor(cpu_share()) as threads:
            try:
                for wait in (False, True):
                    stretches = [left for left in threads.map(partial(attempt, wait), stretches) if left.pieces]
            finally:
                stopping.set()
    return stretches
