"""Finding the episodes that other processes add to a folder."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from episodepipes.base.errors import DataError, StorageError
from episodepipes.core.episode import Episode
from episodepipes.replay.saved import open_npz

_PATIENCE = 60.0  # seconds for which a file that does not open may be one that is still being written


class Follower:
    """`take(episode, start)` gets the steps of each npz file below `folder` once, oldest file first."""

    def __init__(self, folder: str, every: float, capacity: int, take: Callable[[Episode, int], None]) -> None:
        self._folder, self._every, self._capacity, self._take = Path(folder), every, capacity, take
        self._seen: dict[Path, tuple[int, int]] = {}  # each file's time and size
        self._taken: dict[tuple[Path, str], int] = {}
        self._due, self._busy = 0.0, threading.Lock()

    def look(self) -> None:
        with self._busy:
            if time.monotonic() < self._due:
                return
            found, room = [], self._capacity
            for version, path in sorted(self._find_changed(), reverse=True):
                episodes = self._open_file(path, version) if room > 0 else []  # older ones would only be pushed out
                if episodes is not None:
                    found.append((path, version, episodes))
                    room -= sum(len(episode) - self._taken.get((path, episode.id), 0) for episode in episodes)
            for path, version, episodes in reversed(found):
                self._add(path, version, episodes)
            self._due = time.monotonic() + self._every

    def _find_changed(self) -> list[tuple[tuple[int, int], Path]]:
        changed = []
        for folder, _, names in os.walk(self._folder):
            for path in (Path(folder, name) for name in names if name.endswith(".npz") and name[0] != "."):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    if (version := (status.st_mtime_ns, status.st_size)) != self._seen.get(path):
                        changed.append((version, path))
        return changed

    def _open_file(self, path: Path, version: tuple[int, int]) -> list[Episode] | None:
        """The file's episodes, or None if the file is to be tried again."""
        try:
            return [open_npz(path)]
        except (DataError, StorageError) as error:
            if time.time() - version[0] / 1e9 < _PATIENCE or not path.exists():
                return None
            error.add_note("A buffer follows its folder; mend that file, or move it away.")
            raise

    def _add(self, path: Path, version: tuple[int, int], episodes: list[Episode]) -> None:
        try:
            for episode in episodes:
                self._take(episode, self._taken.get((path, episode.id), 0))
                self._taken[path, episode.id] = len(episode)
        except (DataError, StorageError):
            if path.exists() and path.stat().st_mtime_ns == version[0]:  # or its writer was at it meanwhile
                raise
        else:
            self._seen[path] = version
