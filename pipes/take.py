"""A slice of a pipe."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from episodepipes.base.errors import none_or_at_least
from episodepipes.chain.link import Place, Rows, Traits
from episodepipes.chain.stage import Passthrough
from episodepipes.chain.view import Groups, View


class take(Passthrough):
    """Keep the first items, `take(stop)`, or a slice, `take(start, stop)`. As in a slice, `stop` may be past the end.

    It gives an endless pipe an epoch and a length.

    >>> import episodepipes as ep
    >>> list(ep.source(range(9)) | ep.take(2)), list(ep.source(range(9)) | ep.take(7, None))
    ([0, 1], [7, 8])
    """

    _moves_only_ = True

    def __init__(self, *bounds: int | None) -> None:
        if len(bounds) not in (1, 2):
            raise TypeError("take needs a stop, or a start and a stop.")
        start, stop = (0, *bounds)[-2:]
        none_or_at_least(0, start=start)
        self.start = int(start or 0)
        none_or_at_least(self.start, stop=stop)
        self.stop = None if stop is None else int(stop)

    def _described_(self) -> str:
        return f"take({self.start}, {self.stop})" if self.start else f"take({self.stop})"

    def _traits_(self, upstream: Traits, depth: int) -> Traits:
        if upstream.endless and self.stop is not None:
            return replace(upstream, endless=False, sized=True, steady=True)
        return upstream

    def _rows_(self, rows: Rows) -> Rows:
        return super()._rows_(rows) if self.start else rows

    def _view_(self, upstream: View, place: Place) -> View:
        start, mark = self.start, f"take({self.start}, {self.stop})"

        def stream() -> Generator[Any, None, None]:
            with closing(place.before.items(upstream)) as items:
                yield from islice(items, start, self.stop)

        if not place.link.traits.sized and place.link.traits.forward_only:
            return upstream.streamed(mark, stream())
        ends = [end for end in (self.stop, upstream.size) if end is not None]
        size = max(min(ends) - start, 0) if ends else None
        view = upstream.renumbered(mark, lambda positions: upstream.get(positions + start), size)
        if upstream.groups is None:
            return view
        return replace(view, groups=Groups(np.clip(upstream.groups.bounds - start, 0, size), upstream.groups.stride))
