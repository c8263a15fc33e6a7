"""The files of a dataset that are not read: by the user's choice, or else named in a warning."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse

import numpy as np

from episodepipes.extending import DataWarning, File, FileSet, ids_of, quoted, take_files

_MOST_NAMED = 20  # kinds of file
_PAPERS = re.compile(
    r"(^|/)((readme|licen[cs]e|citation|changelog|(md5|sha\d*)sums?)[^/]*|thumbs\.db|desktop\.ini)$|"
    r"\.(md|rst|pdf|html|py|pyc|ipynb|sh|lock|md5|sha\d+)$|(^|/)__MACOSX/|"
    r"(^|/)(data/|namespace_)metadata\.json$",  # Minari's
    re.IGNORECASE,
)


def exclude_files(listing: Sequence[File], globs: Sequence[str]) -> Sequence[File]:
    """The files that match no glob, and lie in no folder that does. A glob may start at any depth."""
    patterns = ("[^/]*".join(map(re.escape, glob.strip("/").split("*"))) for glob in globs)
    found = map(re.compile(f"(^|/)({'|'.join(patterns)})(/|$)").search, ids_of(listing))
    return take_files(listing, np.flatnonzero(~np.fromiter(map(bool, found), bool)))


def list_left_out(listing: Sequence[File], read: Sequence[File], also_read: str | None) -> list[str]:
    """The ids of the files that are not `read`, and in which the pattern `also_read` is not found."""
    groups = [read]
    if read and isinstance(read[0], FileSet):
        groups = [part for files in read if isinstance(files, FileSet) for part in files.parts.values()]
    if sum(map(len, groups)) >= len(listing):
        return []
    ids = filterfalse(set[str]().union(*map(ids_of, groups)).__contains__, ids_of(listing))
    return list(filterfalse(re.compile(also_read, re.IGNORECASE).search, ids) if also_read else ids)


def warn_of_left_out(place: object, is_folder: bool, ids: Sequence[str]) -> None:
    if kinds := describe_files(ids := without_papers(ids)):
        more = f" and {len(kinds) - _MOST_NAMED:,} more kinds, which inspect lists" if kinds[_MOST_NAMED:] else ""
        cure = "" if is_folder else ' To add them to episodes, try layout="folder".'
        warnings.warn(
            f"{place}: {len(ids):,} {'files are' if ids[1:] else 'file is'} left out: {', '.join(kinds[:_MOST_NAMED])}"
            f"{more}. If that is right, say so with exclude=.{cure}",
            DataWarning,
            stacklevel=5,
        )


def without_papers(ids: Sequence[str]) -> list[str]:
    """Leave out what is plainly no data, such as a README or a script."""
    return list(filterfalse(_PAPERS.search, ids))


def describe_files(ids: Sequence[str]) -> list[str]:
    """One text for the files of each name, whatever their folders and numbers; the commonest first."""
    shapes = re.sub(r"(?<![^\0])[^\0]*/|\d+(?![^.\0]*(?![^\0]))", "", "\0".join(ids)).split("\0") if ids else []
    firsts = dict(zip(reversed(shapes), reversed(ids), strict=True))
    return [
        quoted([firsts[shape]]) + (f" and {count - 1:,} like it" if count > 1 else "")
        for shape, count in Counter(shapes).most_common()
    ]
