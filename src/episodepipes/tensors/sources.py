"""The collections of torch and torchdata as sources. Telling one from another imports neither library."""

import copy
import importlib
from collections.abc import Iterable
from typing import Any

from episodepipes.libraries import is_imported, torch


def is_iterable_dataset(items: object) -> bool:
    """Whether `items` is an `IterableDataset`, which inherits a `__getitem__` that does not work."""
    return is_imported("torch") and isinstance(items, torch.utils.data.IterableDataset)


def seed_datapipe(items: Iterable[Any], seed: int) -> None:
    """Seed the shufflers of an `IterDataPipe`, which would draw from torch's global generator. Leave all else alone."""
    if is_imported("torch") and isinstance(items, torch.utils.data.IterDataPipe):
        torch.utils.data.graph_settings.apply_random_seed(items, torch.Generator().manual_seed(seed))


def is_node(items: object) -> bool:
    """Whether `items` is a node of torchdata."""
    return is_imported("torchdata.nodes") and isinstance(items, importlib.import_module("torchdata.nodes").BaseNode)


class NodeEpochs:
    """A node's state at the start of each epoch. A node counts epochs itself, by resets that follow an item."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._states: list[Any] = []

    def start_epoch(self, epoch: int) -> None:
        """Reset the node to the start of an epoch."""
        node, states = self._node, self._states
        while len(states) <= epoch:
            if states:
                node.reset(copy.deepcopy(states[-1]))
                next(node, None)
            node.reset()
            states.append(copy.deepcopy(node.state_dict()))
        node.reset(copy.deepcopy(states[epoch]))
