"""Finding the rows of a list of files in a sidecar, which has each file's id, size and stamp beside them."""

import os
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from episodepipes.chain.file_rows import DAMAGED, join_rows, take_files
from episodepipes.core.arrays import Ints
from episodepipes.storage.disk_cache import disk_cache
from episodepipes.storage.file import File
from episodepipes.storage.listing import LocalFiles, ids_of
from episodepipes.storage.saved_table import SavedTable
from episodepipes.storage.sidecar import Sidecar


def name_index(recipe: str) -> str:
    """The start of the names of a reader's tables in a sidecar. It changes with the edition of the disk cache's."""
    return f"episodes-{os.path.basename(disk_cache().path('index', recipe))[:12]}-"


def describe_files(files: Sequence[File]) -> SavedTable:
    if isinstance(files, LocalFiles):
        sizes, stamps = files.status["st_size"], files.status["st_ctime_ns"] + files.status["st_mtime_ns"] // 3
    else:
        sizes, stamps = np.array([(file.size, zlib.crc32(file.version.encode())) for file in files], np.int64).T
    return {"files": ids_of(files), "sizes": sizes, "stamps": stamps}


def find_rows(
    files: Sequence[File], recipe: str, sidecar: Sidecar, make: Callable[[Ints], SavedTable], *, trust_copy: bool
) -> SavedTable | None:
    """The files' rows from a sidecar, with those that it lacks from `make(places)`. None if it has none of them."""
    now, best = describe_files(files), None
    for name in (name for name in sidecar.files if name.startswith(name_index(recipe))):
        if (saved := sidecar.load_table(name)) is not None:
            places, unchanged = _match_files(now, saved, trust_copy)
            if (score := (unchanged, int((places >= 0).sum()))) > (best[0] if best else (0, 0)):
                best = score, saved, places
            if unchanged == len(files):
                break
    if best is None:
        return None
    _, saved, places = best
    if len(missing := np.flatnonzero(places < 0)):
        places[missing] = len(saved["counts"]) + np.arange(len(missing))
        saved = join_rows([saved, make(missing)])
    return saved if np.array_equal(places, np.arange(len(saved["counts"]))) else take_files(saved, places)


def _match_files(now: SavedTable, saved: SavedTable, trust_copy: bool) -> tuple[Ints, int]:
    """Each file's place among the saved ones, or -1; and how many are known to be unchanged.

    If none is, they are a copy, and their ids and sizes must do. Each is compared with its row when it is opened.
    """
    if np.array_equal(now["files"].data, saved["files"].data):
        places = np.arange(len(now["sizes"]))
    else:
        known = {id: place for place, id in enumerate(saved["files"])}
        places = np.array([known.get(id, -1) for id in now["files"]], np.int64)
    alike = (places >= 0) & (saved["sizes"][places] == now["sizes"]) & (saved["counts"][places] != DAMAGED)
    unchanged = alike & (saved["stamps"][places] == now["stamps"])
    return np.where(alike if trust_copy and not unchanged.any() else unchanged, places, -1), int(unchanged.sum())
