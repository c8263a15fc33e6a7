"""This process's place among the ranks of a job, and the CPUs that it may count on."""

import os
import re
from typing import NamedTuple

from episodepipes.libraries import is_imported, jax, torch
from episodepipes.tensors.jax_devices import is_jax_started

_MOST_DEFAULT_WORKERS = 8


class ProcessGroup(NamedTuple):
    """This process's rank, and how many ranks there are."""

    rank: int
    world_size: int


def find_process_group() -> ProcessGroup:
    """The default group of `torch.distributed`, or else the processes of JAX. Without either, rank 0 of 1."""
    if _has_process_group():
        return ProcessGroup(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return ProcessGroup(jax.process_index(), jax.process_count()) if is_jax_started() else ProcessGroup(0, 1)


def _has_process_group() -> bool:
    return is_imported("torch") and torch.distributed.is_available() and torch.distributed.is_initialized()


def count_ungrouped_ranks() -> int:
    """The ranks that a launcher such as torchrun has started, if they have no process group yet, and otherwise 1."""
    grouped = _has_process_group() or find_process_group().world_size > 1
    return 1 if grouped or "RANK" not in os.environ else _read_count("WORLD_SIZE") or 1


def in_loader_worker() -> bool:
    """Whether this process is a worker of a `DataLoader`."""
    return is_imported("torch") and torch.utils.data.get_worker_info() is not None


def default_workers() -> int:
    """The number of workers of a stage that names none."""
    return min(_MOST_DEFAULT_WORKERS, cpu_share())


def cpu_share() -> int:
    """The CPUs that this process may use, divided among the ranks of its node."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if ranks := _read_count("LOCAL_WORLD_SIZE"):  # torchrun and Accelerate
        share = cpus // ranks
    elif (ranks := _read_count("SLURM_STEP_TASKS_PER_NODE") or _read_count("SLURM_NTASKS_PER_NODE")) > 1:
        # SLURM may have bound this task to its share already.
        share = min(cpus, (_read_count("SLURM_CPUS_ON_NODE") or cpus) // ranks)
    else:
        share = cpus // _count_local_ranks()
    return max(share, 1)


def _count_local_ranks() -> int:
    """Lightning and `mp.spawn` tell only the ranks of all nodes, and a node holds no more ranks than it has GPUs."""
    world = torch.distributed.get_world_size() if _has_process_group() else _read_count("WORLD_SIZE") or 1
    return min(world, torch.cuda.device_count() or world) if world > 1 and is_imported("torch") else 1


def _read_count(variable: str) -> int:
    """An environment variable's first number, or 0. SLURM writes four tasks on each of two nodes as "4(x2)"."""
    found = re.match("[0-9]+", os.environ.get(variable, ""))
    return int(found[0]) if found else 0
