"""The view of `pack`."""

from dataclasses import replace

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.chain.demand import list_whole_episodes
from episodepipes.chain.fingerprint import mark_of, summarise
from episodepipes.chain.link import Place
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints, ranges
from episodepipes.core.packs import Pack, assign_rows
from episodepipes.core.windows import Items, Windows


def pack_view(place: Place, length: int, split: bool) -> View:
    """Rows of `length` steps. All are laid out up front, so the view can seek."""
    upstream = place.upstream(gathered=True)

    def lay_out() -> tuple[Windows, Ints]:
        episodes, lengths = list_whole_episodes(place.episodes(upstream), place, length)
        if not split and (too_long := lengths > length).any():
            raise DataError(
                f"{episodes.table[int(episodes.episode[lengths.argmax()])].location} has {lengths.max()} steps, and "
                f"{too_long.sum()} episodes in all are too long for pack({length}). Make the rows longer, pass "
                "split=True, or leave them out with filter."
            )
        counts = -(-lengths // length)
        owners, skipped = np.arange(len(counts)).repeat(counts), ranges(0 * counts, counts) * length
        sizes = np.minimum(lengths[owners] - skipped, length)
        pieces = replace(episodes[owners], start=episodes.start[owners] + skipped, lengths=sizes)
        rows = assign_rows(sizes, length)
        return pieces[rows.argsort(kind="stable")], np.append(0, np.bincount(rows).cumsum())

    pieces, bounds = place.once(lay_out)
    place.run.share(place.link, [pieces.table])

    def get(positions: Ints) -> Items:
        return [Pack(pieces[bounds[row] : bounds[row + 1]], length) for row in positions.tolist()]

    mark = mark_of("pack", {"length": length}, **summarise(pieces.table))
    return replace(upstream.renumbered(mark, get, len(bounds) - 1), table=pieces.table)
