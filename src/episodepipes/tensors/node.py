"""A pipe as a node of torchdata."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Generic, Protocol, TypeVar

import torch
from torchdata.nodes import BaseNode

T = TypeVar("T", covariant=True)


class Resumable(Protocol[T]):
    """What a node needs of a pipe."""

    def __iter__(self) -> Iterator[T]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class PipeNode(BaseNode, Generic[T]):  # type: ignore[misc]
    """`reset()` starts the pipe's next iteration, and the node's state is the pipe's.

    torchdata's Prefetcher resets its source on a thread of its own, whose current device is the first, and not `gpu`.
    """

    def __init__(self, pipe: Resumable[T], gpu: int | None) -> None:
        super().__init__()
        self._pipe, self._gpu = pipe, gpu
        self._items: Iterator[T] = iter(())

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if initial_state is not None:
            self._pipe.load_state_dict(initial_state)
        with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
            self._items = iter(self._pipe)

    def next(self) -> T:
        return next(self._items)

    def get_state(self) -> dict[str, Any]:
        return self._pipe.state_dict()
