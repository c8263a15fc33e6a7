"""A dataset whose files a writer is exchanging, or was when it was killed.

Its `info.json` is then a note, which lists the new files. Each old file is either still in its place, or below `OLD`.
"""

import json
from contextlib import suppress
from pathlib import PurePath

from episodepipes.extending import DataError, File, Folder
from episodepipes.formats.common.errors import naming
from episodepipes.formats.common.whole import content
from episodepipes.formats.lerobot.metadata import INFO

WORK = ".write_lerobot"
OLD = f"{WORK}/old"
_CURE = "write_lerobot has not finished with this folder; if it was stopped, run it again"


def note_of(added: list[str]) -> bytes:
    return json.dumps({"unfinished": _CURE, "added": added}, indent=4).encode()


def added_files(info: bytes) -> list[str] | None:
    """The files that a note lists, or None if `info` is no note. No path leads out of the folder."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if "unfinished" in (note := json.loads(info)):
            return [path for path in note["added"] if not PurePath(path).anchor and ".." not in PurePath(path).parts]
    return None


def dataset_files(folder: Folder) -> list[File]:
    """The folder's files, with those of the old dataset in the place of an unfinished one's."""
    files = {file.id: file for file in folder.files()}
    added = None
    if INFO in files and not folder.remote:
        with naming(files[INFO]):
            added = added_files(content(files[INFO]))
    if added is None:
        return list(files.values())
    if folder.find(f"{OLD}/{INFO}") is None:
        raise DataError(f"{folder}: {_CURE}.")
    for path in added:
        files.pop(path, None)
    return list((files | {file.id: file for file in folder.folder(OLD).files()}).values())
