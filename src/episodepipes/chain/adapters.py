"""A pipe's items by position, which `pipe.dataset()` gives to a DataLoader."""

import operator
import pickle
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from episodepipes.base.errors import StateError, at_least
from episodepipes.base.per_process import PerProcess
from episodepipes.chain.link import Link
from episodepipes.chain.migrations import ADVICE, chain_of_era
from episodepipes.chain.single_rows import take_only_row, with_batches_of_one
from episodepipes.chain.state import State, write_fingerprint, write_state
from episodepipes.chain.view import View
from episodepipes.runtime.run import Run
from episodepipes.tensors.workers import share_integers

T = TypeVar("T", covariant=True)

_EPOCH, _ASKED, _ERA = range(3)
"""What a dataset shares: its epoch, whether that was asked for and is not yet begun, and the era of its order."""


class EpochItems(Generic[T]):
    """The inside of a `PipeDataset`: one epoch of a pipe by position, and which epoch that is."""

    def __init__(self, link: Link, epoch: int, era: int, rows: bool) -> None:
        self._link, self._rows = with_batches_of_one(link) if rows else link, rows
        # Shared, so as to reach persistent workers.
        self._shared = share_integers([epoch, False, era])
        self._opened: PerProcess[dict[tuple[int, int], tuple[Run, View]]] = PerProcess(dict)
        self._open()  # workers inherit the index, and bad input is reported here

    @property
    def _epoch(self) -> int:
        return int(self._shared[_EPOCH])

    @property
    def _era(self) -> int:
        return int(self._shared[_ERA])

    def set_epoch(self, epoch: int) -> None:
        """Give this epoch's order and draws from now on."""
        at_least(0, epoch=epoch)
        era = self._era if epoch == self._epoch else 0
        self._shared.numpy()[:] = epoch, True, era

    def state_dict(self) -> dict[str, Any]:
        """The epoch, which `StatefulDataLoader` saves beside its own position."""
        _, view = self._open()
        return write_state(write_fingerprint(self._link, view, self._era, by_batches=True), self._era, self._epoch, 0)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on in the saved epoch, unless `set_epoch` has just asked for the one after it.

        `StatefulDataLoader` calls this only as its loop starts, so after the `set_epoch` that follows a finished epoch.
        """
        saved = State.parse(state)
        if saved.position:
            raise StateError("This is a pipe's state, and a dataset has no position to take; load it into the pipe.")
        if self._shared[_ASKED] and self._epoch == saved.epoch + 1:
            return
        with Run(inline=True) as run:
            era = saved.find_era(self._link, lambda link: link.open(run, saved.epoch), by_batches=True)
            size = chain_of_era(self._link, era).open(run, saved.epoch).size
        _, counted = self._open()
        if size != counted.size:
            cure = f"call dataset.set_epoch({saved.epoch}) before iterating it{ADVICE if era else ''}"
            raise StateError(
                f"Epoch {saved.epoch} has {size} items, but the loader has counted on {counted.size}; {cure}."
            )
        self._shared[_EPOCH], self._shared[_ERA] = saved.epoch, era

    def __getstate__(self) -> dict[str, Any]:
        """From Python 3.14 on, a DataLoader pickles its dataset for its workers, and a chain may hold lambdas."""
        return {**vars(self), "_link": cloudpickle.dumps(self._link)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _link=pickle.loads(state["_link"]))

    def _open(self) -> tuple[Run, View]:
        epoch, era, opened = self._epoch, self._era, self._opened.get()
        if (epoch, era) not in opened:
            while opened:
                _, (run, _) = opened.popitem()
                run.close()
            run = Run(inline=True)
            weakref.finalize(self, run.workspace.close)
            opened[epoch, era] = run, chain_of_era(self._link, era).open(run, epoch)
        return opened[epoch, era]

    def __len__(self) -> int:
        size = self._open()[1].size
        if size is None:
            raise TypeError("This dataset has no length: its pipe is endless. Add take().")
        return size

    def make_items(self, indices: Sequence[int]) -> list[T]:
        run, view = self._open()
        self._shared[_ASKED] = False
        valid = range(2**62 if view.size is None else view.size)
        positions = np.array([valid[operator.index(index)] for index in indices], np.int64)
        items = view.get(positions)
        if not self._rows:
            return [run.perform(item) for item in items]
        return [take_only_row(batch) for batch in run.perform_together(list(items))]
