"""What a worker process needs of torch, if the program uses it: one thread, and a seed."""

from __future__ import annotations

import os
from collections.abc import Sequence

from episodepipes.libraries import is_imported, torch


def share_integers(values: Sequence[int]) -> torch.Tensor:
    """Integers whose changes are seen by the workers of a `DataLoader`, however those were started."""
    shared: torch.Tensor = torch.tensor(values, device="cpu").share_memory_()
    return shared


def read_seed() -> int | None:
    """The seed of torch's global generator, or None if the program has not imported torch."""
    return torch.initial_seed() if is_imported("torch") else None


def set_seed(seed: int) -> None:
    """Seed torch's global generator for the CPU. `torch.manual_seed` would also seed every GPU's."""
    if is_imported("torch"):
        torch.default_generator.manual_seed(seed)


def use_one_thread(*, with_torch: bool) -> None:
    """Keep torch on the calling thread, since OpenMP's threads do not survive a fork."""
    if with_torch or is_imported("torch"):
        torch.set_num_threads(1)
    else:
        os.environ["OMP_NUM_THREADS"] = "1"  # for a job that comes to import it
