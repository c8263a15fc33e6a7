"""Mapping positions to positions, which is all that `shuffle`, `take` and slices do."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from episodepipes.chain.context import Context, Positions
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Ordering, Place
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import Groups, View
from episodepipes.core.arrays import Array
from episodepipes.core.episode import Episode
from episodepipes.core.table import EpisodeTable

Order = Sequence[int] | Array | Positions

_ENDLESS = 2**62  # the size that `order` is told for an endless pipe


class Reordering(Ordering):
    """The operation behind `Reorder`."""

    constant: ClassVar[bool] = False
    _keeps_all_: ClassVar[bool] = False
    """Whether every item is sure to have a place in the order."""

    @abstractmethod
    def order(self, size: int, context: Context) -> Order: ...

    def _traits_(self, upstream: Traits) -> Traits:
        upstream.check_index(self._name_)
        if self.constant:
            return replace(upstream, windows=False)
        scattered = upstream.scattered or not upstream.catalogue
        return replace(upstream.as_drawn(self._name_), fixed=False, windows=False, scattered=scattered)

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream(unseen=place.unseen, gathered=place.gathered and self._keeps_all_)
        return reorder_view(self, upstream, place).resumed(start)


def reorder_view(stage: Reordering, upstream: View, place: Place) -> View:
    """The upstream's items in the stage's order. A table of episodes stays a table."""
    size = _ENDLESS if upstream.size is None else upstream.size
    context = replace(place.context(0, upstream), groups=upstream.groups)
    order = stage.order(size, context)
    if stage.constant and ("rng" in vars(context) or isinstance(order, Positions)):
        raise TypeError(f"{stage._name_} draws its order but sets constant = True; set constant = False.")
    positions = _as_positions(order, size, stage._name_)
    view = upstream.renumbered(
        mark_of(stage._name_, place.link.arguments),
        lambda places: upstream.get(positions.at(places)),
        None if place.link.traits.endless else positions.count,
    )
    if not isinstance(order, range) or order.step != 1:
        place.link.incoming.check_reordering(stage._name_)
    elif upstream.groups is not None:
        bounds = np.clip(upstream.groups.bounds - order.start, 0, positions.count)
        view = replace(view, groups=Groups(bounds, upstream.groups.stride))
    table = upstream.episodes
    if table is None and place.gathered and place.link.incoming.fixed and positions.count == size:
        table = place.once(lambda: _gather_episodes(upstream, place))  # or each epoch would make them again
        place.run.share(place.link, [] if table is None else [table])
    return view if table is None else view.with_episodes(table.take(positions.at(np.arange(positions.count))))


def _as_positions(order: Order, size: int, stage: str) -> Positions:
    if isinstance(order, Positions):
        return order
    if isinstance(order, range):
        ends, positions = [*order[:1], *order[-1:]], Positions(len(order), lambda at: order.start + order.step * at)
    else:
        listed = np.asarray(order)
        if listed.ndim != 1 or (listed.size and listed.dtype.kind not in "iu"):
            raise TypeError(f"{stage}.order must give a list of positions, not {listed.dtype} {list(listed.shape)}.")
        listed = listed.astype(np.int64, copy=False)
        ends, positions = [listed.min(), listed.max()] if len(listed) else [], Positions(len(listed), listed.take)
    if outside := [end for end in ends if not 0 <= end < size]:
        raise ValueError(f"{stage}.order gave the position {outside[0]}, in a pipe of {size} items.")
    return positions


def _gather_episodes(upstream: View, place: Place) -> EpisodeTable | None:
    """None if the items are no episodes, which the stage that needs episodes will report."""
    items = list(place.values(upstream))
    return EpisodeTable.of(items) if all(isinstance(item, Episode) for item in items) else None


class Sliced(Reordering):
    """`pipe[a:b]`."""

    _name_ = "slice"
    constant = True

    def __init__(self, some: slice) -> None:
        range(0)[some]  # refuses what is no slice of whole numbers
        self.start, self.stop, self.step = some.start, some.stop, some.step

    def order(self, size: int, context: Context) -> range:
        return range(size)[self.start : self.stop : self.step]

    def _traits_(self, upstream: Traits) -> Traits:
        upstream.check_index(self._name_, ", or use take()")
        if self.step not in (None, 1):
            upstream.check_reordering("A slice with a step")
        return super()._traits_(upstream)

    def __str__(self) -> str:
        return f"slice({self.start}, {self.stop}, {self.step})"
