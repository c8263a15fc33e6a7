"""A chain of batches, made again so that each item is one row."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from episodepipes.chain.grouping import batch_view
from episodepipes.chain.link import Link, Operation, Place
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View


class _BatchesOfOne(Operation):
    """Stands in for `batch`. Whoever asks for single rows chooses their order, so no frame is decoded ahead."""

    _name_ = "batch"

    def _traits_(self, upstream: Traits) -> Traits:
        return replace(upstream, catalogue=False, windows=False, scattered=True)

    def _open_(self, place: Place, start: int) -> View:
        return batch_view(place, start, 1, drop_last=False, pad=False)


def with_batches_of_one(link: Link) -> Link:
    """The same chain with a batch size of 1. All stages after `batch` must keep its items and their order."""
    stage = link.stage
    if stage._name_ == "batch":
        return Link(_BatchesOfOne(), link.upstream)
    if not hasattr(stage, "apply") or link.upstream is None:  # no `Map`, which cannot be imported from here
        raise TypeError(
            f"dataset(rows=True) needs a pipe that ends in batch, collate and any stages that change each batch, but "
            f"this has {stage._name_} in the place of batch. Put batch() and collate() after that."
        )
    if getattr(stage, "time_first", False):
        raise TypeError("dataset(rows=True) takes each row from the first axis, so leave time_first out of collate.")
    return Link(stage, with_batches_of_one(link.upstream))


def take_only_row(batch: Any, name: str = "") -> Any:
    """A batch of one row without its first axis, through any dicts and tuples."""
    if isinstance(batch, Mapping):
        return {key: take_only_row(entry, key) for key, entry in batch.items()}
    if isinstance(batch, tuple):
        entries = [take_only_row(entry, name) for entry in batch]
        return batch._make(entries) if hasattr(batch, "_make") else tuple(entries)
    if tuple(getattr(batch, "shape", (len(batch),) if isinstance(batch, list) else ())[:1]) != (1,):
        raise TypeError(
            f'dataset(rows=True) needs the rows along the first axis of every entry, and "{name or "the batch"}" has '
            "no such axis. Leave it out, or make it in the loop."
        )
    return batch[0]
