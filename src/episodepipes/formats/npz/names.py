"""The name of the npz file that an episode is written to."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import PurePosixPath

from episodepipes.extending import Episode

_LONGEST_NAME = 255  # bytes
_SUFFIXES = len("..npz.tmp.lck")  # what the name of a draft's lock adds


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
