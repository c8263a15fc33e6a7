"""The shared memory into which a worker process writes its results."""

import mmap
import os
import secrets
import sys
import tempfile
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import StorageError
from episodepipes.base.memory import Memory
from episodepipes.core.arrays import Array
from episodepipes.runtime.descriptors import descriptor_errors

SHARED_FOLDER = "/dev/shm"
_LARGEST_REGION = 32 * 2**20


class Region:
    """Bytes that one other process can map, by unpickling this. They have no name on disk, so a kill leaves nothing."""

    def __init__(self, array: Array, handle: Any = None) -> None:
        self.array, self._handle = array, handle

    @classmethod
    def create(cls, size: int) -> "Region":
        if sys.platform == "win32":
            return cls(_map_bytes(tag := secrets.token_hex(16), size), tag)
        with tempfile.TemporaryFile(dir=SHARED_FOLDER if os.path.isdir(SHARED_FOLDER) else None) as file:
            if hasattr(os, "posix_fallocate"):  # or a lack of room would show as a bus error, on the first write
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            return cls(_map_bytes(file.fileno(), size), reduction.DupFd(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach_region, (self._handle, len(self.array))


def _attach_region(handle: Any, size: int) -> Region:
    if sys.platform == "win32":
        return Region(_map_bytes(handle, size))
    with open(handle.detach(), "r+b", buffering=0) as file:
        return Region(_map_bytes(file.fileno(), size))


def _map_bytes(where: Any, size: int) -> Array:
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, size, tagname=where), np.uint8)
    return np.frombuffer(mmap.mmap(where, size), np.uint8)


class SlabPlace(NamedTuple):
    """Where a slab lies in a worker's shared memory."""

    region: int
    start: int
    stop: int


class WorkerMemory(Memory):
    """A worker's pool of slabs, in memory that the consumer maps too. Each region takes a descriptor in both."""

    def __init__(self) -> None:
        super().__init__()
        self.regions: list[Region] = []
        self.places: list[SlabPlace] = []

    def _allocate(self, size: int) -> Array:
        start = self.places[-1].stop if self.places else 0
        if not self.regions or start + size > len(self.regions[-1].array):
            self._add_region(size)
            start = 0
        self.places.append(SlabPlace(len(self.regions) - 1, start, start + size))
        return self.regions[-1].array[start : start + size]

    def _add_region(self, size: int) -> None:
        """Add room for slabs of `size` bytes. Regions grow with what is held, so that many keys need few."""
        held = sum(len(region.array) for region in self.regions)
        try:
            with descriptor_errors():
                self.regions.append(Region.create(max(min(held // 4, _LARGEST_REGION) // size, 1) * size))
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"A worker process needs {size / 2**20:.1f} MiB of shared memory for a batch, on top of the "
                f"{held / 2**20:.1f} MiB that it holds, and cannot get it. Allow about four batches a worker, "
                'and at least 60 MB, in /dev/shm (docker run --shm-size), or use executor="threads".'
            ) from error
