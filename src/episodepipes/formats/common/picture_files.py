"""Pictures that are a file each."""

import os
import re
from collections.abc import Callable
from functools import partial

from episodepipes.extending import (
    Array,
    ByteRanges,
    Column,
    DataError,
    EncodedColumn,
    File,
    Ints,
    ManyFiles,
    Session,
    StorageError,
)
from episodepipes.formats.common.once import Lazy
from episodepipes.formats.common.pictures import Pictures

PICTURE = re.compile(r"\.(jpe?g|png|tiff?|webp)$", re.IGNORECASE)


class Contents(EncodedColumn):
    """The bytes of `file_at(step)`."""

    unit = "step"

    def __init__(self, length: int, file_at: Callable[[int], File], identity: object) -> None:
        super().__init__(length, (), object, identity=identity, blocks=1)
        self._file_at = file_at

    def byte_ranges(self, block: int, rows: Ints) -> ByteRanges:
        return [partial(self._whole, row) for row in rows.tolist()]

    def _whole(self, row: int) -> ByteRanges:
        return [(file := self._file_at(row), 0, file.size)]

    def decode(self, block: int, rows: Ints, out: Array, session: Session) -> None:
        for place, row in enumerate(rows.tolist()):
            with self._file_at(row).open() as stream:
                out[place] = stream.read()


def named_pictures(log: File, names: Column, key: str) -> Column:
    """The pictures that a log's column names."""
    named = _NamedFiles(log, names, key)
    return Pictures(Contents(len(names), named.at_step, ManyFiles(named.find, names)), f'{log}: "{key}"')


class _NamedFiles:
    """Finds the files that a log's column names."""

    def __init__(self, log: File, names: Column, key: str) -> None:
        self._log, self._names, self._key = log, names, key
        self._rule = Lazy(self._find_rule)

    def _find_rule(self) -> tuple[str, int]:
        """Go by any of the first few names, so that one lost picture is an error only for its own step."""
        names = self._names[:8].tolist()
        return next(filter(None, (rule_for(self._log, name) for name in names)), ("", len(_split_path(names[0]))))

    def at_step(self, step: int) -> File:
        return self.find(self._names[step])

    def find(self, name: object) -> File:
        if (file := _find_picture(self._log, name, *self._rule())) is None:
            raise DataError(f'{self._log}: "{self._key}" names {name!r}, which is not below the folder of the log.')
        return file


def rule_for(log: File, name: object) -> tuple[str, int] | None:
    """Where the picture is: in which folder beside the log, and by how many of the last parts of its path.

    Logs often have absolute paths from the machine that recorded them. None is followed out of the log's folder.
    """
    rules = [*(("", count) for count in range(len(_split_path(name)), 0, -1)), ("images/", 1)]
    return next((rule for rule in rules if _find_picture(log, name, *rule)), None)


def _split_path(name: object) -> list[str]:
    return [part for part in re.split(r"[/\\]", str(name).strip()) if part not in ("", ".")][-16:]


def _find_picture(log: File, name: object, folder: str, count: int) -> File | None:
    parts = _split_path(name)[-count:]
    if not parts or ".." in parts or not PICTURE.search(parts[-1]) or "\0" in str(name):
        return None
    if os.path.splitdrive(parts[0])[0]:  # on Windows, "C:" would lead out of the log's folder
        return None
    try:
        return log.sibling(folder + "/".join(parts))
    except StorageError as error:
        if not isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
            raise
    return None
