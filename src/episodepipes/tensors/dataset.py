"""A pipe as a map-style `Dataset`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from torch.utils.data import Dataset

T = TypeVar("T", covariant=True)


class IndexedEpoch(Protocol):
    """What a dataset needs of a pipe."""

    def __len__(self) -> int: ...
    def make_items(self, indices: Sequence[int]) -> list[Any]: ...
    def set_epoch(self, epoch: int) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class PipeDataset(Dataset[T]):
    """One epoch of a pipe, by position. For a pipe of batches, give the DataLoader `batch_size=None`."""

    def __init__(self, items: IndexedEpoch) -> None:
        self._items = items

    def set_epoch(self, epoch: int) -> None:
        """Give this epoch's order and draws from now on."""
        self._items.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, which `StatefulDataLoader` saves beside its own position."""
        return self._items.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on in the saved epoch, unless `set_epoch` has just asked for the one after it."""
        self._items.load_state_dict(state)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> T:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[T]:
        return self._items.make_items(indices)
