import os

import pytest
import torch

from episodepipes.tensors.ranks import cpu_share


@pytest.mark.parametrize(
    ("variables", "cpus", "gpus", "share"),
    [
        ({}, 32, 8, 32),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "16"}, 32, 8, 8),
        ({"WORLD_SIZE": "4"}, 32, 8, 8),
        ({"WORLD_SIZE": "64"}, 32, 8, 4),
        ({"WORLD_SIZE": "64"}, 32, 0, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_CPUS_ON_NODE": "32"}, 32, 4, 8),
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "32"}, 8, 1, 8),
    ],
    ids=["alone", "torchrun", "lightning", "lightning on many nodes", "no gpu", "slurm", "slurm binds its tasks"],
)
def test_the_ranks_of_a_node_share_its_cpus(monkeypatch, variables, cpus, gpus, share):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert cpu_share() == share
