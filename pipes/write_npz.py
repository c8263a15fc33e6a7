"""Episodes to npz files."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from episodepipes.base.errors import ChangedError, DataError
from episodepipes.chain.bases import Executor, Map
from episodepipes.chain.context import Context
from episodepipes.chain.link import Helper
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.report import Outcome
from episodepipes.chain.sieve import Sieve, Skip
from episodepipes.chain.traits import Traits
from episodepipes.core.arrays import Array
from episodepipes.core.episode import Episode, expect_episode
from episodepipes.core.slices import Extent, untrimmed_extent
from episodepipes.formats.common.errors import naming
from episodepipes.formats.npz import arrays as npz
from episodepipes.formats.npz.writer import NpzWriter
from episodepipes.pipes.exported import Comparison
from episodepipes.reading.reader import StepReader
from episodepipes.storage.atomic import write_errors
from episodepipes.storage.file import File, Location, below, file_at, place_of, resolve
from episodepipes.storage.writing import Target, target

_LONGEST_NAME = 255  # bytes
_SUFFIXES = len("..npz.tmp.lck")  # what the name of a draft's lock adds


@dataclass(eq=False)
class write_npz(Map[Episode, Outcome]):
    """Write each episode as an npz file that `np.load` reads: into `folder`, or else back into its own file.

    A file is replaced in one step and keeps its permissions, so a kill or a full disk leaves the old or the new one.
    Arrays that come unchanged from an npz file are copied without being decompressed.

    - In its own file, an episode's new and changed keys are written, and every other member stays, read or not.
      One with no change is "skipped". A file of any other format is refused, and left as it is.
    - In `folder`, its name is its id with the suffix ".npz", made safe where it must be. Meta that is a list or a dict
      is written as JSON text.
    - Unless `overwrite` is set, a file in `folder` that holds the episode already is "skipped", and one that holds
      something else is an error. With `compare=False` only its keys and lengths must agree, as suits random values.
    - `compress` deflates the new arrays that gain by it.
    - On S3, a write is conditional on the version that was read, or on the file being new. Other stores are refused.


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
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    compare: bool = True

    def __post_init__(self) -> None:
        self._store, self._folder = (None, "") if self.folder is None else resolve(self.folder, self.storage_options)
        self._owners: dict[str, str] = {}
        self._comparison = Comparison(_values, self.compare)
        target(self._store, self._folder)

    def __ror__(self, pipe: Pipe[Episode]) -> Pipe[Outcome]:
        return super().__ror__(pipe if self.folder is None else pipe | _OneEach(self))

    def _target_(self, item: Episode) -> Target:
        episode = expect_episode(item, self)
        if self.folder is None:
            if episode.file is None:
                raise ValueError(f"{episode.location!r} is not from a file, so write_npz needs a folder.")
            return target(*place_of(episode.file))
        return target(self._store, below(self._store, self._folder, _name_of(episode)))

    def apply(self, item: Episode, context: Context) -> Outcome:
        place = self._target_(item)
        owner = self._owners.setdefault(place.url, item.location)  # under locked, they come singly
        if owner != item.location:
            raise DataError(f"{owner} and {item.location} would both be written to {place.url}.")
        with write_errors(place.url), StepReader().episode():
            wrote = self._update(item, place) if self.folder is None else self._export(item, place)
            if not wrote:
                place.tidy()
        return Outcome("written" if wrote else "skipped", place.url)

    def _export(self, episode: Episode, place: Target) -> bool:
        if not self.overwrite and place.exists():
            self._check_holds(episode, place)
            return False
        try:
            with place.written(new=not self.overwrite) as stream, NpzWriter(stream) as writer:
                for key, column in episode._all_columns_.items():
                    if (stored := npz.stored_array(column)) is None:
                        writer.add(key, _values(episode, key), compress=self.compress)
                    else:
                        writer.add_stored(key, stored)
        except ChangedError:
            if self.overwrite or not place.exists():  # it is the source that changed
                raise
            self._check_holds(episode, place)
            return False
        return True

    def _check_holds(self, episode: Episode, place: Target) -> None:
        if difference := self._comparison.difference(episode, file_at(self._store, place.path)):
            raise DataError(
                f"{place.url}: is there already, and does not hold {episode.location}: it {difference}. Name another "
                "folder, or pass overwrite=True. If values are meant to vary between runs, pass compare=False."
            )

    def _update(self, episode: Episode, place: Target) -> bool:
        file = episode.file
        assert file is not None
        stored = {key: npz.stored_array(column) for key, column in episode._all_columns_.items()}
        changed = [key for key, array in stored.items() if not array or (array.file.url, array.key) != (file.url, key)]
        if len(changed) == len(stored) and not npz.is_npz(file):
            raise DataError(f"{file}: is not an npz file, so it cannot be written back; give write_npz a folder.")
        if not _is_whole(episode, file):
            raise DataError(f"{file}: only some of its steps would be written back; give write_npz a folder.")
        if not changed:
            return False
        arrays = {f"{key}.npy": (key, _values(episode, key)) for key in changed}  # before any draft lies about
        with place.written(over=file) as stream, NpzWriter(stream) as writer, file.open_latest() as (source, _):
            for entry in npz.all_entries(file, source):
                if entry.filename in arrays:
                    writer.add(*arrays.pop(entry.filename), compress=self.compress)
                else:
                    with naming(file, entry.filename):
                        writer.copy(source, entry)
            for key, array in arrays.values():
                writer.add(key, array, compress=self.compress)
        return True


def _is_whole(episode: Episode, file: File) -> bool:
    """Whether the episode has all the steps of its npz file."""
    stored = filter(None, map(npz.stored_array, episode.columns.values()))
    if not episode.first_step and any((array.file.url, array.rows) == (file.url, len(episode)) for array in stored):
        return True
    if untrimmed_extent(episode) != Extent.of(episode) or episode.location.startswith(f"{file}, episode "):
        return False
    rows = {key: array.rows for key, array in npz.all_arrays(file).items()}
    replaced = [len(episode[key]) == rows[key] for key in episode if rows.get(key)]
    return len(episode) in rows.values() and (any(replaced) or not replaced)


def _name_of(episode: Episode) -> str:
    """Its file's path below the folder. An id that can be such a path is kept."""
    path = PurePosixPath(episode.id.replace("\\", "/") or str(episode.number))
    if episode.file and episode.id.endswith(episode.file.name) and path.name:
        path = path.with_suffix("")
    *folders, stem = str(path).split("/")
    stem = stem.removesuffix(".npz") + (f"-{episode.first_step}" if episode.first_step else "")
    parts = [_safe(folder, _LONGEST_NAME) for folder in folders]
    return "/".join([*parts, _safe(stem, _LONGEST_NAME - _SUFFIXES)]) + ".npz"


def _safe(part: str, longest: int) -> str:
    """A part of an id, as a name that stays within its folder, is not hidden, and that a file system takes."""
    with suppress(UnicodeError):
        if part and not part.startswith(".") and "\0" not in part and len(os.fsencode(part)) <= longest:
            return part
    plain = re.sub(r"[^A-Za-z0-9-]", "_", part)[:64]
    return f"{plain}~{hashlib.blake2b(part.encode(errors='surrogatepass'), digest_size=8).hexdigest()}"


def _values(episode: Episode, key: str) -> Array:
    column = episode._all_columns_[key]
    values: Array = column[:]
    if values.dtype.hasobject:
        if key not in episode and isinstance(value := values.flat[0], list | dict) and values.size == 1:
            with suppress(TypeError, ValueError):  # such as LeRobot's list of tasks, which would pass for a column
                return np.array(json.dumps(value, ensure_ascii=False))
        if not all(isinstance(value, str) for value in values.flat):
            raise DataError(
                f'{episode.location}: "{key}" holds Python objects, which npz could only pickle; '
                "leave it out with select(), or derive() numbers or text from it."
            )
        values = values.astype(str)
    return values if key in episode else values.reshape(values.shape[1:])


@dataclass(eq=False)
class _OneEach(Helper, Sieve):
    """Refuses two episodes for one file, of which the second would replace the first or pass for done."""

    writer: write_npz

    _name_ = "write_npz"

    def _traits_(self, upstream: Traits) -> Traits:
        traits = super()._traits_(replace(upstream, balanced=False))  # it leaves none out, so it may follow shard
        return replace(traits, balanced=upstream.balanced, endless=upstream.endless, steady=upstream.steady)

    def _sift(self, items: Iterator[Any], skip: Skip) -> Iterator[tuple[int, Any]]:
        owners: dict[str, str] = {}
        for position, episode in enumerate(items):
            if (path := self.writer._target_(episode).url) in owners:
                raise DataError(f"{owners[path]} and {episode.location} would both be written to {path}.")
            owners[path] = episode.location
            yield position, episode
