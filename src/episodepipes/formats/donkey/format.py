"""Donkey Car's tubs: `manifest.json`, catalogues with a line for each step, and `images/`."""

import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from episodepipes.extending import DataError, Episode, File, cut_up
from episodepipes.formats.common.errors import naming, understanding
from episodepipes.formats.common.known_format import Arrangement, Found, KnownFormat
from episodepipes.formats.common.picture_files import named_pictures
from episodepipes.formats.common.whole import content
from episodepipes.formats.tables.json_table import JsonTable, from_json_lines

MANIFEST = "manifest.json"


@dataclass(eq=False, kw_only=True)
class Donkey(KnownFormat):
    """An episode is a stretch of one session with no step deleted."""

    columns: Sequence[str] | None = None
    missing: float | None = None

    layout, title, sign = "donkey", "Donkey Car", "*.catalog"
    also_reads = r"\.catalog(_manifest)?$|images/"
    suffixes = (".catalog",)
    many = indexed = True
    saves_work, stands_in = False, ".*"

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        """Give the manifests that lie beside catalogues. With none, give the catalogues, which `arrange` refuses."""
        if not (catalogues := super().recognise(files)):
            return []
        folders = {posixpath.dirname(file.url) for file in catalogues}
        return [
            file for file in files if file.name == MANIFEST and posixpath.dirname(file.url) in folders
        ] or catalogues

    def arrange(self, found: Found) -> Arrangement:
        if (first := found.files[0]).name != MANIFEST:
            raise DataError(f"{first}: is a part of a Donkey Car tub; open the folder that has its {MANIFEST}.")
        return super().arrange(found)

    def open(self, file: File) -> Sequence[Episode]:
        with naming(file), understanding("Donkey Car"):
            keys, kinds, _, _, catalogues = map(json.loads, content(file).splitlines()[:5])
            deleted = set(catalogues.get("deleted_indexes", ()))
            parts = [file.sibling(path.rpartition("/")[2]) for path in catalogues["paths"]]
            pictures = [key for key, kind in zip(keys, kinds, strict=True) if kind == "image_array"]
        rows = []
        for part in parts:
            with naming(part), understanding("Donkey Car"):
                rows += [
                    row for row in from_json_lines(content(part).decode()).records() if row["_index"] not in deleted
                ]
        with naming(file), understanding("Donkey Car"):
            if not rows:
                raise DataError("it has no steps that are not deleted")
            table = JsonTable(rows, lambda row: f"step {rows[row]['_index']}")
            arrays = {key: table.array(key, self.missing) for key in self.columns or table.names}
            goes_on = [
                (row["_index"] + 1, row.get("_session_id")) == (after["_index"], after.get("_session_id"))
                for row, after in pairwise(rows)
            ]
        whole = Episode.from_arrays(arrays, id=file.id.removesuffix(MANIFEST).rstrip("/") or "tub")
        columns = {key: named_pictures(file, whole[key], key) if key in pictures else whole[key] for key in whole}
        return cut_up(
            replace(whole, columns=columns, location=file.url), np.flatnonzero(~np.array([False, *goes_on, False]))
        )
