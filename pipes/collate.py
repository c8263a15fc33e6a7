"""Where bytes are read."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from episodepipes.core.bases import Context, Executor, Map
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.errors import DataError, at_least, quoted
from episodepipes.core.field import Field
from episodepipes.core.job import Task, current_task
from episodepipes.core.link import Place
from episodepipes.core.per_process import PerProcess
from episodepipes.core.view import View
from episodepipes.pipes.gathering.ahead import Planner, planned_on_miss
from episodepipes.pipes.gathering.review import Layouts, Report, Review, other_keys
from episodepipes.pipes.gathering.rows import Rows
from episodepipes.pipes.gathering.tensors import gather
from episodepipes.storage.blocks import BlockCache, Reading, current_reading
from episodepipes.storage.remote.store import any_distant

Batch = dict[str, Any]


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
    - `cache_bytes` bounds the decoded blocks that are kept. Processes share video frames, and split the rest.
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

    def __post_init__(self) -> None:
        at_least(0, cache_bytes=self.cache_bytes, max_errors=self.max_errors)
        self._fields = None if self.fields is None else self._named(self.fields)
        self._masks = self.mask is not None or any(field.mask for field in (self._fields or {}).values())
        if self.max_errors and not self._masks:
            raise ValueError("max_errors masks failed rows, so the batch needs a mask.")
        self._sent: Layouts | None = None  # set only in a worker process's own copy
        self._cache = PerProcess(partial(BlockCache, self.cache_bytes))

    def _named(self, fields: Sequence[str | Field] | Mapping[str, str | Field]) -> dict[str, Field]:
        listed = fields.values() if isinstance(fields, Mapping) else fields
        if isinstance(fields, str | Field) or not all(isinstance(field, str | Field) for field in listed):
            raise TypeError("fields must be a list of keys or Fields, or a mapping from names to them.")
        made = [Field(field) if isinstance(field, str) else field for field in listed]
        names = list(fields) if isinstance(fields, Mapping) else [field.key for field in made]
        taken = [name for name in (*names, *(f.mask for f in made), self.mask, self.segment_id) if name is not None]
        groups = {name[:cut] for name in taken for cut, letter in enumerate(name) if letter == "/" and self.nested}
        if clashes := [name for name, count in Counter(taken).items() if count > 1 or name in groups]:
            raise ValueError(
                f"The batch would have two entries named {quoted(clashes)}; name the fields with a mapping, "
                "or rename collate's own with mask= and segment_id=."
            )
        return dict(zip(names, made, strict=True))

    def _view_(self, upstream: View, place: Place) -> View:
        run = place.run
        if place.link.token not in run.listeners:
            review = run.listeners[place.link.token] = Review(run, self.max_errors, self.cache_bytes)
            run.at_end.append(review.at_end)
        if any_distant() and id(self) not in run.scouts:
            run.scouts[id(self)] = Planner(self._fields, run.workspace)
        return super()._view_(upstream, place)

    def apply(self, item: Sequence[Segment | Episode], context: Context) -> Batch:
        task, segments = current_task.get(), _segments(item)
        assert task is not None
        cache, shared = self._cache.get(), task.workspace.shared
        if shared is not None:
            shared.reserve(self.cache_bytes * 7 // 8)
        cache.capacity = (self.cache_bytes - (shared.size if shared else 0)) // max(task.workspace.processes, 1)
        reading = Reading(cache, shared if shared and shared.capacity else None, context._scattered)
        token = current_reading.set(reading)
        try:
            with planned_on_miss(self._fields, segments, task.workspace):
                rows, batch, layouts, failures = self._surviving(segments, task)
        finally:
            current_reading.reset(token)
        location = rows.episodes[0].location if rows.alive else None
        pid = os.getpid()
        if task.workspace.processes and location is not None:  # sending them again would cost as much as a small batch
            if layouts == self._sent:
                location, layouts = None, {}
            else:
                self._sent = layouts
        report = Report(location, layouts, failures, context._pass, [(pid, block) for block in reading.decoded])
        task.notes.append((context._link, report))
        return _nested(batch) if self.nested else batch

    def _surviving(self, segments: list[Segment], task: Task) -> tuple[Rows, Batch, Layouts, list[DataError]]:
        """The batch. If it fails and that is allowed, the batch with those rows masked that fail on their own."""
        try:
            return *self._read(segments, task), []
        except DataError:
            if not self.max_errors:
                raise
        failures = []
        for row, segment in enumerate(segments):
            try:
                self._read([segment], task)
            except DataError as error:
                failures.append(error)
                segments[row] = replace(segment, masked=True)
        return *self._read(segments, task), failures

    def _read(self, segments: list[Segment], task: Task) -> tuple[Rows, Batch, Layouts]:
        rows = Rows(segments)
        if not self._masks and not rows.live.all():
            raise ValueError('shard("pad") adds masked rows, so the batch needs a mask.')
        fields = self._named(_common_keys(rows.episodes)) if self._fields is None else self._fields
        batch: Batch = dict.fromkeys(fields)
        layouts: Layouts = {}
        batch.update(gather(rows, fields, self.time_first, layouts, task))
        if self.mask is not None:
            real = (rows.real.T if self.time_first else rows.real) if rows.timed else rows.real[:, 0]
            batch[self.mask] = torch.from_numpy(np.ascontiguousarray(real))
        if self.segment_id is not None:
            batch[self.segment_id] = torch.from_numpy(rows.ids())
        if self.source is not None and (sources := rows.sources()) is not None:
            if self.source in batch:
                raise ValueError(f'The batch would have two entries named "{self.source}"; rename one with source=.')
            batch[self.source] = torch.from_numpy(sources)
        return rows, batch, layouts


def _segments(item: object) -> list[Segment]:
    if not isinstance(item, list | tuple) or not item:
        raise TypeError(f"collate takes lists of segments, not {type(item).__name__}; put batch() before it.")
    segments = [Segment(row, 0, len(row)) if isinstance(row, Episode) else row for row in item]
    for row in segments:
        if not isinstance(row, Segment):
            raise TypeError(
                f"collate reads segments or episodes, not {type(row).__name__}; "
                "for items that are loaded already, use map(torch.utils.data.default_collate)."
            )
    return segments


def _common_keys(episodes: list[Episode]) -> list[str]:
    first = episodes[0]
    for episode in episodes:
        if episode.keys() != first.keys():
            raise other_keys(episode.location, list(episode), first.location, list(first))
    return list(first)


def _nested(batch: Batch) -> Batch:
    tree: Batch = {}
    for name, value in batch.items():
        *groups, leaf = name.split("/")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[leaf] = value
    return tree
