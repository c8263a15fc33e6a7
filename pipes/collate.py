"""Where bytes are read."""

import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import takewhile
from time import perf_counter
from typing import Any, cast

import numpy as np

from episodepipes.base.errors import DataError, at_least, quoted
from episodepipes.base.per_process import PerProcess
from episodepipes.base.session import Session, Workspace, count
from episodepipes.chain.bases import Executor, Map, map_view
from episodepipes.chain.context import Context, Site
from episodepipes.chain.link import Place
from episodepipes.chain.traits import Traits
from episodepipes.chain.view import View
from episodepipes.core.arrays import Ints
from episodepipes.core.blocks.batch import BatchCache
from episodepipes.core.episode import Episode, Segment, count_unreadable
from episodepipes.core.field import Field
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.reading.ahead import ReadAhead, planned_on_miss
from episodepipes.reading.batches import (
    Fields,
    Kept,
    Layouts,
    TableKeys,
    entries,
    entries_with_beginnings,
    squeezed,
    tensors,
)
from episodepipes.reading.key import Request
from episodepipes.reading.plan import ReadPlan
from episodepipes.reading.review import Findings, Review
from episodepipes.replay.source import note_ids
from episodepipes.runtime.job import Job, later
from episodepipes.runtime.lookahead import Upcoming
from episodepipes.storage.remote.store import any_remote
from episodepipes.tensors.values import import_torch

Batch = dict[str, Any]
_Read = tuple[ReadPlan, dict[str, list[Any]], Layouts]
"""A plan, each entry's value in each of its batches, and the layouts of their steps."""

_MOST_MERGED, _MERGED_BYTES, _MERGED_SECONDS = 64, 8 * 2**20, 0.02  # of the batches that are made as one
_KEY_SECONDS = 1e-4  # more for each key, whose own cost is the same for any number of batches
_PACE = 8  # so that taking one batch does not download a thousand


@dataclass(eq=False)
class collate(Map[Sequence[Segment | Episode], Batch]):
    """Read each list of segments, or of whole episodes, into a dict of `[B, T, ...]` tensors. Text stays a list.

    It reads only the keys and steps that are asked for, each once a batch. Batches are the same on any workers.

    - `fields` is a list of keys or `Field`s, or a mapping from output names to them; by default, every per-step key.
    - `mask` names the entry that is true on real steps, and `segment_id` the `[B, 2]` entry with each row's episode
      number and start. After a `mix`, `source` names the `[B]` entry with each row's pipe. None leaves any out.
    - `time_first` gives `[T, B, ...]`, and `nested` turns "obs/image" into `batch["obs"]["image"]`.
    - `workers` counts the "threads" or "processes" of `executor`; 0 runs inline, and None goes by the CPUs at hand.
      `executor` may also be any `concurrent.futures.Executor`, such as a Dask cluster's.
    - `cache_bytes` bounds the decoded blocks that are kept. Processes share three quarters, and split the rest.
    - Up to `max_errors` rows an epoch may fail on damaged data. They are masked, warned of and in `pipe.skipped`.

    >>> import episodepipes as ep
    >>> episodes = ep.source([ep.Episode.from_arrays({"x": [1, 2, 3]})])
    >>> batch = (episodes | ep.segment(2, pad="end") | ep.batch(2) | ep.collate(["x"])).peek()
    >>> {key: value.tolist() for key, value in batch.items()}
    {'x': [[1, 2], [3, 0]], 'mask': [[True, True], [True, False]], 'segment_id': [[0, 0], [0, 2]]}
    """

    fields: Sequence[str | Field] | Mapping[str, str | Field] | None = None
    _: KW_ONLY
    mask: str | None = "mask"
    segment_id: str | None = "segment_id"
    source: str | None = "source"
    time_first: bool = False
    nested: bool = False
    workers: int | None = None
    executor: Executor = "threads"
    cache_bytes: int = 2 * 2**30
    max_errors: int = 0

    _checked = cast(Fields | None, None)

    def __post_init__(self) -> None:
        at_least(0, cache_bytes=self.cache_bytes, max_errors=self.max_errors)
        import_torch()
        self._fields = None if self.fields is None else Fields(self._named(self.fields))
        named = self._fields.named.values() if self._fields else ()
        self._masks = self.mask is not None or any(field.mask for field in named)
        if self.max_errors and not self._masks:
            raise ValueError("max_errors masks failed rows, so the batch needs a mask.")
        self._reach = max([0, *(-int(np.min(field.offsets)) for field in named)])
        self._release()

    def _release(self) -> None:
        self._kept = PerProcess(partial(Kept, self.cache_bytes))

    def _named(self, fields: Sequence[str | Field] | Mapping[str, str | Field]) -> dict[str, Field]:
        listed = fields.values() if isinstance(fields, Mapping) else fields
        if isinstance(fields, str | Field) or not all(isinstance(field, str | Field) for field in listed):
            raise TypeError("fields must be a list of keys or Fields, or a mapping from names to them.")
        made = [Field(field) if isinstance(field, str) else field for field in listed]
        names = list(fields) if isinstance(fields, Mapping) else [field.key for field in made]
        further = [name for field in made for name in (field.mask, field.distance)]
        taken = [name for name in (*names, *further, self.mask, self.segment_id) if name is not None]
        groups = {name[:cut] for name in taken for cut, letter in enumerate(name) if letter == "/" and self.nested}
        if clashes := [name for name, count in Counter(taken).items() if count > 1 or name in groups]:
            raise ValueError(
                f"The batch would have two entries named {quoted(clashes)}; name the fields with a mapping, "
                "or rename collate's own with mask= and segment_id=."
            )
        return dict(zip(names, made, strict=True))

    def _traits_(self, upstream: Traits) -> Traits:
        if self._draws_other_episodes(upstream) and upstream.tables == "none":
            raise TypeError(
                "Goal(other=) draws from all episodes, and these windows are not cut from one list of them. Put "
                "segment or sample straight after the stages that choose the episodes, and shuffle, shuffle_buffer "
                "and repeat after that."
            )
        other_goals = any(field.goal and field.goal.other for field in self._given_fields())
        return replace(super()._traits_(upstream), reach=self._reach, other_goals=other_goals)

    def _given_fields(self) -> Iterable[Field]:
        return self._fields.named.values() if self._fields else ()

    def _draws_other_episodes(self, upstream: Traits) -> bool:
        """Whether a goal needs the table of all episodes. A buffer draws the other episodes itself."""
        named = self._fields.named.values() if self._fields else ()
        return upstream.live is None and any(field.goal and field.goal.other for field in named)

    @property
    def _takes_windows(self) -> bool:
        """Whether `apply` is this class's own, so that no user's code needs a batch to be a list."""
        return type(self).apply is collate.apply

    def _open_(self, place: Place, start: int) -> View:
        upstream, place.link.release = place.upstream(start, unseen=self._takes_windows, rows=place.rows), self._release
        run, home, lists = place.run, upstream.table, upstream.get
        if place.link.token not in run.listeners:
            review = run.listeners[place.link.token] = Review(run.skip, run.meter, self.max_errors, self.cache_bytes)
            run.at_end.append(review.at_end)
        if any_remote() and id(self) not in run.lookaheads:
            run.lookaheads[id(self)] = partial(_download_ahead, ReadAhead(self._fields, run.workspace), run.workspace)

        def get(positions: Ints) -> list[Any]:
            return [item if type(item) is Windows else later(over_home, item) for item in lists(positions)]

        needs_home = self._draws_other_episodes(place.link.incoming)
        over_home = partial(_only_over if needs_home else _over, home, self._reach)
        if needs_home or (home is not None and self._takes_windows):
            upstream = replace(upstream, get=get)
        batches = replace(map_view(self, upstream, place, self if self._takes_windows else None), table=None)
        if (live := place.link.incoming.live) is not None and self.segment_id is not None:
            batches = note_ids(live.ring, batches, place, self.segment_id)
        return batches

    def apply(self, item: Sequence[Segment | Episode] | Windows, context: Context) -> Batch:
        return self._batches(_windows(item, self._reach), [Site.of(context)], type(item) is Windows)[0]

    def _room_(self) -> int:
        return self._kept.get().room

    def _merged_(self, jobs: list[Any]) -> list[Batch]:
        began, (first, (_, context, _)) = perf_counter(), jobs[0][1:3]

        def fits(job: Any) -> bool:
            own = type(job) is Job and job.merger is self and type(first) is Windows
            return own and first.like(job.item) and len(job.item) == len(first)

        if alike := list(takewhile(fits, jobs)):
            batches = self._batches(Windows.joined([job.item for job in alike]), [job[2][1] for job in alike], True)
        else:
            batches = [self.apply(first, context)]
        count(("job", context.link), perf_counter() - began)
        return batches

    def _batches(self, windows: Windows, contexts: list[Site], recurs: bool) -> list[Batch]:
        """Several are made as one, and cut apart. `recurs` says whether later ones will have the same table."""
        context, batches, seeds = contexts[0], len(contexts), None
        link, pass_, kept, began = context.link, context.pass_, self._kept.get(), perf_counter()
        if self._fields and self._fields.goals:
            seeds = np.concatenate([each.draw_row_seeds(len(windows) // batches) for each in contexts])
        with Session.current() as session:
            workspace = session._workspace_
            assert workspace is not None
            keys = kept.keys(windows.table, recurs)
            reading = kept.reading(workspace, context.scattered, turn=(context.epoch, pass_))
            read = partial(self._read, keys, reading, session)
            with reading.active(), planned_on_miss(self._fields, windows, workspace):
                (plan, entries, layouts), failures = self._surviving(
                    read, ReadPlan(windows, batches, self.time_first, seeds)
                )
            location = plan.episode(plan.lead).location if plan.all_live or plan.live.any() else None
            decoded: list[Hashable] = [(os.getpid(), block) for block in reading.decoded]
            session._notes_.append((link, Findings(location, layouts, failures, pass_, decoded)))
        # Reading ahead must not show: a user's column or transform is called for one batch at a time.
        unnoticed = (
            recurs and keys.stable(in_memory=self.workers != 0) and not (self._fields and self._fields.transforms)
        )
        kept.room = self._merged_count(plan, layouts, perf_counter() - began) if unnoticed and not failures else 1
        made = [{name: values[batch] for name, values in entries.items()} for batch in range(batches)]
        return list(map(_nested, made)) if self.nested else made

    def _merged_count(self, plan: ReadPlan, layouts: Layouts, seconds: float) -> int:
        """How many batches like these are worth making as one. Their blocks must fit the cache together."""
        step = 17 + sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in layouts.values())
        most = min(_MERGED_BYTES, self.cache_bytes / 8 or _MERGED_BYTES)
        longest = _MERGED_SECONDS + _KEY_SECONDS * len(layouts)
        share = max(len(plan.windows) * plan.width * step / most, seconds / longest) / plan.batches
        return max(int(1 / max(share, 1 / _MOST_MERGED)), 1)

    def _surviving(self, read: Callable[[ReadPlan], _Read], plan: ReadPlan) -> tuple[_Read, list[DataError]]:
        """If a batch fails and that is allowed, it is read with those rows masked that fail on their own."""
        try:
            return read(plan), []
        except DataError:
            if not self.max_errors or plan.batches > 1:
                raise
        windows, seeds, masked, failures = plan.windows, plan.seeds, ~plan.live, []
        for row in np.flatnonzero(plan.live).tolist():
            try:
                read(ReadPlan(windows[row : row + 1], seeds=None if seeds is None else seeds[row : row + 1]))
            except DataError as error:
                failures.append(error)
                masked[row] = True
        return read(ReadPlan(replace(windows, masked=masked), 1, self.time_first, seeds)), failures

    def _read(self, keys: TableKeys, reading: BatchCache, session: Session, plan: ReadPlan) -> _Read:
        if not self._masks and not plan.all_live:
            raise ValueError('shard("pad") and consecutive() add masked rows, so the batch needs a mask.')
        if (fields := self._fields) is None:
            if (fields := keys.common(plan)) is not self._checked:
                self._named(fields.named)  # refuses a key that is named like the mask
                self._checked = fields
        else:
            fields = keys.resolved(fields, plan)
        layouts: Layouts = {}
        make = entries if plan.windows.fresh is None else entries_with_beginnings
        found = make(fields, keys, Request(plan, reading, session), layouts)
        if self.mask is not None:
            found[self.mask] = tensors(squeezed(plan, plan.mask()))
        if self.segment_id is not None:
            found[self.segment_id] = tensors(plan.ids())
        if self.source is not None and (sources := plan.sources()) is not None:
            if self.source in found:
                raise ValueError(f'The batch would have two entries named "{self.source}"; rename one with source=.')
            found[self.source] = tensors(sources)
        return plan, found, layouts


def _download_ahead(ahead: ReadAhead, workspace: Workspace, chain: list[Job]) -> Upcoming:
    load = 1.0
    with suppress(TypeError, ValueError), Session(workspace):  # what is no batch is reported in its turn
        load = ahead.load(_windows(chain[0].item))
    return Upcoming(lambda: chain[-1], load, _PACE)


def _windows(item: object, reach: int = 0) -> Windows:
    return item if type(item) is Windows else Windows.of(_segments(item, reach))


def _over(home: EpisodeTable | None, reach: int, item: Any) -> Any:
    """A list of segments as windows over that table, if its episodes are from there."""
    with suppress(TypeError, ValueError):
        if (windows := Windows.of(_segments(item, reach), home)).table is home:
            return windows
    return item


def _only_over(home: EpisodeTable | None, reach: int, item: Any) -> Windows:
    """A list of segments as windows over that table, from which their episodes must be."""
    if (windows := Windows.of(_segments(item, reach), home)).table is not home:
        raise TypeError(
            "Goal(other=) draws from the episodes that segment or sample was given, and a later stage has made others; "
            "move that stage earlier."
        )
    return windows


def _segments(item: object, reach: int) -> list[Segment]:
    if not isinstance(item, list | tuple) or not item:
        raise TypeError(f"collate takes lists of segments, not {type(item).__name__}; put batch() before it.")
    segments = [_whole_segment(row, reach) if isinstance(row, Episode) else row for row in item]
    for row in segments:
        if not isinstance(row, Segment):
            raise TypeError(
                f"collate reads segments or episodes, not {type(row).__name__}; "
                "for items that are loaded already, use map(torch.utils.data.default_collate)."
            )
    return segments


def _whole_segment(episode: Episode, reach: int) -> Segment:
    """All steps of an episode, but for those whose fields would read steps that a buffer has dropped."""
    start = min(count_unreadable(episode, reach), len(episode))
    return Segment(episode, start, len(episode) - start)


def _nested(batch: Batch) -> Batch:
    tree: Batch = {}
    for name, value in batch.items():
        *groups, leaf = name.split("/")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[leaf] = value
    return tree
