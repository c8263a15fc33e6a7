"""Writing and claiming a file, on a disk or on S3."""

import io
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from episodepipes.base.errors import ChangedError, StorageError, UnsafeStoreError
from episodepipes.storage.atomic import clear_draft, replacing
from episodepipes.storage.file import File, file_if_any, find_successor
from episodepipes.storage.locks import is_open_here, lock
from episodepipes.storage.remote.s3 import S3Store
from episodepipes.storage.remote.store import Store


class Target:
    """A file to be written, on a disk."""

    def __init__(self, path: str) -> None:
        self.path = self.url = path

    def exists(self) -> bool:
        return os.path.exists(self.path)

    @contextmanager
    def claim(self, *, last_try: bool, seconds: float) -> Iterator[bool]:
        """Whether nobody else is working on the file. A last try waits up to `seconds` for another process."""
        path = f"{self.path}.lck"
        with lock(path, wait=last_try and not is_open_here(path), seconds=seconds) as mine:
            yield mine

    @contextmanager
    def write(self, *, over: File | None = None, new: bool = False) -> Iterator[IO[bytes]]:
        """A stream that becomes the file in one step. `ChangedError` if what is there is no longer `over`."""
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with replacing(self.path) as stream:
            yield stream
            if over is not None and find_successor(over, os.stat(self.path)) is not None:
                raise ChangedError(
                    f"{self.url}: it changed after it was opened, so it was left as it is; see locked()."
                )

    def tidy(self) -> None:
        """Remove what a killed writer left."""
        clear_draft(self.path)


class _OnS3(Target):
    """A file to be written on S3. The condition on each write keeps writers apart, and a claim only saves work."""

    def __init__(self, store: S3Store, path: str) -> None:
        self._store, self.path, self.url = store, path, store.url(path)

    def exists(self) -> bool:
        return file_if_any(self._store, self.path) is not None

    @contextmanager
    def claim(self, *, last_try: bool, seconds: float) -> Iterator[bool]:
        """Claim by an empty object beside the file. A dead holder looks like a slow one, so a last try goes ahead."""
        self._store.check_conditions(posixpath.dirname(self.path))
        try:
            self._store.put(f"{self.path}.lck", b"", new=True)
        except ChangedError:
            if not last_try:
                yield False
                return
        try:
            yield True
        finally:
            with suppress(StorageError):
                self._store.remove(f"{self.path}.lck")

    @contextmanager
    def write(self, *, over: File | None = None, new: bool = False) -> Iterator[IO[bytes]]:
        if over is not None or new:
            self._store.check_conditions(posixpath.dirname(self.path))
        yield (draft := io.BytesIO())
        self._store.put(self.path, draft.getvalue(), over=over.version if over else None, new=new)

    def tidy(self) -> None:
        """A write that was cut off leaves nothing."""


def target(store: Store | None, path: str) -> Target:
    """The way to write a path of a store. A store that cannot be written safely is refused."""
    if store is None:
        return Target(path)
    if not isinstance(store, S3Store):
        raise UnsafeStoreError(
            f"{store.url(path)}: only a disk or S3 can be written to, as other stores' drivers cannot make a write "
            "depend on the version that it replaces."
        )
    return _OnS3(store, path)
