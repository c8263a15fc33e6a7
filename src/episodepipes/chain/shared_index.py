"""A stage's rows in a sidecar, which has the id of each of its inputs beside them, and its file's size and stamp."""

import os
import zlib
from collections.abc import Callable

import numpy as np

from episodepipes.chain.file_rows import DAMAGED, Inputs, join_rows, take_rows
from episodepipes.chain.report import Outcome
from episodepipes.core.arrays import Ints
from episodepipes.storage.disk_cache import disk_cache
from episodepipes.storage.file_set import FileSet
from episodepipes.storage.listing import LocalFiles
from episodepipes.storage.saved_table import SavedTable, pack_table
from episodepipes.storage.sidecar import Sidecar


def list_tables(sidecar: Sidecar, recipe: str) -> list[str]:
    start = _name_index(recipe)
    return [name for name in sidecar.files if name.startswith(start)]


def save_rows(inputs: Inputs, rows: SavedTable, sidecar: Sidecar, reader: int) -> Outcome:
    """Write the table of a stage that is or follows a chain's reader of this number, unless it is there."""
    name = f"{_name_index(inputs.recipe)}{reader}.safetensors"
    parts = pack_table(dict(sorted({**rows, **_describe_inputs(inputs)}.items())))
    saved = sidecar.load_table(name)
    if is_new := saved is None or pack_table(dict(sorted(saved.items())))[0] != parts[0]:  # which has the checksum
        sidecar.write(name, parts)
        sidecar.refresh()
    return Outcome("written" if is_new else "skipped", f"{sidecar}/{name}")


def find_rows(
    inputs: Inputs, sidecar: Sidecar, make: Callable[[Ints], SavedTable], *, trust_copy: bool
) -> SavedTable | None:
    """The inputs' rows from a sidecar, with those that it lacks from `make(places)`. None if it has none of them."""
    now, best = _describe_inputs(inputs), None
    for name in list_tables(sidecar, inputs.recipe):
        if (saved := sidecar.load_table(name)) is not None:
            places, unchanged = _match_files(now, saved, trust_copy)
            if (score := (unchanged, int((places >= 0).sum()))) > (best[0] if best else (0, 0)):
                best = score, saved, places
            if unchanged == len(inputs.files):
                break
    if best is None:
        return None
    _, saved, places = best
    if len(missing := np.flatnonzero(places < 0)):
        places[missing] = len(saved["counts"]) + np.arange(len(missing))
        saved = join_rows([saved, make(missing)])
    return saved if np.array_equal(places, np.arange(len(saved["counts"]))) else take_rows(saved, places)


def _name_index(recipe: str) -> str:
    """The start of the names of a stage's tables in a sidecar. It changes with the edition of the disk cache's."""
    return f"episodes-{os.path.basename(disk_cache().path('index', recipe))[:12]}-"


def _describe_inputs(inputs: Inputs) -> SavedTable:
    if isinstance(files := inputs.files, LocalFiles):
        sizes, stamps = files.status["st_size"], files.status["st_ctime_ns"] + files.status["st_mtime_ns"] // 3
        return {"files": inputs.ids, "sizes": sizes, "stamps": stamps}
    sizes, stamps = np.array([(file.size, zlib.crc32(file.version.encode())) for file in files], np.int64).T
    parts = sorted({stamp for file in files if isinstance(file, FileSet) for stamp in file._stamps_})
    return {"files": inputs.ids, "sizes": sizes, "stamps": stamps} | ({"parts": np.array(parts)} if parts else {})


def _match_files(now: SavedTable, saved: SavedTable, trust_copy: bool) -> tuple[Ints, int]:
    """Each file's place among the saved ones, or -1; and how many are known to be unchanged.

    If none is, nor any part of one, they are a copy, and their ids and sizes must do. Each is compared with its row
    when it is opened. A lone file will be opened in any case, so it is never taken for a copy.
    """
    if np.array_equal(now["files"].data, saved["files"].data):
        places = np.arange(len(now["sizes"]))
    else:
        known = {id: place for place, id in enumerate(saved["files"])}
        places = np.array([known.get(id, -1) for id in now["files"]], np.int64)
    alike = (places >= 0) & (saved["sizes"][places] == now["sizes"]) & (saved["counts"][places] != DAMAGED)
    unchanged = alike & (saved["stamps"][places] == now["stamps"])
    may_be_copy = trust_copy and len(places) > 1 and not unchanged.any()
    is_copy = may_be_copy and not np.isin(now.get("parts", []), saved.get("parts", [])).any()
    return np.where(alike if is_copy else unchanged, places, -1), int(unchanged.sum())
