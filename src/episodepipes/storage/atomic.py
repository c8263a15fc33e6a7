"""Writing a file so that a kill, a full disk or a power cut leaves the old one or the new one."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from episodepipes.base.errors import PipeError, StorageError
from episodepipes.storage.locks import lock


def _draft_path(path: str) -> str:
    """The path of a file's draft: hidden, and the same each time, so that a writer clears what a killed one left."""
    return os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.tmp")


class _Draft(io.FileIO):
    """A draft that names its own failures, which a file that is being copied from would take for its own."""

    def __init__(self, path: str, mode: int) -> None:
        super().__init__(_draft_path(path), "xb", opener=lambda name, flags: os.open(name, flags, mode))
        self._path = path

    def write(self, data: Any, /) -> int:
        with write_errors(self._path):
            return super().write(data)


@contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A stream that takes the place of `path`, with its permissions, if the block ends well. Writers take turns."""
    path = os.path.realpath(path)  # a link stays a link
    draft = _draft_path(path)
    with lock(f"{draft}.lck", wait=True):
        _remove(draft)
        old = os.stat(path) if os.path.exists(path) else None
        try:
            with io.BufferedWriter(_Draft(path, 0o600 if old else 0o666)) as stream:
                yield stream
                stream.flush()
                if old is not None:
                    _copy_access(path, old, draft)
                os.fsync(stream.fileno())
            os.replace(draft, path)
        except BaseException:
            _remove(draft)
            raise
        _sync(os.path.dirname(path))


@contextmanager
def write_errors(path: str) -> Iterator[None]:
    """Raise a failure to write `path` as a `StorageError`."""
    try:
        yield
    except PipeError:
        raise
    except OSError as error:
        raise StorageError(f"{path}: cannot be written: {error.strerror or repr(error)}.") from error


def clear_draft(path: str) -> None:
    """Remove what a killed writer of `path` left."""
    draft = _draft_path(os.path.realpath(path) if os.path.islink(path) else path)
    if os.path.exists(f"{draft}.lck"):
        with lock(f"{draft}.lck") as mine:
            if mine:
                _remove(draft)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _copy_access(path: str, old: os.stat_result, draft: str) -> None:
    for owner in (old.st_uid, -1):  # only root can give a file away, but a member may keep its group
        with suppress(OSError, AttributeError):  # Windows has no owners
            os.chown(draft, owner, old.st_gid)
            break
    with suppress(OSError, AttributeError):  # most files have no access list
        os.setxattr(draft, "system.posix_acl_access", os.getxattr(path, "system.posix_acl_access"))
    os.chmod(draft, stat.S_IMODE(old.st_mode))


def _sync(folder: str) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
