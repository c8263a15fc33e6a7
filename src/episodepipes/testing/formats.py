"""Holding a format to what the library relies on."""

import os
import pickle
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import cloudpickle
import numpy as np

from episodepipes.base.errors import DataError, lists_of_names, quoted
from episodepipes.core.episode import Episode
from episodepipes.pipes.batch import batch
from episodepipes.pipes.collate import collate
from episodepipes.pipes.list_files import list_files
from episodepipes.pipes.open_dataset import open_dataset
from episodepipes.pipes.segment import segment
from episodepipes.pipes.shuffle import shuffle
from episodepipes.reading.format import Format
from episodepipes.storage.file import Location
from episodepipes.testing.checks import Broken, hold_to, nothing_left_open
from episodepipes.testing.columns import check_column
from episodepipes.testing.snapshots import snapshot

_MOST_CUT = 6  # files that are cut short, one at a time


def check_format(
    format: Format,
    location: Location,
    expected: Sequence[Mapping[str, Any]] | None = None,
    *,
    others: Sequence[Location] = (),
    skip: Collection[str] = (),
) -> None:
    """Raise an `AssertionError` that names each part of the contract that a format breaks on a small local dataset.

    It works on copies of the folder or file at `location`. `skip` names checks to leave out.

    - "open": it opens the dataset, to episodes of the lengths that it lists. Otherwise nothing else is checked.
    - "recognise": it takes no stray file, such as a README or a half-downloaded copy, and none in the folders `others`.
    - "ids": they are distinct, and the same wherever the dataset lies.
    - "lengths": every column of every episode can be read to the episode's end.
    - "values": the episodes have the `expected` arrays, if those are given.
    - "columns": those of the first and the last episode pass `check_column`.
    - "workers": batches are the same inline, on threads and on processes.
    - "pickle": a copy of the format, or of its episodes, gives the same.
    - "writes": reading changes nothing beside the data.
    - "leaks": reading leaves no thread or file open.
    - "truncation": a file that is cut short gives a `DataError`, or the right data.

    >>> import numpy as np, episodepipes as ep
    >>> class Rewards(ep.Format):
    ...     suffixes = (".txt",)
    ...     def open(self, file):
    ...         with file.open() as stream:
    ...             return ep.Episode.from_arrays({"reward": np.array(stream.read().split(), float)})
    >>> _ = (folder / "run.txt").write_text("0 1 0")
    >>> check_format(Rewards(), folder, [{"reward": [0, 1, 0]}])
    Traceback (most recent call last):
    AssertionError: The format breaks its contract:
      truncation: with run.txt cut to 4 of its 5 bytes, it gives other episodes and no DataError
    """
    lists_of_names(skip=skip)
    if not isinstance(format, Format):
        raise TypeError(f"check_format takes an instance of a Format, not {format!r}.")
    if unknown := [name for name in skip if name not in _CHECKS]:
        raise ValueError(f"skip names {quoted(unknown)}, but the checks are {quoted(_CHECKS)}.")
    if not os.path.exists(location):
        raise ValueError(f"check_format needs a local folder or file, and {os.fspath(location)!r} is none.")
    with TemporaryDirectory() as scratch:
        trial = _FormatTrial(format, Path(location).resolve(), expected, others, scratch)
        for checks in ({"open": _check_open}, {name: check for name, check in _CHECKS.items() if name not in skip}):
            hold_to(checks, trial, "The format breaks its contract:")


class _FormatTrial:
    def __init__(
        self,
        format: Format,
        original: Path,
        expected: Sequence[Mapping[str, Any]] | None,
        others: Sequence[Location],
        scratch: str,
    ) -> None:
        self.format, self.original, self.expected, self.others = format, original, expected, others
        self.scratch = scratch
        self.dataset = self.copy_dataset()
        self.episodes: list[Episode] = []

    def copy_dataset(self) -> Path:
        """Copy the dataset under its own name to a new place, of which no cache knows anything."""
        copy = Path(mkdtemp(dir=self.scratch), self.original.name)
        if self.original.is_dir():
            return shutil.copytree(self.original, copy, copy_function=shutil.copyfile)
        return shutil.copyfile(self.original, copy)

    def open_episodes(self, dataset: Path) -> list[Episode]:
        with open_dataset(dataset, layout=self.format) as pipe:
            return list(pipe)


def _check_open(trial: _FormatTrial) -> None:
    trial.episodes = trial.open_episodes(trial.dataset)
    if not sum(map(len, trial.episodes)):
        raise Broken("it finds no steps, so nothing else can be checked")


def _check_recognise(trial: _FormatTrial) -> None:
    files = list(list_files(trial.dataset))
    recognised = list(trial.format.recognise(files))
    if len(set(recognised)) < len(recognised):
        raise Broken("it gives a file twice")
    strays = Path(mkdtemp(dir=trial.scratch))
    for name in ("README", "notes.unknown", f"{recognised[0].name}.partial"):
        (strays / name).write_text("This is no part of the dataset.")
    for folder in (strays, *trial.others):
        if taken := trial.format.recognise(list(list_files(folder))):
            raise Broken(f"it takes {quoted(file.id for file in taken)} for its own")


def _check_ids(trial: _FormatTrial) -> None:
    ids = [episode.id for episode in trial.episodes]
    if repeated := [id for place, id in enumerate(ids) if id in ids[:place]]:
        raise Broken(f'several episodes have the id "{repeated[0]}"')
    elsewhere = [episode.id for episode in trial.open_episodes(trial.copy_dataset())]
    if elsewhere != ids:
        raise Broken(f"they are {quoted(ids, 3)}, but for a copy in another folder {quoted(elsewhere, 3)}")


def _check_lengths(trial: _FormatTrial) -> None:
    for episode in trial.episodes:
        for key, column in episode.columns.items():
            if (rows := len(column[:])) - len(episode) not in (0, 1):
                raise Broken(f'"{episode.id}" is said to have {len(episode)} steps, and "{key}" gives {rows}')


def _check_values(trial: _FormatTrial) -> None:
    if trial.expected is None:
        return
    if len(trial.episodes) != len(trial.expected):
        raise Broken(f"it gives {len(trial.episodes)} episodes, where {len(trial.expected)} are expected")
    for episode, arrays in zip(trial.episodes, trial.expected, strict=True):
        for key, values in arrays.items():
            try:
                np.testing.assert_array_equal(episode[key][:], values)
            except AssertionError as error:
                raise Broken(f'"{key}" of "{episode.id}" is not as expected') from error


def _check_columns(trial: _FormatTrial) -> None:
    for episode in [trial.episodes[0], *trial.episodes[1:][-1:]]:
        for key, column in episode.columns.items():
            if not len(column):
                continue
            try:
                check_column(column)
            except AssertionError as error:
                findings = "; ".join(line.strip() for line in str(error).splitlines()[1:])
                raise Broken(f'"{key}" of "{episode.id}" fails check_column ({findings})') from error


def _check_workers(trial: _FormatTrial) -> None:
    fields = {f"key {key}": key for key in _list_batchable(trial.episodes)}  # a key may be named as the batch's own
    if not fields:
        return

    def make_batches(**workers: Any) -> list[Any]:
        steps = open_dataset(trial.dataset, layout=trial.format) | segment(None) | shuffle()
        with steps | batch(len(steps) // 3 + 1) | collate(fields, **workers) as pipe:
            return list(map(snapshot, pipe))

    inline = make_batches(workers=0)
    for executor in ("threads", "processes"):
        if make_batches(workers=2, executor=executor) != inline:
            raise Broken(f"batches on {executor} differ from those made inline")


def _list_batchable(episodes: Sequence[Episode]) -> list[str]:
    """List the keys of numbers that all episodes have in one shape and dtype."""
    forms = [
        {(key, column.step_shape, column.dtype) for key, column in episode.columns.items()}
        for episode in episodes
        if len(episode)
    ]
    return sorted(key for key, _, dtype in set.intersection(*forms) if dtype.kind in "biufc")


def _check_pickle(trial: _FormatTrial) -> None:
    sound = snapshot(trial.episodes)
    if snapshot(pickle.loads(cloudpickle.dumps(trial.episodes))) != sound:
        raise Broken("copies of its episodes have other values")
    with open_dataset(trial.dataset, layout=pickle.loads(cloudpickle.dumps(trial.format))) as pipe:
        if snapshot(list(pipe)) != sound:
            raise Broken("a copy of it gives other episodes")


def _check_writes(trial: _FormatTrial) -> None:
    dataset = trial.copy_dataset()

    def stamp_files() -> set[tuple[Path, int, int]]:
        files = (path for path in dataset.parent.rglob("*") if path.is_file())
        return {(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files}

    before = stamp_files()
    snapshot(trial.open_episodes(dataset))
    if changed := {path.name for path, _, _ in before ^ stamp_files()}:
        raise Broken(f"reading wrote or removed {quoted(sorted(changed))}")


def _check_leaks(trial: _FormatTrial) -> None:
    dataset = trial.copy_dataset()
    with nothing_left_open("reading"):
        episodes = trial.open_episodes(dataset)  # kept, or a handle that a column holds would be closed with it
        snapshot(episodes)


def _check_truncation(trial: _FormatTrial) -> None:
    sound = snapshot(trial.episodes)
    for path in _choose_files_to_cut(trial.dataset):
        whole, within = path.stat().st_size, path.relative_to(trial.dataset.parent)
        for size in dict.fromkeys([whole - 1, whole // 2, 0]):
            dataset = trial.copy_dataset()
            os.truncate(dataset.parent / within, size)
            damage = f"with {path.name} cut to {size:,} of its {whole:,} bytes"
            try:
                episodes = trial.open_episodes(dataset)
            except DataError:
                continue
            except Exception as error:
                raise Broken(f"{damage}, it raises {error!r} and no DataError") from error
            try:
                found = snapshot(episodes)
            except Exception:  # whatever a column raises reaches a batch's reader as a DataError
                continue
            if found != sound:
                raise Broken(f"{damage}, it gives other episodes and no DataError")


def _choose_files_to_cut(dataset: Path) -> list[Path]:
    """Choose the largest file with each suffix."""
    files = [path for path in dataset.parent.rglob("*") if path.is_file() and path.stat().st_size]
    largest: dict[str, Path] = {}
    for path in sorted(files, key=lambda path: (-path.stat().st_size, path)):
        largest.setdefault(path.suffix, path)
    return list(largest.values())[:_MOST_CUT]


_CHECKS = {
    "recognise": _check_recognise,
    "ids": _check_ids,
    "lengths": _check_lengths,
    "values": _check_values,
    "columns": _check_columns,
    "workers": _check_workers,
    "pickle": _check_pickle,
    "writes": _check_writes,
    "leaks": _check_leaks,
    "truncation": _check_truncation,
}
