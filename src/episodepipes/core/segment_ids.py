"""Segment ids in 32 bits, to which JAX cuts every integer."""

import numpy as np

from episodepipes.core.arrays import Ints


def narrow_ids(ids: Ints) -> Ints:
    """Keep the low 32 bits of each number, and put the rest in a third column."""
    low = ids[..., 0].astype(np.int32).astype(np.int64)
    return np.stack([low, ids[..., 1], (ids[..., 0] - low) >> 32], -1)


def widen_ids(ids: Ints) -> Ints:
    """Undo `narrow_ids`, if the ids have a third column."""
    return ids if ids.shape[-1] == 2 else np.stack([ids[..., 0] + (ids[..., 2] << 32), ids[..., 1]], -1)
