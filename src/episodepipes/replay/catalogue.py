"""What each file of a buffer's folder holds, so that reopening the folder opens only the files that it restores."""

import os
from contextlib import suppress

import numpy as np

from episodepipes.base.texts import Texts
from episodepipes.replay.saved import SavedPart, describe_part, open_npz
from episodepipes.storage.atomic import replacing
from episodepipes.storage.saved_table import map_table, pack_table

_NAME, _VERSION = ".buffer.index", 1
Stamp = tuple[int, int]
"""A file's size, and when it last changed."""


class Catalogue:
    """It only saves time: a file that it lacks, or that has changed since, is opened."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._entries: dict[str, tuple[Stamp, SavedPart]] = {}

    def list_parts(self, names: list[str]) -> dict[str, SavedPart]:
        """Describe these files, and forget all others."""
        saved, self._entries = self._load(), {}
        for name in names:
            stamp, entry = self._stamp(name), saved.get(name)
            if entry is None or entry[0] != stamp:
                entry = stamp, describe_part(open_npz(os.path.join(self._folder, name)))
            self._entries[name] = entry
        return {name: part for name, (_, part) in self._entries.items()}

    def note(self, name: str, part: SavedPart) -> None:
        """Take note of a file that was just written."""
        self._entries[name] = self._stamp(name), part

    def _stamp(self, name: str) -> Stamp:
        status = os.stat(os.path.join(self._folder, name))
        return status.st_size, status.st_ctime_ns

    def _load(self) -> dict[str, tuple[Stamp, SavedPart]]:
        with suppress(OSError), open(os.path.join(self._folder, _NAME), "rb") as stream:
            if (saved := map_table(stream)) is not None and saved["version"].item() == _VERSION:
                rows = zip(saved["names"], saved["rows"].tolist(), strict=True)
                return {name: ((size, changed), SavedPart(*part)) for name, (size, changed, *part) in rows}
        return {}

    def save(self) -> None:
        rows = np.array([(*stamp, *part) for stamp, part in self._entries.values()], np.int64)
        if len(rows):
            table = {"version": np.array([_VERSION], np.int64), "names": Texts.of(self._entries), "rows": rows}
            with suppress(OSError), replacing(os.path.join(self._folder, _NAME)) as stream:
                stream.writelines(pack_table(table))
