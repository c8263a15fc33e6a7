"""The fields of a key that has a clock of its own: stale cells are padding, and `seconds` are read between steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from episodepipes.core.arrays import Array, Ints, grouped
from episodepipes.core.clocks import SECOND
from episodepipes.core.column import Column
from episodepipes.core.episode import Episode, rate_of
from episodepipes.core.field import Field
from episodepipes.core.rows import Rows
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.reading.fields import Fields, name_anchor
from episodepipes.reading.gather import gather
from episodepipes.reading.key import Key, Request
from episodepipes.reading.plan import Cells, ReadPlan
from episodepipes.reading.sections import SplitKey
from episodepipes.reading.take import pad

_SAME_STEP = 0.05  # of a step, so that 0.033 s is one step at 30 Hz


def gather_fresh(
    key: Key, fields: Sequence[Field], cells: Sequence[Cells], request: Request
) -> list[tuple[Cells, Array]]:
    """`gather`, which also gives each field's cells without the stale ones.

    A key may only show that it has a clock once an episode is read, and is then read again.
    """
    if not key.timed:
        arrays = gather(key, fields, cells, request)
        if not key.timed:
            return list(zip(cells, arrays, strict=True))
    found = {}
    if stepped := [place for place, field in enumerate(fields) if field.seconds is None]:
        own, flags = [cells[place] for place in stepped], [Field(key.name)] * len(stepped)
        own = list(map(Cells.without_stale, own, gather(key.freshness(request), flags, own, request)))
        arrays = gather(key, [fields[place] for place in stepped], own, request)
        found = dict(zip(stepped, zip(own, arrays, strict=True), strict=True))
    return [found.get(k) or _gather_between(key, field, cells[k], request) for k, field in enumerate(fields)]


def _gather_between(key: Key, field: Field, nearest: Cells, request: Request) -> tuple[Cells, Array]:
    """Make a table with one step for each cell, and gather that. The `nearest` steps say where the episodes end."""
    shape = nearest.rows.shape
    steps = request.plan.cells(Field(field.key, pad=field.pad), np.zeros_like).rows
    real = np.ones(shape, bool) if nearest.real is None else nearest.real
    back = np.where(real, steps - nearest.rows, 0).ravel()  # the padding of an edge is that step itself
    later = np.where(real, np.rint(np.multiply(field.seconds or 0.0, SECOND)).astype(np.int64), 0).ravel()
    episodes, rows, fresh = list[Episode](), np.zeros(len(back), np.int64), np.ones(len(back), bool)
    first = 1
    for episode, own, places, found in _locate_cells(key, nearest, request):
        if (column := own._between_(found + back[places], later[places])) is None:
            if own._timed_:  # it has values only at its steps, and the nearest may lie in the future
                found = found - (-back[places] > later[places] / SECOND * rate_of(episode) + _SAME_STEP)
            column = Rows(own, np.maximum(found, 0))
            fresh[places] = found >= 0
        rows[places] = first + np.arange(len(places))
        fresh[places] &= column._fresh_(np.arange(len(places)))
        episodes.append(Episode(episode.id, len(places), {key.name: column}, location=episode.location))
        first += len(places) + 1
    if not episodes:
        return nearest, gather(key, [field], [nearest], request)[0]
    cells = Cells(rows.reshape(shape), nearest.real).without_stale(fresh.reshape(shape))
    lead = np.zeros(1, np.int64)
    request = request._replace(plan=ReadPlan(Windows(EpisodeTable.of(episodes), lead, lead, None)))
    (values,) = gather(Key(key.name, request, recurs=False), [replace(field, seconds=None)], [cells], request)
    return cells, values


def _locate_cells(key: Key, cells: Cells, request: Request) -> Iterator[tuple[Episode, Column, Ints, Ints]]:
    """For each episode that fills any cells: its column, their places in a line, and their steps."""
    if isinstance(key, SplitKey):
        for share in key.share_out([cells]):
            for episode, column, places, steps in _locate_cells(share.key, share.cells[0], share.request):
                yield episode, column, share.places[0][places], steps
        return
    plan, rows = request.plan, cells.rows.ravel()
    origins, filled = plan.origins(per_step=True), np.flatnonzero(rows)
    for place, own in grouped(origins.searchsorted(rows[filled], "right") - 1):
        yield plan.episode(place), key.column(plan, place), filled[own], rows[filled[own]] - origins[place]


def drop_unanchored(fields: Fields, plan: ReadPlan, gathered: dict[str, tuple[Key, Cells, Array]]) -> None:
    """A relative field is stale throughout a window whose first step has no fresh anchor."""
    for name in fields.converted:
        if name_anchor(name) in gathered and (stale := gathered[name_anchor(name)][1].stale) is not None:
            key, cells, values = gathered[name]
            pad(values, cells := cells.without_stale(~(stale[:, :1] if plan.time_first else stale[:, :, :1])))
            gathered[name] = key, cells, values


def unmasked(plan: ReadPlan, fields: Fields) -> ValueError:
    name, stale = next(iter(plan.stale.items()))
    key, row = fields.named[name].key, int(stale.any((1 if plan.time_first else 2, 3)).argmax())
    return ValueError(
        f'{plan.episode(int(plan.windows.episode[row])).location}: "{key}" has no fresh value at some steps, and the '
        f'batch has no mask to say so. Read it as ep.Field("{key}", mask="fresh"), or keep the mask= of collate. If it '
        f'is sent only when it changes, add ep.declare("{key}", on_change=True).'
    )
