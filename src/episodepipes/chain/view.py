"""What a pipe is inside: one pass over its items, addressed by position."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from episodepipes.base.errors import StateError
from episodepipes.chain.fingerprint import Mark
from episodepipes.core.arrays import Ints
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Items


class Groups(NamedTuple):
    """Which consecutive positions are windows of one episode, and how many steps lie between two of them."""

    bounds: Ints
    stride: int


@dataclass(frozen=True)
class TableItems:
    """The `get` of a view whose items are a table's episodes."""

    table: EpisodeTable

    def __call__(self, positions: Ints) -> Items:
        return [self.table[place] for place in positions.tolist()]


@dataclass(frozen=True)
class ListedItems:
    """The `get` of a view whose items are those of a sequence."""

    items: Sequence[Any]

    def __call__(self, positions: Ints) -> Items:
        return [self.items[place] for place in positions.tolist()]


@dataclass(frozen=True, kw_only=True)
class View:
    """One pass over a pipe's items.

    A seekable view gives any positions below its size. Any other is asked for ascending positions, each at most
    once, and gives fewer items when it ends. An item may be a `Job` that nobody has run yet.
    """

    get: Callable[[Ints], Items]
    """A list, or `Windows`, which pass for a list of segments."""
    size: int | None = None
    """None if the view is endless or a stream."""
    origin: Callable[[Ints], Ints] = lambda positions: positions
    """Each position as it was before `shard`, `batch` and resuming. Draws hash this."""
    reached: Callable[[int], int] = lambda count: count
    """The position to save once so many items are delivered."""
    extent: int | None = None
    """How many saved positions the whole pass has."""
    spacing: int = 1
    """How many origins there are for each saved position: the world size, once a stage counts one rank's items."""
    row_spacing: int = 0
    """If the items are batches whose origin is their first row's: the origins from one row to the next."""
    order: tuple[Mark, ...] = ()
    """What the saved position depends on: the fingerprint."""
    grouping: tuple[Mark, ...] = ()
    """Batch and world sizes, which join `order` only if a later stage counts batches or one rank's items."""
    rank: int = 0
    world_size: int = 1
    groups: Groups | None = None
    table: EpisodeTable | None = None
    """Where the items' episodes come from, unless a later stage has changed them."""
    close: Callable[[], None] = lambda: None

    @property
    def episodes(self) -> EpisodeTable | None:
        """All items as a table, if that takes no work."""
        return self.get.table if isinstance(self.get, TableItems) else None

    def all_items(self) -> Sequence[Any]:
        """All items of a seekable view that ends, jobs left undone."""
        return self.get.items if isinstance(self.get, ListedItems) else list(self.get(np.arange(self.size or 0)))

    def with_episodes(self, table: EpisodeTable) -> "View":
        """The view with the table's episodes for its items, of which it has as many."""
        return replace(self, get=TableItems(table))

    def renumbered(self, mark: Mark, get: Callable[[Ints], Items], size: int | None) -> "View":
        """A view made from this one that counts positions anew; `mark` is what its order depends on."""
        rank, world_size = self.rank, self.world_size
        return View(
            get=get,
            size=size,
            origin=lambda positions: positions * world_size + rank,
            reached=lambda count: count if size is None else min(count, size),
            extent=size,
            spacing=world_size,
            order=(*self.order, *self.grouping, mark),
            rank=rank,
            world_size=world_size,
            table=self.table,
            close=self.close,
        )

    def listing(self, mark: Mark, items: Sequence[Any]) -> "View":
        """`renumbered`, for the items of a list."""
        return self.renumbered(mark, ListedItems(items), len(items))

    def streamed(self, mark: Mark, items: Generator[Any, None, None]) -> "View":
        """`renumbered`, for the items of a generator."""
        stream = Forward(items)
        return replace(self.renumbered(mark, stream.get, None), reached=stream.reached, close=items.close)

    def resumed(self, start: int) -> "View":
        """What is left of a renumbered view from `start` on."""
        if start == 0:
            return self

        def check() -> None:
            if (end := self.reached(start)) < start:
                raise StateError(f"The state is at position {start}, but this epoch ends at {end}.")

        def get(positions: Ints) -> Items:
            items = self.get(positions + start)
            check()  # a stream learns its end only by reaching it
            return items

        check()
        return replace(
            self,
            get=get,
            size=None if self.size is None else self.size - start,
            origin=lambda positions: self.origin(positions + start),
            reached=lambda count: self.reached(count + start),
            groups=None,
        )


NOTHING = View(get=lambda positions: [], size=0)
"""What a source is made from."""


class Forward:
    """Serves ascending positions from an iterable."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)
        self._seen = 0
        self._ended = False

    def get(self, positions: Ints) -> list[Any]:
        found = []
        for position in positions.tolist():
            for item in self._items:
                self._seen += 1
                if self._seen > position:
                    found.append(item)
                    break
            else:
                self._ended = True
                break
        return found

    def reached(self, count: int) -> int:
        # A count past the end can only follow a request past the end, so reading ahead does not change the answer.
        return min(count, self._seen) if self._ended else count


def find_bounds(counts: Ints, stage: str) -> Ints:
    """The first position of each item's parts, and the end."""
    if (counts < 0).any():
        raise ValueError(f"{stage}.count gave {counts.min()}.")
    return np.concatenate([[0], counts.cumsum()])


def locate_parts(bounds: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """The item whose part each position is, and which of its parts."""
    owners = bounds.searchsorted(positions, "right") - 1
    return owners, positions - bounds[owners]


def each(view: View, chunk: int, most: int) -> Generator[Any, None, None]:
    """A view's items in order, asked for `chunk` at a time, and then for more, up to `most`. Closes the view."""
    try:
        start = 0
        while view.size is None or start < view.size:
            stop = start + chunk if view.size is None else min(start + chunk, view.size)
            items = view.get(np.arange(start, stop))
            yield from items
            if len(items) < stop - start:
                return
            start, chunk = stop, min(2 * chunk, most)
    finally:
        view.close()
