"""Going through a short pipe whole."""

from typing import TypeVar

import episodepipes as ep

T = TypeVar("T")


def list_items(pipe: ep.Pipe[T]) -> list[T]:
    """`list(pipe)`, which also works inside a DataLoader's worker."""
    items: list[T] = []
    (pipe | ep.map(items.append)).run(progress=False)
    return items
