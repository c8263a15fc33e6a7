"""Files that are too many to ask about when a dataset is opened."""

import hashlib
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from episodepipes.base.errors import DataError, StorageError
from episodepipes.base.per_process import PerProcess
from episodepipes.base.progress import SlowProgress
from episodepipes.base.session import check_stopping
from episodepipes.storage.downloads import AT_ONCE
from episodepipes.storage.file import File, is_absent


class ManyFiles:
    """The files `find(name)` for each of `names`, as the identity of a column that has a file for each step.

    `names` is a sequence or a column. The files are asked for their versions once, and only if the column is to be
    kept on disk. `find` may raise a `DataError` for a file that is missing, or the `StorageError` of an absent one.
    """

    def __init__(self, find: Callable[[Any], File], names: Any) -> None:
        self._find, self._names, self._lock = find, names, PerProcess(threading.Lock)
        self._token = uuid.uuid4().hex  # names the files in memory, where nothing need outlast this opening
        self._digest: str | None = None

    def digest(self) -> str:
        """A name for the files' versions, which is the same in every run until one of them changes."""
        with self._lock.get():
            if self._digest is None:
                hasher = hashlib.blake2b(digest_size=16)
                for file in self.find_each():
                    hasher.update(ascii(file and file.identity).encode())
                self._digest = hasher.hexdigest()
            return self._digest

    def find_each(self) -> Iterator[File | None]:
        """Each file as it is now, or None where it is missing."""
        with SlowProgress("Checking files", len(self._names), "file") as progress:
            for file in progress.over(self._find_all(self._names[:])):
                check_stopping()
                yield file

    def _find_all(self, names: Sequence[Any]) -> Iterator[File | None]:
        """Find the files one by one, until one is on a store. Each then costs a request, so they go side by side."""
        for done, name in enumerate(names, 1):
            yield (file := self._find_if_any(name))
            if file is not None and file.remote:
                with ThreadPoolExecutor(AT_ONCE, "episodepipes-stat") as threads:
                    for first in range(done, len(names), AT_ONCE):
                        yield from threads.map(self._find_if_any, names[first : first + AT_ONCE])
                return

    def _find_if_any(self, name: Any) -> File | None:
        """Find a file, or give None: a missing one is an error only for whoever wants its step."""
        try:
            return self._find(name)
        except DataError:
            return None
        except StorageError as error:
            if is_absent(error):
                return None
            raise

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ManyFiles) and self._token == other._token

    def __hash__(self) -> int:
        return hash(self._token)

    def __repr__(self) -> str:
        return f"<ManyFiles {self._token}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return ManyFiles, (self._find, self._names), {"_token": self._token, "_digest": self._digest}


def key_on_disk(key: Hashable) -> Hashable:
    """A column's key as it serves later runs: with the digest of each `ManyFiles` in its place."""
    if isinstance(key, ManyFiles):
        return key.digest()
    return tuple(map(key_on_disk, key)) if isinstance(key, tuple) else key
