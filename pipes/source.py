"""Python's, torch's and torchdata's collections as sources."""

import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, TypeVar

from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context
from episodepipes.chain.link import Helper, Link
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.sources import IterableSource, ListSource
from episodepipes.core.episode import Episode
from episodepipes.libraries import torch
from episodepipes.tensors.sources import is_iterable_dataset

T = TypeVar("T")


def source(items: "Iterable[T] | torch.utils.data.Dataset[T]") -> Pipe[T]:
    """A pipe over a sequence, `Dataset`, `IterDataPipe`, torchdata node or any other iterable.

    What has a length and can be indexed gives a pipe that can seek. All else is a stream, which is iterated anew for
    each epoch and replayed to resume; its `set_epoch`, if any, is called first. An iterator serves one pass only.

    >>> import episodepipes as ep
    >>> list(ep.source(range(3)))
    [0, 1, 2]
    """
    if isinstance(items, Pipe):
        return Pipe(items._link_)
    if isinstance(items, str | bytes | os.PathLike | Mapping | Episode | set | frozenset):
        raise TypeError(f"source takes items in a fixed order, not one {type(items).__name__}; put it in a list.")
    if isinstance(items, Sequence):
        return Pipe(Link(ListSource(items), None))
    if isinstance(items, Sized) and hasattr(items, "__getitem__") and not is_iterable_dataset(items):
        return Pipe(Link(ListSource(range(len(items))), None)) | _Fetch(items)
    if not isinstance(items, Iterable):
        raise TypeError(f"source takes a sequence, a Dataset with a length or an iterable, not {type(items).__name__}.")
    return Pipe(Link(IterableSource(items), None))


class _Fetch(Helper, Map[int, Any]):
    """Loading an item is a job, so it happens on workers, and only for items that are delivered."""

    _name_ = "dataset"

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def apply(self, item: int, context: Context) -> Any:
        return self._dataset[item]
