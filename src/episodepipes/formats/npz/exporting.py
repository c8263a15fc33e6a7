"""Writing an episode as a new npz file, or back into its own."""

import hashlib
import os
import re
from contextlib import AbstractContextManager, suppress
from pathlib import PurePosixPath
from typing import IO, Protocol

from episodepipes.extending import ChangedError, DataError, Episode, File, Folder
from episodepipes.formats.common.errors import naming
from episodepipes.formats.npz.arrays import all_arrays, all_entries, is_npz, stored_array
from episodepipes.formats.npz.comparison import Comparison, stamp_sources
from episodepipes.formats.npz.values import list_columns, read_values
from episodepipes.formats.npz.writer import NpzWriter

_LONGEST_NAME = 255  # bytes
_SUFFIXES = len("..npz.tmp.lck")  # what the name of a draft's lock adds


class Destination(Protocol):
    """A file that is replaced in one step, and on a store only if it is still `over`, or is `new`."""

    url: str

    def exists(self) -> bool: ...

    def write(self, *, over: File | None = None, new: bool = False) -> AbstractContextManager[IO[bytes]]: ...


class NpzFolder:
    """A folder that gets a file for each episode."""

    def __init__(self, folder: Folder, *, compress: bool, overwrite: bool, compare: bool) -> None:
        self._folder, self._compress, self._overwrite = folder, compress, overwrite
        self._comparison = Comparison(by_value=compare)

    def export(self, episode: Episode, destination: Destination) -> bool:
        """Write the episode. Give False if its file holds it already."""
        if not self._overwrite and destination.exists():
            self._check_holds(episode)
            return False
        stamp = stamp_sources(episode)
        try:
            with destination.write(new=not self._overwrite) as stream, NpzWriter(stream, stamp) as writer:
                for key, column in list_columns(episode).items():
                    if (stored := stored_array(column)) is None:
                        writer.add(key, read_values(episode, key), episode.schema[key], compress=self._compress)
                    else:
                        writer.add_stored(key, stored, episode.schema[key])
        except ChangedError:
            if self._overwrite or not destination.exists():  # it is the source that changed
                raise
            self._check_holds(episode)
            return False
        return True

    def _check_holds(self, episode: Episode) -> None:
        file = self._folder.file(name_file(episode))
        if difference := self._comparison.find_difference(episode, file):
            raise DataError(
                f"{file}: is there already, and does not hold {episode.location}: it {difference}. Name another "
                "folder, or pass overwrite=True. If values are meant to vary between runs, pass compare=False."
            )


def find_changed_keys(episode: Episode, *, trimmed: bool) -> list[str]:
    """The keys that an episode's own file lacks, or holds otherwise. Refuses an episode that cannot go back into it."""
    file = episode.file
    assert file is not None
    stored = {key: stored_array(column) for key, column in list_columns(episode).items()}
    changed = [key for key, array in stored.items() if not array or (array.file.url, array.key) != (file.url, key)]
    if len(changed) == len(stored) and not is_npz(file):
        raise DataError(f"{file}: is not an npz file, so it cannot be written back; give write_npz a folder.")
    if not _has_all_steps(episode, file, trimmed):
        raise DataError(f"{file}: only some of its steps would be written back; give write_npz a folder.")
    return changed


def write_back(episode: Episode, changed: list[str], destination: Destination, *, compress: bool) -> None:
    """Write these keys into the episode's own file, and keep all its other members."""
    file = episode.file
    assert file is not None
    # The values are read before any draft lies about.
    arrays = {f"{key}.npy": (key, read_values(episode, key), episode.schema[key]) for key in changed}
    with destination.write(over=file) as stream, NpzWriter(stream) as writer, file.open_latest() as (source, _):
        for entry in all_entries(file, source):
            if entry.filename in arrays:
                writer.add(*arrays.pop(entry.filename), compress=compress)
            else:
                with naming(file, entry.filename):
                    writer.copy(source, entry)
        for key, array, meaning in arrays.values():
            writer.add(key, array, meaning, compress=compress)


def _has_all_steps(episode: Episode, file: File, trimmed: bool) -> bool:
    stored = filter(None, map(stored_array, episode.columns.values()))
    if not episode.first_step and any((array.file.url, array.rows) == (file.url, len(episode)) for array in stored):
        return True
    if trimmed or episode.location.startswith(f"{file}, episode "):
        return False
    rows = {key: array.rows for key, array in all_arrays(file).items()}
    replaced = [len(episode[key]) == rows[key] for key in episode if rows.get(key)]
    return len(episode) in rows.values() and (any(replaced) or not replaced)


def name_file(episode: Episode) -> str:
    """Give the path of an episode's file below the folder. An id that can be such a path is kept."""
    path = PurePosixPath(episode.id.replace("\\", "/") or str(episode.number))
    if episode.file and episode.id.endswith(episode.file.name) and path.name:
        path = path.with_suffix("")
    *folders, stem = str(path).split("/")
    stem = stem.removesuffix(".npz") + (f"-{episode.first_step}" if episode.first_step else "")
    parts = [_make_safe(folder, _LONGEST_NAME) for folder in folders]
    return "/".join([*parts, _make_safe(stem, _LONGEST_NAME - _SUFFIXES)]) + ".npz"


def _make_safe(part: str, longest: int) -> str:
    """Make of a part of an id a name that stays within its folder, is not hidden, and that a file system takes."""
    with suppress(UnicodeError):
        if part and not part.startswith(".") and "\0" not in part and len(os.fsencode(part)) <= longest:
            return part
    plain = re.sub(r"[^A-Za-z0-9-]", "_", part)[:64]
    return f"{plain}~{hashlib.blake2b(part.encode(errors='surrogatepass'), digest_size=8).hexdigest()}"
