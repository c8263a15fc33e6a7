"""How many worker processes this rank can fork without harm, and how many bytes of batches may be under way."""

import math
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from episodepipes.base.session import current_workspace
from episodepipes.runtime.regions import SHARED_FOLDER
from episodepipes.tensors.ranks import cpu_share

_CGROUPS = Path("/sys/fs/cgroup")
_MEMORY_IF_UNKNOWN = 16 * 2**30
_PROCESS_BYTES = 256 * 2**20  # its decoders, and the inherited pages that it comes to copy
_PROCESS_DESCRIPTORS = 16  # in the consumer: its pipes, and its regions of shared memory
_BATCHES_A_PROCESS = 4  # two under way, and those that the consumer still holds
_LEAST_BATCH = 2**20  # bytes; smaller ones travel in bundles


class Limit(NamedTuple):
    """The most processes, and what allows no more."""

    processes: int
    cause: str


def find_process_limit(batch_bytes: int) -> Limit:
    """The tightest of all limits, for batches of this size."""
    if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn":
        return Limit(0, "processes are not forked here")
    if multiprocessing.current_process().daemon or current_workspace() is not None:
        return Limit(0, "this is itself a worker or a daemonic process")
    import resource  # which Windows lacks

    try:
        shared = shutil.disk_usage(SHARED_FOLDER).free * _share_of_node()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))
    except OSError as error:
        return Limit(0, f"{error.filename} is missing")
    held = _BATCHES_A_PROCESS * max(batch_bytes, _LEAST_BATCH)
    limits = [
        Limit(cpu_share(), "one for each of this rank's cores"),
        Limit(int(min(_read_cpu_quota() * _share_of_node(), 2**20)), "the container's CPU quota allows no more"),
        Limit(int(shared / 2 / held), f"{SHARED_FOLDER} has room for too few batches"),
        Limit(int(_memory_share() / 2 / (_PROCESS_BYTES + held)), "memory has room for too few batches"),
        Limit(descriptors * 3 // 4 // _PROCESS_DESCRIPTORS, "the limit on open files (ulimit -n) is low"),
    ]
    return min(limits, key=lambda limit: limit.processes)


def bytes_under_way() -> int:
    """The most that batches may take before the consumer has them."""
    return int(_memory_share() / 4)


def _share_of_node() -> float:
    """This rank's share of what its process may use."""
    return cpu_share() / (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _memory_share() -> float:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") if hasattr(os, "sysconf") else _MEMORY_IF_UNKNOWN
    limits = [numbers[0] for numbers in (*_read_cgroups("memory.max"), *_read_cgroups("memory.limit_in_bytes"))]
    return min([memory * cpu_share() / (os.cpu_count() or 1), *(limit * _share_of_node() for limit in limits)])


def _read_cpu_quota() -> float:
    """The cores' worth of time that a container has, however many cores it sees."""
    quotas = [*_read_cgroups("cpu.max"), *_read_cgroups("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((quota / period for quota, period in quotas if quota > 0), default=math.inf)


def _read_cgroups(*names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group of this process or above it that sets any."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for folder in (own := Path(path.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    texts = [(_CGROUPS / controllers / folder / name).read_text() for name in names]
                    yield [int(word) for text in texts for word in text.split()]
