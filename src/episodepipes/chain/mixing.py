"""Several pipes as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from textwrap import indent
from typing import Any, get_args

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.chain.demand import demand_at
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import BatchRows, Junction, Link, Place
from episodepipes.chain.live_mix import LiveMix
from episodepipes.chain.passes import Repeat, inner_pass
from episodepipes.chain.schedule import ROUND, Schedule, Until
from episodepipes.chain.traits import Tables, Traits
from episodepipes.chain.view import NOTHING, View
from episodepipes.core.arrays import Ints, grouped
from episodepipes.core.draws import GOLDEN, draw
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.packs import Pack
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Items, Windows
from episodepipes.runtime.job import later


@dataclass(eq=False)
class Mix(Junction):
    """The operation behind `mix`."""

    branches: Sequence[Link]
    weights: Sequence[float] | None
    until: Until
    per: int
    seed: int = 0

    _name_ = "mix"

    def __str__(self) -> str:
        pipes = "".join(f"{indent(str(link), '    ')},\n" for link in self.branches)
        per = "" if self.per == ROUND else f"per={self.per}, "
        return f"mix([\n{pipes}], {self.weights}, until={self.until!r}, {per}seed={self.seed})"

    def _repeat_branches(self) -> list[Link]:
        return [link if link.traits.endless else Link(Repeat(), link) for link in self.branches]

    def _traits_(self, upstream: Traits) -> Traits:
        each, again = [link.traits for link in self.branches], self._repeat_branches()
        for number, traits in enumerate(each):
            traits.check_reordering("mix")
            if not traits.sized and self.weights is None:
                raise TypeError(f"Pipe {number} has no length to weigh it by; give mix weights.")
            if not (traits.sized or traits.endless or self.until == "never"):
                raise TypeError(
                    f"After {traits.forward_only}, pipe {number} has no length, so mix cannot tell when it will end; "
                    'pass until="never", and end the epoch with take().'
                )
        # Each rank has a buffer of its own, which needs no shard.
        shared = [traits for traits in each if traits.live is None or traits.drawn or traits.sharded] or each
        if len({(traits.sharded, traits.balanced) for traits in shared}) > 1:
            raise TypeError("Some of mix's pipes are sharded and others not, or not alike; put one shard() after mix.")
        endless = self.until == "never" or all(traits.endless for traits in each)
        live = next((traits.live for traits in each if traits.live), None)
        return Traits(
            forward_only=next(filter(None, (link.traits.forward_only for link in again)), None),
            sized=not endless,
            endless=endless,
            fixed=False,
            steady=all(traits.steady for traits in each),
            catalogue=all(traits.catalogue for traits in each),
            scattered=any(traits.scattered for traits in each),
            weight=max(traits.weight for traits in each),
            span=each[0].span if len({traits.span for traits in each}) == 1 else None,
            drawn=any(traits.drawn or traits.live is None for traits in each),
            tables=min((link.traits.tables for link in again), key=get_args(Tables).index),
            sharded=shared[0].sharded,
            balanced=shared[0].balanced,
            blocking=any(traits.blocking for traits in each),
            bare_cuda=any(traits.bare_cuda for traits in each),
            live=live and live.then(self),
            workers=None if live else next(filter(None, (traits.workers for traits in each)), None),
        )

    def _open_(self, place: Place, start: int) -> View:
        # Each pipe has a pass of its own, or those with one seed would shuffle alike.
        rows, again = BatchRows(upset_by="mix"), place.once(self._repeat_branches, "again")
        own = [
            replace(place, pass_=inner_pass(place.pass_, number + 1), rows=rows) for number in range(len(self.branches))
        ]
        firsts = [self.open_first_pass(link, at) for link, at in zip(self.branches, own, strict=True)]
        sizes = [first.size if first else None for first in firsts]
        if 0 in sizes:
            raise DataError(f"Pipe {sizes.index(0)} of mix is empty.")
        views = [replace(at, link=link).open() for link, at in zip(again, own, strict=True)]
        shares = [Fraction(share or 0) for share in self.weights or sizes]
        phases = self.draw_phases(shares, place)
        schedule = Schedule(shares, place.key, self.per, phases)
        total = schedule.total_until(sizes, self.until)
        if total is not None and 0 in (counts := schedule.count_shares(total)):
            raise ValueError(
                f"Pipe {counts.index(0)} of mix never comes: its weight earns it no item in an epoch of {total}. "
                'Raise its weight, or pass until="never" and end the epoch with take().'
            )

        table = _join_tables([view.table for view in views], place)
        offsets = np.cumsum([0, *(len(view.table or ()) for view in views)]).tolist()

        def tag_source(number: int, items: Any) -> Any:
            if isinstance(items, Windows):
                tagged = items[:]
                tagged.source = np.full(len(items), number)
                if table is not None and items.table is views[number].table:
                    tagged.table, tagged.episode = table, items.episode + offsets[number]
                return tagged
            tag = partial(_tag_source, number)
            return [tag_source(number, item) if isinstance(item, Windows) else later(tag, item) for item in items]

        def get_items(number: int, places: Ints) -> Items:
            items: Items = tag_source(number, views[number].get(places))
            return items

        def get(positions: Ints) -> Items:
            owners, places = schedule.at(positions, total)
            return Windows.interleaved([(at, get_items(n, places[at])) for n, at in grouped(owners)])

        if table is None and place.link.traits.live:
            get = LiveMix(schedule, total, again, views, get_items, demand_at(place).other_episodes).get

        def close() -> None:
            for view in views:
                view.close()

        marks = [
            {**mark, "pipe": [number, *mark.get("pipe", ())]}
            for number, view in enumerate(views)
            for mark in (*view.order, *view.grouping)
        ]
        all_shares, first = sum(shares), views[0]
        rounded = [float(f"{float(share / all_shares):.9g}") for share in shares]  # so that 1:3 is also 0.1:0.3
        arguments = {"shares": rounded, "until": self.until, "per": self.per, "seed": self.seed}
        mark = mark_of("mix", arguments, rounded_anew=phases is not None)
        whole = replace(NOTHING, order=tuple(marks), rank=first.rank, world_size=first.world_size, close=close)
        mixed = replace(whole, table=table).renumbered(mark, get, total)
        if place.gathered and total is not None and all(link.traits.fixed for link in self.branches):
            tables = [first.episodes for first in firsts if first and first.episodes]
            if len(tables) == len(firsts):
                mixed = mixed.with_episodes(_mix_tables(tables, *schedule.at(np.arange(total), total)))
        return mixed.resumed(start)

    def open_first_pass(self, link: Link, place: Place) -> View | None:
        """The pass that a branch gives first, if that has a size."""
        return replace(place, link=link, pass_=inner_pass(place.pass_, 0)).open() if link.traits.sized else None

    def draw_phases(self, shares: Sequence[Fraction], place: Place) -> list[Fraction] | None:
        """For an endless mix with a pipe that earns less than an item a round, which rounding alike would starve.

        From one epoch to the next they advance by the golden ratio, which spreads them evenly. The first has none.
        """
        tiny = min(shares) * self.per < sum(shares)
        if not (tiny and place.link.traits.endless) or (place.epoch, place.pass_) == (0, 0):
            return None
        starts = draw(replace(place, epoch=0).key ^ 1, np.arange(len(shares))).tolist()
        return [Fraction((start + place.epoch * GOLDEN) % 2**64, 2**64) for start in starts]


def _mix_tables(tables: list[EpisodeTable], owners: Ints, places: Ints) -> EpisodeTable:
    """The episodes at these places of these tables, each of which starts again when it runs out."""
    sizes = np.array(list(map(len, tables)))
    joined = EpisodeTable.concatenate([table.relabel(source=number) for number, table in enumerate(tables)])
    return joined.take((sizes.cumsum() - sizes)[owners] + places % sizes[owners])


def _join_tables(tables: list[Any], place: Place) -> EpisodeTable | None:
    """One table for the windows of all pipes, which is the same as long as theirs are."""
    if None in tables:
        return None
    memo = place.link.memo
    if memo.get("parts") != tables:
        memo.update(parts=tables, joined=EpisodeTable.concatenate(tables))
    joined: EpisodeTable = memo["joined"]
    place.run.share(place.link, [joined])
    return joined


def _tag_source(number: int, item: Any) -> Any:
    if isinstance(item, Segment):
        return Segment(item.episode, item.start, item.length, item.masked, number, item.fresh)
    if isinstance(item, Episode):
        return replace(item, source=number)
    if isinstance(item, Pack):
        return replace(item, pieces=replace(item.pieces, source=np.full(len(item.pieces), number)))
    if isinstance(item, list) and item and isinstance(item[0], Segment | Episode | Pack):
        return [_tag_source(number, row) for row in item]
    return {**item, "source": number} if isinstance(item, dict) and "source" not in item else item
