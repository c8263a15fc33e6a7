"""The file descriptors of worker processes: running out of them, and letting go of those that a fork inherits."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from episodepipes.base.errors import StorageError
from episodepipes.libraries import is_imported, torch


@contextmanager
def descriptor_errors() -> Iterator[None]:
    """Explain a lack of file descriptors, which multiprocessing may tell only as "ancdata"."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if not any(sign in str(error) for sign in (os.strerror(errno.EMFILE), "ancdata")):
            raise
        raise StorageError(
            "There are too many open files for worker processes and their shared memory. Raise the limit "
            '(ulimit -n), or use fewer workers, or executor="threads".'
        ) from error


class OpenFile(NamedTuple):
    """A descriptor, and what it stands for."""

    descriptor: int
    status: os.stat_result


def list_open_files() -> list[OpenFile]:
    """What a forked child would inherit and not need: all but the standard streams, and any socket of torch's."""
    files = []
    for path in Path("/proc/self/fd").glob("*"):  # only Linux has this list
        with suppress(OSError):  # the listing's own
            files.append(OpenFile(int(path.name), os.fstat(int(path.name))))
    if is_imported("torch") and torch.multiprocessing.get_sharing_strategy() == "file_system":
        files = [file for file in files if not stat.S_ISSOCK(file.status.st_mode)]
    return [file for file in files if file.descriptor > 2]


def let_go_of(files: list[OpenFile]) -> None:
    """Stop holding inherited files, or their locks and pipes would outlast the parent's closing them.

    Their numbers stay taken, since the objects that own them may yet close them.
    """
    with open(os.devnull, "r+b") as nothing:
        for descriptor, status in files:
            with suppress(OSError):
                if os.path.samestat(status, os.fstat(descriptor)):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
