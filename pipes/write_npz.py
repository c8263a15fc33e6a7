"""Episodes to npz files."""

import os
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from episodepipes.core.arrays import Array
from episodepipes.core.bases import Context, Executor, Map
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.errors import DataError, StorageError
from episodepipes.core.link import Traits
from episodepipes.core.report import Outcome
from episodepipes.core.stage import Stage
from episodepipes.formats import npz, zips
from episodepipes.formats.npz_writer import NpzWriter
from episodepipes.pipes.filter import Sieve, Skip
from episodepipes.storage.atomic import clear_draft, replacing, write_errors
from episodepipes.storage.blocks import BlockColumn, scratch_reading
from episodepipes.storage.file import Location, local_file, resolve


@dataclass(eq=False)
class write_npz(Map[Episode, Outcome]):
    """Write each episode as an npz file that `np.load` reads: into `folder`, or else back into its own file.

    A file is replaced in one step and keeps its permissions, so a kill or a full disk leaves the old or the new one.
    Arrays that come unchanged from an npz file are copied without being decompressed.

    - In its own file, an episode's new and changed keys are written, and every other member stays, read or not.
      One with no change is "skipped".
    - In `folder`, its name is its id with the suffix ".npz". One that is there already is "skipped", unless
      `overwrite` is set.
    - `compress` deflates the new arrays that gain by it.

    >>> import numpy as np, episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"reward": [1, 2]}, id="walk/0")])
    >>> len((episodes | ep.write_npz(folder)).run().written), np.load(folder / "walk/0.npz")["reward"]
    (1, array([1, 2]))
    """

    folder: Location | None = None
    _: KW_ONLY
    compress: bool = True
    overwrite: bool = False
    workers: int | None = 0
    executor: Executor = "threads"

    def __post_init__(self) -> None:
        remote, self._folder = (None, "") if self.folder is None else resolve(self.folder)
        self._owners: dict[str, str] = {}
        if remote is not None:
            raise ValueError(f"{self.folder}: write_npz writes only to a local folder.")

    def _parts(self) -> tuple[Stage[Any, Any], ...]:
        return (self,) if self.folder is None else (_OneEach(self), self)

    def _path(self, item: Episode) -> str:
        episode = expect_episode(item, self)
        if self.folder is None:
            if episode.file is None or episode.file._remote is not None:
                raise ValueError(f"{episode.location} is not a local file, so write_npz needs a folder.")
            return episode.file.url
        name = PurePosixPath(episode.id.replace("\\", "/") or str(episode.number))
        if name.is_absolute() or ".." in name.parts or not name.name:
            raise DataError(f'{episode.location}: its id "{episode.id}" is not a path within {self.folder}.')
        stem = name.with_suffix("") if episode.file and episode.id.endswith(episode.file.name) else name
        piece = f"-{episode.first_step}" if episode.first_step else ""
        return os.path.join(self._folder, f"{str(stem).removesuffix('.npz')}{piece}.npz")

    def apply(self, item: Episode, context: Context) -> Outcome:
        path = self._path(item)
        if (owner := self._owners.setdefault(path, item.location)) != item.location:  # under locked, they come singly
            raise DataError(f"{owner} and {item.location} would both be written to {path}.")
        with write_errors(path), scratch_reading():
            wrote = self._update(item, path) if self.folder is None else self._export(item, path)
            if not wrote:
                clear_draft(path)
        return Outcome("written" if wrote else "skipped", path)

    def _export(self, episode: Episode, path: str) -> bool:
        if os.path.exists(path) and not self.overwrite:
            return False
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path) as stream, NpzWriter(stream) as writer:
            for key, column in _all_columns(episode).items():
                if (stored := npz.stored_array(column)) is None:
                    writer.add(key, _values(episode, key), compress=self.compress)
                else:
                    writer.add_stored(key, stored)
        return True

    def _update(self, episode: Episode, path: str) -> bool:
        file = episode.file
        assert file is not None
        if episode.length != episode._length_in_file:
            raise DataError(f"{file}: only some of its steps would be written back; give write_npz a folder.")
        stored = {key: npz.stored_array(column) for key, column in _all_columns(episode).items()}
        changed = [key for key, array in stored.items() if not array or (array.file.url, array.key) != (file.url, key)]
        if not changed:
            return False
        arrays = {f"{key}.npy": (key, _values(episode, key)) for key in changed}  # before any draft lies about
        with replacing(path) as stream, NpzWriter(stream) as writer, open(path, "rb", buffering=0) as source:
            for entry in npz.all_entries(file, source):
                if entry.filename in arrays:
                    writer.add(*arrays.pop(entry.filename), compress=self.compress)
                else:
                    with zips.naming(file, entry.filename):
                        writer.copy(source, entry)
            for key, array in arrays.values():
                writer.add(key, array, compress=self.compress)
            if local_file(path)._stamp != file._stamp:
                raise StorageError(f"{path}: it changed after it was opened, so it was left as it is; see locked().")
        return True


def _all_columns(episode: Episode) -> dict[str, Column]:
    return {**episode.columns, **episode.meta_columns}


def _values(episode: Episode, key: str) -> Array:
    column = _all_columns(episode)[key]
    values: Array = column._whole() if isinstance(column, BlockColumn) else column[:]
    if values.dtype.hasobject:
        if not all(isinstance(value, str) for value in values.flat):
            raise DataError(
                f'{episode.location}: "{key}" holds Python objects, which npz could only pickle; '
                "leave it out with select(), or derive() numbers or text from it."
            )
        values = values.astype(str)
    return values if key in episode else values.reshape(values.shape[1:])


@dataclass(eq=False)
class _OneEach(Sieve):
    """Refuses two episodes for one file, of which the second would replace the first or pass for done."""

    writer: write_npz

    _name = "write_npz"

    def _recounted(self, upstream: Traits) -> Traits:
        return replace(upstream, windows=False, crew=None)  # it leaves none out, so it may follow shard

    def _kept(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        owners: dict[str, str] = {}
        for position, episode in enumerate(items):
            if (path := self.writer._path(episode)) in owners:
                raise DataError(f"{owners[path]} and {episode.location} would both be written to {path}.")
            owners[path] = episode.location
            yield position, episode
