"""A pipe in the forms that torchdata, DataLoader and trainers take."""

import operator
import pickle
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import cloudpickle
import numpy as np
import torch
from torch.utils.data import Dataset
from torchdata.nodes import BaseNode

from episodepipes.base.errors import DataWarning, Lines, StateError, at_least
from episodepipes.base.per_process import PerProcess
from episodepipes.chain.cursor import Cursor, check_arguments, differences, parsed, saved
from episodepipes.chain.link import Link
from episodepipes.chain.view import View
from episodepipes.runtime.run import Run

if TYPE_CHECKING:
    from episodepipes.chain.pipe import Pipe

T = TypeVar("T", covariant=True)


class PipeNode(BaseNode, Generic[T]):  # type: ignore[misc]
    """`reset()` starts the pipe's next iteration, and the node's state is the pipe's."""

    def __init__(self, pipe: "Pipe[T]") -> None:
        super().__init__()
        self._pipe = pipe
        self._items: Iterator[T] = iter(())
        # torchdata's Prefetcher resets its source on a thread of its own, where the current device is the first.
        self._gpu = pipe._current_gpu_() if torch.cuda.is_initialized() else None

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


class PipeDataset(Dataset[T]):
    """One epoch of a pipe, by position. For a pipe of batches, give the DataLoader `batch_size=None`."""

    def __init__(self, link: Link, epoch: int) -> None:
        self._link = link
        # The epoch, and whether it was asked for and is not yet begun. Shared, so as to reach persistent workers.
        self._shared = torch.tensor([epoch, False], device="cpu").share_memory_()
        self._opened: PerProcess[dict[int, tuple[Run, View]]] = PerProcess(dict)
        self._open()  # workers inherit the index, and bad input is reported here

    def set_epoch(self, epoch: int) -> None:
        """Give this epoch's order and draws from now on."""
        at_least(0, epoch=epoch)
        self._shared.numpy()[:] = epoch, True

    def state_dict(self) -> dict[str, Any]:
        """The epoch, which `StatefulDataLoader` saves beside its own position."""
        return saved(int(self._shared[0]), 0, self._open()[1].order, self._link.arguments)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on in the saved epoch, unless `set_epoch` has just asked for the one after it.

        `StatefulDataLoader` calls this only as its loop starts, so after the `set_epoch` that follows a finished epoch.
        """
        epoch, _, fingerprint = parsed(state)
        check_arguments(state, self._link.arguments)
        if self._shared.tolist() == [epoch + 1, True]:
            return
        size = self._open()[1].size
        self._shared[0] = epoch
        view = self._open()[1]
        if view.size != size:
            raise StateError(
                f"Epoch {epoch} has {view.size} items, but the loader has counted on {size}; call "
                f"dataset.set_epoch({epoch}) before iterating it."
            )
        if lines := differences(fingerprint, view.order):
            warnings.warn(Lines.of("The state was saved from other data or another order:", *lines), DataWarning, 2)

    def __getstate__(self) -> dict[str, Any]:
        """From Python 3.14 on, a DataLoader pickles its dataset for its workers, and a chain may hold lambdas."""
        return {**vars(self), "_link": cloudpickle.dumps(self._link)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _link=pickle.loads(state["_link"]))

    def _open(self) -> tuple[Run, View]:
        epoch, opened = int(self._shared[0]), self._opened.get()
        if epoch not in opened:
            while opened:
                opened.popitem()[1][0].close()
            run = Run(inline=True)
            weakref.finalize(self, run.workspace.close)
            opened[epoch] = run, self._link.open(run, epoch)
        return opened[epoch]

    def __len__(self) -> int:
        size = self._open()[1].size
        if size is None:
            raise TypeError("This dataset has no length: its pipe is endless. Add take().")
        return size

    def __getitem__(self, index: int) -> T:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[T]:
        run, view = self._open()
        self._shared[1] = False
        valid = range(2**62 if view.size is None else view.size)
        positions = np.array([valid[operator.index(index)] for index in indices], np.int64)
        return [run.perform(item) for item in view.get(positions)]


class Sampler:
    """Lightning resumes a checkpoint from the end of an epoch in the next one, where the pipe would be empty.

    It names the epoch after it has made its iterator, which does not look at the cursor until it is first used.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def set_epoch(self, epoch: int) -> None:
        if epoch > self._cursor.epoch and not self._cursor.yielded:
            self._cursor.move(epoch, 0)
