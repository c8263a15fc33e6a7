"""Making batches from windows, one or several at once: all of `collate` that knows no chain."""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from episodepipes.base.errors import DataError, quoted
from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import Workspace, current_workspace, leave_note
from episodepipes.core.blocks.batch import BatchCache
from episodepipes.core.blocks.cache import MemoryCache
from episodepipes.core.blocks.shared import SharedCache
from episodepipes.core.draws import Bits
from episodepipes.core.episode import Episode
from episodepipes.core.field import Field, reach_of
from episodepipes.core.nesting import nest_entries
from episodepipes.core.origins import OVER_WINDOW
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.reading.ahead import PlannedOnMiss
from episodepipes.reading.arranging import amend_notes, fold_steps, narrow_entry
from episodepipes.reading.batches import plain_entry, raise_beginnings, read_entries
from episodepipes.reading.fields import Fields, SplitKeys, TableKeys
from episodepipes.reading.key import Request
from episodepipes.reading.parts import PartsReader, Reading
from episodepipes.reading.plan import ReadPlan
from episodepipes.reading.review import Findings
from episodepipes.reading.takes import Entry, Layouts
from episodepipes.reading.timed import unmasked

Batch = dict[str, Any]
GivenFields = Sequence[str | Field] | Mapping[str, str | Field]

_MOST_MERGED, _MERGED_BYTES, _MERGED_SECONDS = 64, 8 * 2**20, 0.02  # of the batches that are made as one
_KEY_SECONDS = 1e-4  # more for each key, whose own cost is the same for any number of batches
_OWN_BYTES = 17  # of a step's mask and id
_SHARED_PART = 3 / 4  # of the cache, which worker processes have in common; they split the rest


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of `collate` that say what a batch holds beside its fields, and how it is read."""

    mask: str | None
    segment_id: str | None
    source: str | None
    time_first: bool
    nested: bool
    cache_bytes: int
    max_errors: int
    tensors: bool


class Task(NamedTuple):
    """The windows of `batches` equal batches, one after another, and where in a pipe they are."""

    windows: Windows
    batches: int
    seeds: Bits | None
    """Each window's, if goals are drawn."""
    recurs: bool
    """Whether later batches will have the same table."""
    scattered: bool
    inline: bool
    link: int
    epoch: int
    pass_: int
    packed: int = 0
    """How many of the windows, which are single steps, make one row after `pack`."""


class _Filled(NamedTuple):
    plan: ReadPlan
    entries: dict[str, Entry]
    layouts: Layouts
    timed: Collection[str]


class _Kept:
    """What one `collate` keeps in one process, from batch to batch and from epoch to epoch."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._memory = capacity, MemoryCache(capacity)
        self._tables: WeakKeyDictionary[EpisodeTable | Episode, TableKeys] = WeakKeyDictionary()
        self.room, self.parts = 1, PartsReader()

    def keys(self, table: EpisodeTable, recurs: bool) -> TableKeys:
        if not recurs:
            return TableKeys(recurs=False)
        if sections := table.addresses.sections:
            return SplitKeys(partial(self.keys, recurs=True), sections[0].table)
        owner = table if table.addresses.whole is None else table.addresses.whole
        return self._tables.get(owner) or self._tables.setdefault(owner, TableKeys(recurs=True))

    def cache(self, workspace: Workspace, scattered: bool, turn: Hashable) -> BatchCache:
        shared, own = None, self._capacity
        if workspace.shared is not None and (shared := _open_shared(workspace.shared, own)) is not None:
            own -= int(own * _SHARED_PART)
        self._memory.capacity = own // max(workspace.processes, 1)
        return BatchCache(self._memory, shared, scattered, turn)


@cache  # for the worker's life
def _open_shared(descriptor: int, capacity: int) -> SharedCache | None:
    """Whole keys may take half of what the workers split, as each of them reserves its part of a key."""
    with suppress(OSError):
        shared = SharedCache(descriptor, size := int(capacity * _SHARED_PART), (capacity - size) // 2)
        return shared if shared.capacity else None
    return None


class BatchMaker:
    """One `collate`'s fields, checked, and its cache. Without any fields, a batch has every per-step key."""

    def __init__(self, fields: GivenFields | None, options: BatchOptions) -> None:
        self.options = options
        self.fields = None if fields is None else Fields(self._name_fields(fields))
        given = self.fields.named.values() if self.fields else ()
        self.reach = max([0, *(-reach_of(field)[0] for field in given)])
        """How many steps before a window are read."""
        self.other_goals = any(field.goal and field.goal.other for field in given)
        """Whether a goal is drawn from other episodes."""
        self._has_mask = options.mask is not None or any(field.mask for field in given)
        if options.max_errors and not self._has_mask:
            raise ValueError("max_errors masks failed rows, so the batch needs a mask.")
        if not options.tensors and any(str(field.dtype) == "torch.bfloat16" for field in given):
            raise ValueError("NumPy has no bfloat16 of its own; give the Field dtype=jax.numpy.bfloat16.")
        self._checked: Fields | None = None
        self.release()

    def release(self) -> None:
        """Give up the cache."""
        self._kept = PerProcess(partial(_Kept, self.options.cache_bytes))

    def room(self) -> int:
        """How many batches are worth making as one, going by the last."""
        return self._kept.get().room

    def _name_fields(self, fields: GivenFields) -> dict[str, Field]:
        options, listed = self.options, fields.values() if isinstance(fields, Mapping) else fields
        if isinstance(fields, str | Field) or not all(isinstance(field, str | Field) for field in listed):
            raise TypeError("fields must be a list of keys or Fields, or a mapping from names to them.")
        made = [Field(field) if isinstance(field, str) else field for field in listed]
        names = list(fields) if isinstance(fields, Mapping) else [field.key for field in made]
        further = [name for field in made for name in (field.mask, field.distance)]
        taken = [name for name in (*names, *further, options.mask, options.segment_id) if name is not None]
        groups = {name[:cut] for name in taken for cut, letter in enumerate(name) if letter == "/" and options.nested}
        if clashes := [name for name, count in Counter(taken).items() if count > 1 or name in groups]:
            raise ValueError(
                f"The batch would have two entries named {quoted(clashes)}; name the fields with a mapping, "
                "or rename collate's own with mask= and segment_id=."
            )
        return dict(zip(names, made, strict=True))

    def make(self, task: Task) -> Iterator[Batch]:
        """Read a task's batches as one, now. Each is cut from the whole when it is asked for."""
        kept, fields, found = self._kept.get(), self.fields, None
        if task.windows.parts and not (fields and (fields.goals or fields.transforms)):
            found = kept.parts.read(task.windows, partial(self._read, kept, task, False), task.link)
        if found is None:
            found, _, findings, kept.room = self._read(
                kept, task, self.options.max_errors > 0, task.windows, task.batches
            )
            leave_note(task.link, findings)
        if not self.options.tensors and (name := self.options.segment_id) and task.windows.table.has_wide_numbers:
            found = found | {name: narrow_entry(found[name])}
        if task.packed:
            found = fold_steps(found, task.packed, self.options.time_first)
        return map(partial(self._finish_batch, found), range(task.batches))

    def _read(self, kept: _Kept, task: Task, may_mask: bool, windows: Windows, worth: float) -> Reading:
        """Read the task's windows, or others in their place, which are `worth` so many batches."""
        began, workspace = perf_counter(), current_workspace()
        assert workspace is not None
        keys = kept.keys(windows.table, task.recurs)
        cache = kept.cache(workspace, task.scattered, turn=(task.epoch, task.pass_))
        with cache, PlannedOnMiss(self.fields, windows, workspace):
            plan = ReadPlan(windows, task.batches, self.options.time_first, task.seeds)
            fill = partial(self._fill, keys, cache)
            (plan, found, layouts, timed), failures = (
                _fill_or_mask(fill, plan, task.packed or 1) if may_mask else (fill(plan), [])
            )
        location = plan.episode(plan.lead).location if plan.all_live or plan.live.any() else None
        decoded: list[Hashable] = [(os.getpid(), block) for block in cache.decoded]
        # Reading ahead must not show: a user's column or transform is called for one batch at a time.
        shows = not task.recurs or plan.addresses.whole is not None or (self.fields and self.fields.transforms)
        shows = shows or not keys.stable(in_memory=not task.inline)
        room = 1 if shows or failures else self._count_mergeable(plan, layouts, perf_counter() - began, worth)
        return Reading(found, timed, Findings(location, layouts, failures, task.pass_, decoded), room)

    def _finish_batch(self, found: dict[str, Entry], number: int) -> Batch:
        batch = {name: finish(values[number]) for name, (values, finish) in found.items()}
        return nest_entries(batch) if self.options.nested else batch

    def _count_mergeable(self, plan: ReadPlan, layouts: Layouts, seconds: float, batches: float) -> int:
        """How many batches like these are worth making as one. Their blocks must fit the cache together."""
        step = _OWN_BYTES + sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in layouts.values())
        most = min(_MERGED_BYTES, self.options.cache_bytes / 8 or _MERGED_BYTES)
        longest = _MERGED_SECONDS + _KEY_SECONDS * len(layouts)
        share = max(len(plan.windows) * plan.width * step / most, seconds / longest) / batches
        return max(int(1 / max(share, 1 / _MOST_MERGED)), 1)

    def _fill(self, keys: TableKeys, cache: BatchCache, plan: ReadPlan) -> _Filled:
        options = self.options
        if not self._has_mask and not plan.all_live:
            raise ValueError("An earlier stage has added masked rows or steps, so the batch needs a mask.")
        if self.fields is not None:
            fields = keys.expand_groups(self.fields, plan)
        elif (fields := keys.common(plan)) is not self._checked:
            self._name_fields(fields.named)  # refuses a key that is named like the mask
            self._checked = fields
        layouts: Layouts = {}
        firsts: list[str] = []
        if plan.windows.fresh is not None:
            fields, firsts = fields.with_beginnings(plan.episode(plan.lead))
        found = read_entries(fields, keys, request := Request(plan, cache, options.tensors), layouts)
        raise_beginnings(found, firsts, request)
        if options.mask is not None:
            found[options.mask] = plain_entry(plan.squeeze(plan.mask()), request)
        elif plan.stale:
            raise unmasked(plan, fields)
        if options.segment_id is not None:
            found[options.segment_id] = plain_entry(plan.ids(), request)
        if options.source is not None and (sources := plan.sources()) is not None:
            if options.source in found:
                raise ValueError(f'The batch would have two entries named "{options.source}"; rename one with source=.')
            found[options.source] = plain_entry(sources, request)
        timed: Collection[str] = ()
        if plan.time_first and plan.windows.length is not None:
            meta = [name for name, (_, _, per_step) in layouts.items() if not per_step]
            timed = found.keys() - {
                *meta,
                *(fields.named[one].mask for one in meta),
                options.segment_id,
                options.source,
            }
            found |= amend_notes(found, timed, time_first=True)
        if plan.width > 1 and (relative := [name for name in fields.converted if fields.named[name].relative_to]):
            found |= amend_notes(found, relative, form=OVER_WINDOW)
        return _Filled(plan, found, layouts, timed)


def _fill_or_mask(fill: Callable[[ReadPlan], _Filled], plan: ReadPlan, each: int) -> tuple[_Filled, list[DataError]]:
    """If a batch fails, it is filled with those rows masked that fail on their own. A row is `each` windows."""
    try:
        return fill(plan), []
    except DataError:
        if plan.batches > 1:
            raise
    windows, seeds, masked, failures = plan.windows, plan.seeds, ~plan.live, []
    for first in (np.flatnonzero(plan.live[::each]) * each).tolist():
        row = slice(first, first + each)
        try:
            fill(ReadPlan(windows[row], seeds=None if seeds is None else seeds[row]))
        except DataError as error:
            failures.append(error)
            masked[row] = True
    return fill(ReadPlan(replace(windows, masked=masked), 1, plan.time_first, seeds)), failures
