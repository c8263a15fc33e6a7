"""Which bytes of distant files the coming batches will read."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from episodepipes.core.column import Column, Span
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.field import Field
from episodepipes.core.job import Job, Workspace
from episodepipes.core.lookahead import Lead
from episodepipes.storage.fetcher import Fetcher
from episodepipes.storage.remote.stream import on_miss

_MOST_ROWS = 8192
_MOST_BYTES = 512 * 2**20
_PACE = 8  # so that taking one batch does not download a thousand

Offsets = tuple[int, ...]


class Planner:
    """`collate`'s scout. An episode whose columns are all fetched whole costs one look-up after its first row."""

    def __init__(self, fields: Mapping[str, Field] | None, workspace: Workspace) -> None:
        self._workspace = workspace
        self._offsets: dict[str, Offsets] = {}
        for field in (fields or {}).values():
            own = np.atleast_1d(field.offsets).tolist()
            self._offsets[field.key] = tuple(sorted({*own, *self._offsets.get(field.key, ())}))
        self._open: WeakKeyDictionary[Episode, list[tuple[Column, Offsets]]] = WeakKeyDictionary()
        self._generation = 0

    def __call__(self, chain: list[Job]) -> Lead:
        rows, fetcher = chain[0].item, Fetcher.of(self._workspace)
        size = self._workspace.perform(Job(self.request, rows))[0]
        load = max(
            len(rows) / _MOST_ROWS if isinstance(rows, list) else 1, size / (min(fetcher.room, _MOST_BYTES) or 1)
        )
        return Lead(lambda: chain[-1], load, _PACE)

    def request(self, rows: Sequence[Any]) -> int:
        """Start the downloads, and give their size."""
        fetcher = Fetcher.of(self._workspace)
        spans: list[Span] = []
        if fetcher.generation != self._generation:
            self._generation, self._open = fetcher.generation, WeakKeyDictionary()
        with suppress(Exception):  # reading the batch meets the same error in its turn, and says more of it
            for row in rows if fetcher.room else ():
                segment = row if type(row) is Segment else Segment(row, 0, len(row))
                if self._open.get(segment.episode) != []:
                    spans.extend(self._spans(segment))
        return fetcher.request(spans) if spans else 0

    def _spans(self, segment: Segment) -> Iterator[Span]:
        episode, real = segment.episode, segment._real()
        if not real:
            return
        still_open = []
        for column, offsets in self._open.get(episode) or self._columns(episode):
            last = len(column) - 1
            for low, high in _stretches(offsets, len(real)):
                start, end = min(max(real.start + low, 0), last), min(max(real.stop - 1 + high, 0), last)
                spans, complete = column._needs_(start, end + 1)
                yield from spans
            still_open += [] if complete else [(column, offsets)]
        self._open[episode] = still_open

    def _columns(self, episode: Episode) -> list[tuple[Column, Offsets]]:
        wanted = self._offsets or dict.fromkeys(episode.columns, (0,))
        columns = episode._all_columns
        return [(columns[key], offsets) for key, offsets in wanted.items() if key in columns]


@contextmanager
def planned_on_miss(fields: Mapping[str, Field] | None, rows: Sequence[Any], workspace: Workspace) -> Iterator[None]:
    """No scout has seen a batch on another machine, in a DataLoader, or after a Map of windows."""
    plans: list[Future[Any]] = []
    token = on_miss.set(lambda: plans.append(Fetcher.of(workspace).plan(Planner(fields, workspace).request, rows)))
    try:
        yield
    finally:
        on_miss.reset(token)
        for plan in plans:
            if not plan.cancel():
                plan.result()  # or it could hold h5py's lock during a later fork


@lru_cache(maxsize=256)
def _stretches(offsets: Offsets, width: int) -> list[tuple[int, int]]:
    """The least and greatest offset of each group whose windows touch."""
    groups = np.split(np.array(offsets), np.flatnonzero(np.diff(offsets) > width) + 1)
    return [(int(group[0]), int(group[-1])) for group in groups]
