"""Python's, torch's and torchdata's collections as sources."""

import copy
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed
from torchdata.nodes import BaseNode

from episodepipes.chain.bases import Map
from episodepipes.chain.context import Context
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Helper, Link, Place
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.sources import ListSource
from episodepipes.chain.stage import Stage
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.episode import Episode, numbered

T = TypeVar("T")


def source(items: Iterable[T] | Dataset[T]) -> Pipe[T]:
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
    if isinstance(items, Sized) and hasattr(items, "__getitem__") and not isinstance(items, IterableDataset):
        return Pipe(Link(ListSource(range(len(items))), None)) | _Fetch(items)
    if not isinstance(items, Iterable):
        raise TypeError(f"source takes a sequence, a Dataset with a length or an iterable, not {type(items).__name__}.")
    return Pipe(Link(_Streamed(items), None))


class _Fetch(Helper, Map[int, Any]):
    """Loading an item is a job, so it happens on workers, and only for items that are delivered."""

    _name_ = "dataset"

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def apply(self, item: int, context: Context) -> Any:
        return self._dataset[item]


class _Streamed(Stage[Any, Any]):
    _name_ = "source"

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items
        self._passes = 0
        self._node_states: list[Any] = []

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream.as_stream("a source that is an iterable"), catalogue=False, blocking=True)

    def _open_(self, place: Place, start: int) -> View:
        return NOTHING.streamed(mark_of("source"), self._pass(place)).resumed(start)

    def _pass(self, place: Place) -> Generator[Any, None, None]:
        items, turn = self._items, place.turn
        self._passes = mine = self._passes + 1
        if isinstance(items, BaseNode):
            items.reset(self._node_state(items, turn))
        elif isinstance(items, Iterator):
            if mine > 1:
                self._passes -= 1
                raise RuntimeError("The source is an iterator, and has been used; pass something re-iterable.")
        elif isinstance(items, IterDataPipe):  # its shufflers would draw from torch's global generator
            apply_random_seed(items, torch.Generator().manual_seed(place.key))
        if hasattr(items, "set_epoch"):
            items.set_epoch(turn)
        for position, item in enumerate(items):
            yield numbered(item, position)
            if isinstance(items, BaseNode) and self._passes != mine:
                raise RuntimeError("The source is a node, which has one position, and peek() or another pipe moved it.")

    def _node_state(self, node: Any, turn: int) -> Any:
        """The node's state at the start of an epoch. A node counts epochs itself, by resets that follow an item."""
        states = self._node_states
        while len(states) <= turn:
            if states:
                node.reset(copy.deepcopy(states[-1]))
                next(node, None)
            node.reset()
            states.append(copy.deepcopy(node.state_dict()))
        return copy.deepcopy(states[turn])
