"""Taking items some at a time: a round of one for each rank, or a batch. A saved position still counts single items."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from episodepipes.chain.fingerprint import mark_of
from episodepipes.chain.link import BatchRows, Place
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.packs import Pack
from episodepipes.core.windows import Items, Windows
from episodepipes.runtime.job import later, together

Remainder = Literal["drop", "pad", "uneven"]


def shard_view(place: Place, start: int, rank: int, world: int, remainder: Remainder) -> View:
    """The items of one rank among `world`."""
    upstream = place.upstream(start, unseen=place.unseen, rows=replace(place.rows, ranks=place.rows.ranks * world))
    total = upstream.size
    least = {"drop": world, "pad": 1, "uneven": rank + 1}[remainder]  # items that a last round must have
    arguments = {"remainder": remainder, "world_size": world}
    if remainder == "uneven":
        arguments["rank"] = rank

    def seek(positions: Ints) -> Items:
        wanted = positions * world + rank
        if total is None or (wanted < total).all():
            return upstream.get(wanted)
        items = upstream.get(np.minimum(wanted, total - 1))
        return [later(_mask_item, item) if over else item for item, over in zip(items, wanted >= total, strict=True)]

    def stream(positions: Ints) -> Items:
        """Reads whole rounds, so that all ranks find the end of the stream together."""
        rounds = (list(upstream.get(np.arange(start, start + world))) for start in (positions * world).tolist())
        return [row[rank] if rank < len(row) else later(_mask_item, row[-1]) for row in rounds if len(row) >= least]

    view = replace(
        upstream,
        get=stream if total is None and place.link.incoming.forward_only else seek,
        size=None if total is None else (total + world - least) // world,
        origin=lambda positions: upstream.origin(positions * world + rank),
        reached=lambda count: upstream.reached(count * world),
        grouping=(*upstream.grouping, mark_of("shard", arguments)),
        rank=upstream.rank + rank * upstream.world_size,
        world_size=upstream.world_size * world,
        groups=None,
    )
    table = upstream.episodes
    return view if table is None else view.with_episodes(table.take(np.arange(view.size or 0) * world + rank))


def _mask_item(item: Any) -> Any:
    if isinstance(item, Segment):
        return replace(item, masked=True)
    if isinstance(item, Episode):
        return Segment(item, 0, len(item), masked=True)
    if isinstance(item, Windows):
        return replace(item, masked=np.ones(len(item), bool))
    if isinstance(item, Pack):
        return replace(item, pieces=_mask_item(item.pieces))
    if isinstance(item, list):
        return [_mask_item(row) for row in item]
    raise TypeError(f"Padding can mask segments, not {type(item).__name__}; put shard and batch before collate.")


def _fill_batch(rows: Items, size: int) -> Items:
    """Add masked copies of the last row, up to `size` rows."""
    if len(rows) == size:
        return rows
    if not isinstance(rows, Windows):
        return [*rows, *[later(_mask_item, rows[-1])] * (size - len(rows))]
    filled, added = rows[np.minimum(np.arange(size), len(rows) - 1)], np.arange(size) >= len(rows)
    return replace(filled, masked=added if filled.masked is None else added | filled.masked)


def batch_view(place: Place, start: int, size: int, drop_last: bool, pad: bool) -> View:
    """Lists of `size` items. Windows that go straight to `collate` stay arrays."""
    upstream = place.upstream(start, rows=BatchRows(size, place.rows.ranks))
    total = upstream.size
    least = size if drop_last else 1

    def rows_of(positions: Ints) -> Iterable[Items]:
        if len(positions) == 1:
            start = int(positions[0]) * size
            return [upstream.get(np.arange(start, start + size if total is None else min(start + size, total)))]
        wanted = (positions[:, None] * size + np.arange(min(size, total or size))).ravel()
        items = upstream.get(wanted if total is None else wanted[wanted < total])
        counts = np.full(len(positions), size) if total is None else np.minimum(size, total - positions * size)
        return (items[start:stop] for start, stop in pairwise([0, *counts.cumsum().tolist()]))

    def get(positions: Ints) -> list[Any]:
        full = [_fill_batch(rows, size) if pad else rows for rows in rows_of(positions) if len(rows) >= least]
        return [rows if type(rows) is Windows and place.unseen else together(list(rows)) for rows in full]

    return replace(
        upstream,
        get=get,
        size=None if total is None else (total + size - least) // size,
        origin=lambda positions: upstream.origin(positions * size),
        reached=lambda count: upstream.reached(count * size),
        grouping=(*upstream.grouping, mark_of("batch", {"size": size, "drop_last": drop_last})),
        row_spacing=0 if upstream.row_spacing else upstream.world_size,
        groups=None,
    )
