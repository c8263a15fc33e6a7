"""Several pipes as one."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from textwrap import indent
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from episodepipes.base.errors import DataError, at_least, one_of
from episodepipes.chain.describe import chain_of
from episodepipes.chain.link import Link, Place, Tables, Traits
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.stage import Stage
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints, grouped
from episodepipes.core.draws import GOLDEN, draw
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Items, Windows
from episodepipes.pipes.repeat import inner_pass, repeat
from episodepipes.runtime.job import later

T = TypeVar("T")
Until = Literal["all", "first", "never"]

_ROUND = 256  # positions; saved states depend on it


def mix(
    pipes: Sequence[Pipe[T]],
    weights: Sequence[float] | None = None,
    *,
    until: Until = "all",
    per: int = _ROUND,
    seed: int = 0,
) -> Pipe[T]:
    """Take from each pipe in proportion to `weights`, or to its length, in a random order that keeps each pipe's own.

    A pipe that runs out starts a new pass, with new shuffles. `until` says when the epoch ends: once "all" pipes have
    been gone through, just before the "first" would start again, or "never". Without weights, every item comes once.
    `collate` gives each row's place in `pipes` as "source", and so does a mix of batches.

    The proportions hold, but for rounding, in every `per` items. Give the batch size to have them in every batch.

    >>> import episodepipes as ep
    >>> letters = list(ep.mix([ep.source("a b c d".split()), ep.source(["z"])], [2, 1]))
    >>> sorted(letters), [letter for letter in letters if letter != "z"]
    (['a', 'b', 'c', 'd', 'z', 'z'], ['a', 'b', 'c', 'd'])
    """
    if not isinstance(pipes, Sequence) or not pipes or not all(isinstance(pipe, Pipe) for pipe in pipes):
        raise TypeError("mix takes a list of one or more pipes.")
    if weights is not None and (len(weights) != len(pipes) or not all(0 < w < math.inf for w in weights)):
        raise ValueError(f"mix needs one weight above 0 for each of its {len(pipes)} pipes, not {list(weights)}.")
    one_of(("all", "first", "never"), until=until)
    at_least(1, per=per)
    at_least(0, seed=seed)
    return Pipe(Link(_Mix(list(pipes), weights, until, int(per), seed), None))


class _Schedule:
    """Which pipe fills a position, with which of its items, in constant time.

    After any whole round, each pipe has given its share to within a few items. Within a round the order is random,
    so that no rank, which takes every W-th position, falls in with a pattern.
    """

    def __init__(self, shares: Sequence[Fraction], key: int, per: int, phases: Sequence[Fraction] | None) -> None:
        """Counts are rounded down, after adding each pipe's phase, in [0, 1), if there are any."""
        self._key, self._per = key, per
        # A pipe's count is its part of what the earlier ones leave. With phases, the smallest come first, as the
        # rounding of a large pipe would swamp them.
        order = sorted(range(len(shares)), key=shares.__getitem__) if phases else range(len(shares))
        self._parts, left = [], sum(shares)
        for number in order:
            above, below = (shares[number] / left).as_integer_ratio()
            self._parts.append((number, above, int(phases[number] * below) if phases else 0, below))
            left -= shares[number]

    def given(self, total: int) -> list[int]:
        """Each pipe's count among so many items. None of the counts ever falls as the total rises."""
        counts = [0] * len(self._parts)
        for number, above, phase, below in self._parts:
            counts[number] = (total * above + phase) // below
            total -= counts[number]
        return counts

    def total_until(self, sizes: Sequence[int | None], until: Until) -> int | None:
        finite = [(number, size) for number, size in enumerate(sizes) if size is not None]
        if until == "never" or not finite:
            return None

        def ended(total: int) -> bool:
            given = self.given(total + (until == "first"))
            if until == "first":
                return any(given[number] > size for number, size in finite)
            return all(given[number] >= size for number, size in finite)

        return bisect_left(range(2**62), True, key=ended)

    def at(self, positions: Ints, total: int | None) -> tuple[Ints, Ints]:
        owners, places = np.empty_like(positions), np.empty_like(positions)
        for number, chosen in grouped(positions // self._per):
            start = number * self._per
            stop = start + self._per if total is None else min(start + self._per, total)
            before = np.array(self.given(start))
            counts = self.given(stop) - before
            turns = np.repeat(np.arange(len(before)), counts)[np.argsort(draw(self._key, np.arange(start, stop)))]
            ranks = np.argsort(np.argsort(turns, kind="stable"))  # of each turn, once they are listed pipe by pipe
            within = positions[chosen] - start
            owners[chosen] = own = turns[within]
            places[chosen] = (before - (counts.cumsum() - counts))[own] + ranks[within]
        return owners, places


class _Mix(Stage[Any, Any]):
    _name_ = "mix"

    def __init__(
        self, pipes: list[Pipe[Any]], weights: Sequence[float] | None, until: Until, per: int, seed: int
    ) -> None:
        self._once = [pipe._link_ for pipe in pipes]
        self._again = [link if link.traits.endless else Link(repeat(), link) for link in self._once]
        self._weights = None if weights is None else [Fraction(float(weight)) for weight in weights]
        self._until, self._per, self.seed = until, per, seed
        self._options = f"until={until!r}, {'' if per == _ROUND else f'per={per}, '}seed={seed}"

    def _sources_(self) -> Sequence[Link]:
        return self._once

    def _described_(self) -> str:
        pipes = "".join(f"{indent(chain_of(link), '    ')},\n" for link in self._once)
        weights = None if self._weights is None else [float(weight) for weight in self._weights]
        return f"mix([\n{pipes}], {weights}, {self._options})"

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        each = [link.traits for link in self._once]
        for number, traits in enumerate(each):
            traits.check_reordering("mix")
            if not traits.sized and self._weights is None:
                raise TypeError(f"Pipe {number} has no length to weigh it by; give mix weights.")
            if not (traits.sized or traits.endless or self._until == "never"):
                raise TypeError(
                    f"After {traits.forward_only}, pipe {number} has no length, so mix cannot tell when it will end; "
                    'pass until="never", and end the epoch with take().'
                )
        # Each rank has a buffer of its own, which needs no shard.
        shared = [traits for traits in each if traits.live is None or traits.drawn or traits.sharded] or each
        if len({(traits.sharded, traits.balanced) for traits in shared}) > 1:
            raise TypeError("Some of mix's pipes are sharded and others not, or not alike; put one shard() after mix.")
        endless = self._until == "never" or all(traits.endless for traits in each)
        live = next((traits.live for traits in each if traits.live), None)
        return Traits(
            forward_only=next(filter(None, (link.traits.forward_only for link in self._again)), None),
            sized=not endless,
            endless=endless,
            fixed=False,
            steady=all(traits.steady for traits in each),
            catalogue=all(traits.catalogue for traits in each),
            scattered=any(traits.scattered for traits in each),
            weight=max(traits.weight for traits in each),
            span=each[0].span if len({traits.span for traits in each}) == 1 else None,
            drawn=any(traits.drawn or traits.live is None for traits in each),
            tables=min((link.traits.tables for link in self._again), key=get_args(Tables).index),
            sharded=shared[0].sharded,
            balanced=shared[0].balanced,
            blocking=any(traits.blocking for traits in each),
            bare_cuda=any(traits.bare_cuda for traits in each),
            live=live and live._replace(stages=None),
            workers=None if live else next(filter(None, (traits.workers for traits in each)), None),
        )

    def _view_(self, upstream: View, place: Place) -> View:
        # Each pipe has a pass of its own, or those with one seed would shuffle alike.
        rows = self._rows_(place.rows)
        own = [
            replace(place, pass_=inner_pass(place.pass_, number + 1), rows=rows) for number in range(len(self._once))
        ]
        sizes = [_first_size(link, at) for link, at in zip(self._once, own, strict=True)]
        if 0 in sizes:
            raise DataError(f"Pipe {sizes.index(0)} of mix is empty.")
        views = [replace(at, link=link).opened() for link, at in zip(self._again, own, strict=True)]
        shares = self._weights or [Fraction(size or 0) for size in sizes]
        phases = _phases(shares, self._per, place)
        schedule = _Schedule(shares, place.key, self._per, phases)
        total = schedule.total_until(sizes, self._until)
        if total is not None and 0 in (counts := schedule.given(total)):
            raise ValueError(
                f"Pipe {counts.index(0)} of mix never comes: its weight earns it no item in an epoch of {total}. "
                'Raise its weight, or pass until="never" and end the epoch with take().'
            )

        table = self._joined([view.table for view in views], place)
        offsets = np.cumsum([0, *(len(view.table or ()) for view in views)]).tolist()

        def tagged(number: int, items: Any) -> Any:
            if isinstance(items, Windows):
                items = replace(items, source=np.full(len(items), number))
                joins = table is not None and items.table is views[number].table
                return replace(items, table=table, episode=items.episode + offsets[number]) if joins else items
            tag = partial(_tagged, number)
            return [tagged(number, item) if isinstance(item, Windows) else later(tag, item) for item in items]

        def get(positions: Ints) -> Items:
            owners, places = schedule.at(positions, total)
            return Windows.interleaved([(at, tagged(n, views[n].get(places[at]))) for n, at in grouped(owners)])

        def close() -> None:
            for view in views:
                view.close()

        marks = [f"pipe {n}: {mark}" for n, view in enumerate(views) for mark in (*view.order, *view.grouping)]
        all_shares, first = sum(shares), views[0]
        shown = ", ".join(f"{float(share / all_shares):.9g}" for share in shares)
        whole = replace(
            upstream, order=tuple(marks), rank=first.rank, world_size=first.world_size, table=table, close=close
        )
        mark = f"mix([{shown}], {self._options})"
        return whole.renumbered(f"{mark}, rounded anew" if phases else mark, get, total)

    def _joined(self, tables: list[Any], place: Place) -> EpisodeTable | None:
        """One table for the windows of all pipes, which is the same as long as theirs are."""
        if None in tables:
            return None
        memo = place.link.memo
        if memo.get("parts") != tables:
            memo.update(parts=tables, joined=EpisodeTable.concatenate(tables))
        joined: EpisodeTable = memo["joined"]
        place.run.share(place.link, [joined])
        return joined


def _first_size(link: Link, place: Place) -> int | None:
    """The size of the pass that `repeat` gives first."""
    if not link.traits.sized:
        return None
    pass_ = inner_pass(place.pass_, 0) if place.rules.fair_mix else place.pass_
    return replace(place, link=link, pass_=pass_).opened().size


def _phases(shares: Sequence[Fraction], per: int, place: Place) -> list[Fraction] | None:
    """For an endless mix with a pipe that earns less than an item a round, which rounding alike would starve.

    From one epoch to the next they advance by the golden ratio, which spreads them evenly. The first has none.
    """
    tiny = min(shares) * per < sum(shares)
    if not (tiny and place.link.traits.endless and place.rules.fair_mix) or (place.epoch, place.pass_) == (0, 0):
        return None
    starts = draw(replace(place, epoch=0).key ^ 1, np.arange(len(shares))).tolist()
    return [Fraction((start + place.epoch * GOLDEN) % 2**64, 2**64) for start in starts]


def _tagged(number: int, item: Any) -> Any:
    if isinstance(item, Segment):
        return Segment(item.episode, item.start, item.length, item.masked, number, item.fresh)
    if isinstance(item, Episode):
        return replace(item, source=number)
    if isinstance(item, list) and item and isinstance(item[0], Segment | Episode):
        return [_tagged(number, row) for row in item]
    return {**item, "source": number} if isinstance(item, dict) and "source" not in item else item
