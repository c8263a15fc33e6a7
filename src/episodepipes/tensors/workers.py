"""What a worker process needs of torch: shared memory and its descriptors, one thread, and a seed."""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from episodepipes.base.errors import StorageError
from episodepipes.base.memory import Memory
from episodepipes.core.arrays import Array
from episodepipes.libraries import torch

_LARGEST_REGION = 32 * 2**20
_SHARED = "/dev/shm"


class SlabPlace(NamedTuple):
    """Where a slab lies in a worker's shared memory."""

    region: int
    start: int
    stop: int


class WorkerMemory(Memory):
    """A worker's pool of slabs, in memory that the consumer maps too."""

    def __init__(self) -> None:
        super().__init__()
        self.regions: list[torch.Tensor] = []
        """Shared memory, in the form that torch sends between processes. Each region takes a descriptor in both."""
        self.places: list[SlabPlace] = []

    def _allocate(self, size: int) -> Array:
        start = self.places[-1].stop if self.places else 0
        if not self.regions or start + size > len(self.regions[-1]):
            self._add_region(size)
            start = 0
        self.places.append(SlabPlace(len(self.regions) - 1, start, start + size))
        return self.regions[-1].numpy()[start : start + size]

    def _add_region(self, size: int) -> None:
        """Add room for slabs of `size` bytes. Regions grow with what is held, so that many keys need few."""
        held = sum(map(len, self.regions))
        try:
            _check_room(wanted := max(min(held // 4, _LARGEST_REGION) // size, 1) * size)
            with descriptor_errors():
                self.regions.append(torch.empty(wanted, dtype=torch.uint8, device="cpu").share_memory_())
        except StorageError:
            raise
        except (RuntimeError, OSError) as error:
            raise StorageError(
                f"A worker process needs {size / 2**20:.1f} MiB of shared memory for a batch, on top of the "
                f"{held / 2**20:.1f} MiB that it holds, and cannot get it. Allow about four batches a worker, "
                'and at least 60 MB, in /dev/shm (docker run --shm-size), or use executor="threads".'
            ) from error


@contextmanager
def descriptor_errors() -> Iterator[None]:
    """Explain a lack of file descriptors, which torch tells only in its text, and multiprocessing as "ancdata"."""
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
    if torch.multiprocessing.get_sharing_strategy() == "file_system":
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


def _check_room(size: int) -> None:
    """Before 2.10, torch takes shared memory that is not there, and the first write to it ends in a bus error."""
    if torch.__version__ < "2.10" and os.path.isdir(_SHARED) and shutil.disk_usage(_SHARED).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), _SHARED)


def share_integers(values: Sequence[int]) -> torch.Tensor:
    """Integers whose changes are seen by the workers of a `DataLoader`, however those were started."""
    shared: torch.Tensor = torch.tensor(values, device="cpu").share_memory_()
    return shared


def read_seed() -> int:
    """The seed of torch's global generator."""
    return torch.initial_seed()


def set_seed(seed: int) -> None:
    """Seed torch's global generator for the CPU. `torch.manual_seed` would also seed every GPU's."""
    torch.default_generator.manual_seed(seed)


def use_one_thread() -> None:
    """Keep torch on the calling thread, since OpenMP's threads do not survive a fork."""
    torch.set_num_threads(1)
