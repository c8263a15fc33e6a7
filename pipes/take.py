"""A slice of a pipe."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from episodepipes.base.errors import none_or_at_least
from episodepipes.chain.context import Context
from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import Place
from episodepipes.chain.reorder import Reorder
from episodepipes.chain.reordering import reorder_view
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View


class take(Reorder):
    """Keep the first items, `take(stop)`, or a slice, `take(start, stop)`. As in a slice, `stop` may be past the end.

    It gives an endless pipe an epoch and a length.

    >>> import episodepipes as ep
    >>> list(ep.source(range(9)) | ep.take(2)), list(ep.source(range(9)) | ep.take(7, None))
    ([0, 1], [7, 8])
    """

    constant = True

    def __init__(self, *bounds: int | None) -> None:
        if len(bounds) not in (1, 2):
            raise TypeError("take needs a stop, or a start and a stop.")
        start, stop = (0, *bounds)[-2:]
        none_or_at_least(0, start=start)
        self.start = int(start or 0)
        none_or_at_least(self.start, stop=stop)
        self.stop = None if stop is None else int(stop)

    def __str__(self) -> str:
        return f"take({self.start}, {self.stop})" if self.start else f"take({self.stop})"

    def order(self, size: int, context: Context) -> range:
        return range(size)[self.start : self.stop]

    def _traits_(self, upstream: Traits) -> Traits:
        if upstream.endless and self.stop is not None:
            return replace(upstream, endless=False, sized=True, steady=True)
        return upstream

    def _open_(self, place: Place, start: int) -> View:
        upstream = place.upstream(unseen=place.unseen, rows=None if self.start else place.rows)

        def stream() -> Generator[Any, None, None]:
            with closing(place.before.items(upstream)) as items:
                yield from islice(items, self.start, self.stop)

        if place.link.traits.sized or not place.link.traits.forward_only:
            return reorder_view(self, upstream, place).resumed(start)
        return upstream.streamed(mark_of(self._name_, place.link.arguments), stream()).resumed(start)
