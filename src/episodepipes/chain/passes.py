"""Several passes as one epoch."""

import itertools
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError, StateError, none_or_at_least
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Operation, Place
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints, grouped
from episodepipes.core.windows import Items, Windows

_EMPTY = "repeat() would never yield: the pipe before it is empty."


def inner_pass(outer: int, number: int) -> int:
    """Keeps apart the passes of a repeat within a repeat."""
    return (outer * (2**32 + 15) + number) % 2**64


@dataclass(eq=False)
class Repeat(Operation):
    """The operation behind `repeat`, which `mix` uses too."""

    count: int | None = None

    _name_ = "repeat"

    def __post_init__(self) -> None:
        none_or_at_least(1, count=self.count)

    def _traits_(self, upstream: Traits) -> Traits:
        if upstream.endless:
            raise TypeError("This pipe is endless already, so repeat would never start a second pass.")
        if not (upstream.sized and upstream.steady):
            upstream = replace(upstream.as_stream("repeat over passes of unknown length"), workers=upstream.workers)
        if upstream.tables == "one a pass":
            upstream = replace(upstream, tables="none")  # a batch may span two passes
        endless = self.count is None
        return replace(upstream, endless=endless, sized=upstream.sized and not endless, windows=False)

    def _open_(self, place: Place, start: int) -> View:
        def open_pass(number: int, start: int = 0) -> View:
            pass_ = inner_pass(place.pass_, number)
            return replace(place, pass_=pass_, turn=place.turn * (self.count or 1) + number).upstream(
                start, unseen=place.unseen, rows=place.rows
            )

        def stream() -> Generator[Any, None, None]:
            for number in itertools.islice(itertools.count(), self.count):
                empty = True
                with closing(place.before.items(open_pass(number) if number else whole)) as items:
                    for item in items:
                        empty = False
                        yield item
                if empty and self.count is None:
                    raise DataError(_EMPTY)

        whole, mark, incoming = open_pass(0), mark_of("repeat", {"count": self.count}), place.link.incoming
        if not (incoming.sized and incoming.steady):
            return whole.streamed(mark, stream()).resumed(start)
        if whole.size == 0 and self.count is None:
            raise DataError(_EMPTY)
        passes = _Passes(whole, open_pass, start, self.count, keep=1 if incoming.forward_only else 16)
        view = replace(passes.view(), order=(*whole.order, mark))
        if place.gathered and incoming.fixed and view.size and whole.episodes:
            return view.with_episodes(whole.episodes.take(np.arange(start, start + view.size) % len(whole.episodes)))
        return view


class _Passes:
    """Passes of one size, end to end. The saved position is theirs, plus `extent` for each pass gone by."""

    def __init__(self, whole: View, open_pass: Callable[..., View], start: int, count: int | None, keep: int) -> None:
        assert whole.size is not None and whole.extent is not None
        self._whole, self._open_pass, self._count, self._keep = whole, open_pass, count, keep
        self._size, self._extent = max(whole.size, 1), whole.extent
        if count is not None and start > count * whole.extent:
            raise StateError(f"The state is at position {start}, but this epoch ends at {count * whole.extent}.")
        self._first, within = divmod(start, max(whole.extent, 1))
        self._rest = open_pass(self._first, within) if start else whole  # what is left of the first pass
        self._rest_size = self._rest.size or 0
        self._views = {self._first: self._rest}

    def view(self) -> View:
        whole, count = self._whole, self._count
        return replace(
            whole,
            get=self._get,
            size=None if count is None else self._rest_size + (count - self._first - 1) * (whole.size or 0),
            origin=self._origin,
            reached=self._find_position,
            extent=None if count is None else count * self._extent,
            groups=None,
            close=self._close,
        )

    def _split(self, positions: Ints) -> tuple[Ints, Ints]:
        """Each position's pass, and its place in that pass."""
        later, within = np.divmod(positions - self._rest_size, self._size)
        early = positions < self._rest_size
        return np.where(early, self._first, self._first + 1 + later), np.where(early, positions, within)

    def _get(self, positions: Ints) -> Items:
        numbers, within = self._split(positions)
        return Windows.interleaved([(chosen, self._view(n).get(within[chosen])) for n, chosen in grouped(numbers)])

    def _view(self, number: int) -> View:
        if number not in self._views:
            if len(self._views) >= self._keep:
                self._views.pop(next(iter(self._views))).close()
            self._views[number] = self._rest if number == self._first else self._open_pass(number)
            if number != self._first and (size := self._views[number].size) != self._whole.size:
                raise ValueError(
                    f"One pass has {self._whole.size} items and another {size}. A Reorder must give as many positions "
                    "in every pass; for a count that is drawn, write a Stream."
                )
        return self._views[number]

    def _origin(self, positions: Ints) -> Ints:
        numbers, within = self._split(positions)
        inside = np.where(numbers == self._first, self._rest.origin(within), self._whole.origin(within))
        return numbers * self._extent * self._whole.spacing + inside

    def _find_position(self, count: int) -> int:
        if count <= self._rest_size:
            return self._first * self._extent + self._rest.reached(count)
        later, within = divmod(count - self._rest_size, self._size)
        position = (self._first + 1 + later) * self._extent + self._whole.reached(within)
        return position if self._count is None else min(position, self._count * self._extent)

    def _close(self) -> None:
        while self._views:
            self._views.popitem()[1].close()
