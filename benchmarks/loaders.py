"""Other loaders over a map-style dataset of NumPy samples, each with the best settings found on two cores."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, RandomSampler


def data_loader(samples: Any, batch: int, count: int, workers: int = 2) -> DataLoader:
    sampler = RandomSampler(samples, num_samples=count)
    return DataLoader(samples, batch, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)


def grain_loader(samples: Any, batch: int, count: int) -> Iterable[Any]:
    """Batching before the threads is faster than after them, and than its processes."""
    import grain

    batches = grain.MapDataset.source(samples).shuffle(0).repeat()[:count].batch(batch)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))


def padded(steps: np.ndarray, length: int) -> np.ndarray:
    return steps if len(steps) == length else np.pad(steps, [(0, length - len(steps))] + [(0, 0)] * (steps.ndim - 1))
