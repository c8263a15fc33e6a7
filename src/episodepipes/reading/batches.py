"""The entries of a batch, as tensors or arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from episodepipes.base.errors import DataError
from episodepipes.base.session import current_totals
from episodepipes.core.arrays import Array, Layout
from episodepipes.core.blocks.batch import current_cache
from episodepipes.core.draws import draw
from episodepipes.core.dtypes import is_bfloat16
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field
from episodepipes.core.goal import Goal
from episodepipes.core.origins import write_note
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.libraries import torch
from episodepipes.reading.fields import Fields, TableKeys
from episodepipes.reading.goals import targets_of
from episodepipes.reading.key import Key, Request
from episodepipes.reading.origins import trace_origin
from episodepipes.reading.plan import Cells, ReadPlan, Targets
from episodepipes.reading.takes import Entry, Layouts, Takes
from episodepipes.reading.timed import drop_unanchored, gather_fresh
from episodepipes.tensors.values import to_tensor


def read_entries(fields: Fields, keys: TableKeys, request: Request, layouts: Layouts) -> dict[str, Entry]:
    """The entries of each field, and of its mask and distance. Records each field's layout."""
    plan = request.plan
    if keys.takes is not None and (taken := keys.takes.take(fields.named, plan)) is not None:
        layouts.update(keys.takes.layouts)
        return taken
    totals = current_totals()
    targets = _draw_targets(fields, keys, request) if fields.goals else {}
    gathered: dict[str, tuple[Key, Cells, Array]] = {}
    for key_name, own in fields.by_key.items():
        began, key, listed = perf_counter(), keys.key(key_name, fields, request), list(own.values())
        cells = [key.cells(plan, field, targets) for field in listed]
        for name, (some, values) in zip(own, gather_fresh(key, listed, cells, request), strict=True):
            gathered[name] = key, some, values
        totals["key", key_name] += perf_counter() - began
    drop_unanchored(fields, plan, gathered)
    keys.convert(fields, plan, gathered)
    found: dict[str, Any] = dict.fromkeys(fields.named)
    for name, field in fields.named.items():
        key, some, values = gathered[name]
        layouts[name] = values.shape[4:], values.dtype, key.per_step
        if (finish := keys.finishers.get((name, values.dtype))) is None:
            finish = keys.finishers[name, values.dtype] = _choose_finish(name, field, request, values)
        if field.stack and values.ndim > 4:
            values = values.reshape(*values.shape[:3], values.shape[3] * values.shape[4], *values.shape[5:])
        found[name] = plan.squeeze(values, key.per_step, field.offsets), finish
        if field.mask is not None:
            mask = np.ones(some.rows.shape, bool) if some.real is None else some.real.copy()
            found[field.mask] = plain_entry(plan.squeeze(mask, key.per_step, field.offsets), request)
        elif some.stale is not None:
            plan.stale[name] = some.stale
        if field.distance is not None and field.goal:
            found[field.distance] = plain_entry(plan.squeeze(plan.distances(targets[field.goal])), request)
    if keys.takes is None and plan.addresses.whole is not None:
        takes = Takes(fields.named, layouts)
        if all(takes.add(name, gathered[name][0], found[name][1]) for name in fields.named):
            keys.takes = takes
    return found


def plain_entry(values: Array, request: Request) -> Entry:
    """An entry of numbers that come from no key."""
    return values, torch.from_numpy if request.tensors else np.asarray


def raise_beginnings(found: dict[str, Entry], names: list[str], request: Request) -> None:
    """Make these entries true where a row of consecutive windows starts anew, and add those that are absent."""
    for name in names:
        fresh = request.plan.squeeze(request.plan.beginnings())
        if name in found:
            flags, _ = found[name]
            flags[fresh] = 1
        else:
            found[name] = plain_entry(fresh, request)


def read_every_step(episode: Episode, named: Mapping[str, Field], size: int) -> Iterator[tuple[int, dict[str, Array]]]:
    """The entries and "mask" of each step of an episode, `size` at a time, each part with the number of its first."""
    table, fields, keys = EpisodeTable.of([episode]), Fields(named), TableKeys(recurs=False)
    for first in range(0, len(episode), size):
        steps = np.arange(first, min(first + size, len(episode)))
        plan = ReadPlan(Windows(table, np.zeros_like(steps), steps, None), seeds=draw(0, steps))
        found = read_entries(fields, keys, Request(plan, current_cache()), {})
        yield first, {name: values[0] for name, (values, _) in found.items()} | {"mask": plan.mask().ravel()}


def _draw_targets(fields: Fields, keys: TableKeys, request: Request) -> dict[Goal, Targets]:
    plan, targets = request.plan, {}
    for number, (goal, names) in enumerate(fields.goals.items()):
        final_rows = plan.live.copy()
        for name in names:
            final_rows[plan.live] &= (
                keys.key(name, fields, request).have_final_rows(plan, plan.windows.episode[plan.live]) > 0
            )
        targets[goal] = targets_of(goal, number, plan, final_rows)
    return targets


def _choose_finish(name: str, field: Field, request: Request, values: Array) -> Callable[[Array], Any]:
    if values.dtype.kind == "O" and request.tensors:
        return np.ndarray.tolist
    if values.dtype.kind == "O":
        return np.asarray
    episode = request.plan.episode(request.plan.lead)
    note = trace_origin(name, field, episode, Layout(values.shape[4:], values.dtype))
    if not request.tensors:
        return partial(write_note, note=note)
    try:
        to_tensor(np.empty(0, values.dtype))
    except TypeError as error:
        raise DataError(
            f'{episode.location}: torch has no dtype for the {values.dtype} of "{field.key}"; '
            "leave it out, or give its Field a dtype or a transform."
        ) from error
    bfloat16 = field.dtype is torch.bfloat16 or is_bfloat16(values.dtype)
    return torch.from_numpy if note is None and not bfloat16 else partial(_make_tensor, note, bfloat16)


def _make_tensor(note: dict[str, Any] | None, bfloat16: bool, values: Array) -> torch.Tensor:
    return write_note(to_tensor(values).bfloat16() if bfloat16 else torch.from_numpy(values), note)
