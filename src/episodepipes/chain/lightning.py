"""Resuming under Lightning, which reads one batch ahead of training from any loader that has no length."""

import inspect
import sys
from typing import Any

from episodepipes.chain.cursor import Cursor


def find_fetcher() -> Any:
    """Lightning's reader of batches, if that is what is starting to iterate a pipe. Nothing public leads to it."""
    if not {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
        return None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname == "_PrefetchDataFetcher.__iter__":
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def holds_batch(cursor: Cursor) -> bool:
    """Whether the latest item has only reached Lightning's reader, and not yet the model."""
    fetcher = cursor.fetcher and cursor.fetcher()
    return bool(cursor.yielded and fetcher is not None and fetcher.batches)


class Sampler:
    """Lightning resumes a checkpoint from the end of an epoch in the next one, where the pipe would be empty.

    It names the epoch after it has made its iterator, which does not look at the cursor until it is first used.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def set_epoch(self, epoch: int) -> None:
        cursor = self._cursor
        if epoch <= cursor.epoch:
            return
        if not cursor.yielded:
            cursor.move(epoch, 0)
        elif holds_batch(cursor) and cursor.previous == cursor.start and cursor.fetcher is not None:
            iter(cursor.fetcher())  # the one batch that it has read is of the finished epoch
