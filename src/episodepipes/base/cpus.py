"""How many CPUs this rank may count on."""

import os
import re

import torch
import torch.distributed as distributed


def default_workers() -> int:
    return min(8, cpu_share())


def cpu_share() -> int:
    """Those at hand, shared among the ranks of this node."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if ranks := _count("LOCAL_WORLD_SIZE"):  # torchrun and Accelerate
        share = cpus // ranks
    elif (ranks := _count("SLURM_STEP_TASKS_PER_NODE") or _count("SLURM_NTASKS_PER_NODE")) > 1:
        # SLURM may have bound this task to its share already.
        share = min(cpus, (_count("SLURM_CPUS_ON_NODE") or cpus) // ranks)
    else:
        share = cpus // _ranks_here()
    return max(share, 1)


def _ranks_here() -> int:
    """Lightning and `mp.spawn` tell only the ranks of all nodes, of which one holds no more than it has GPUs."""
    grouped = distributed.is_available() and distributed.is_initialized()
    world = distributed.get_world_size() if grouped else _count("WORLD_SIZE") or 1
    return min(world, torch.cuda.device_count() or world) if world > 1 else 1


def _count(variable: str) -> int:
    """Its first number, or 0. SLURM writes four tasks on each of two nodes as "4(x2)"."""
    found = re.match("[0-9]+", os.environ.get(variable, ""))
    return int(found[0]) if found else 0
