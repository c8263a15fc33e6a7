"""Which bytes of remote files the coming batches will read, by the plan that reading them will follow."""

from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from episodepipes.base.session import Workspace
from episodepipes.base.thread_pool import PendingCall
from episodepipes.core.arrays import Array
from episodepipes.core.field import Field
from episodepipes.core.table import EpisodeTable
from episodepipes.core.windows import Windows
from episodepipes.reading.fields import Fields
from episodepipes.reading.plan import ReadPlan
from episodepipes.storage.downloads import Download, Downloader
from episodepipes.storage.remote.stream import on_miss

_MOST_ROWS, _MOST_BYTES = 8192, 512 * 2**20


class ReadAhead:
    """An episode whose columns are all downloaded whole, or are local, costs nothing after its first window."""

    def __init__(self, fields: Fields | None, workspace: Workspace) -> None:
        self._fields, self._workspace = fields, workspace
        self._settled: WeakKeyDictionary[EpisodeTable, Array] = WeakKeyDictionary()
        self._generation = 0

    def load(self, windows: Windows) -> float:
        """Start the downloads, and give the share that this batch takes of all that may be under way."""
        size, room = self.request(windows), min(Downloader.of(self._workspace).room, _MOST_BYTES)
        return max(len(windows) / _MOST_ROWS, size / (room or 1))

    def request(self, windows: Windows) -> int:
        """Start the downloads, and give their size."""
        if windows.table.addresses.sections:
            return sum(
                self.request(own.windows) for _, own in ReadPlan(windows).sections if own.addresses.whole is None
            )
        downloader = Downloader.of(self._workspace)
        if downloader.generation != self._generation:
            self._generation, self._settled = downloader.generation, WeakKeyDictionary()
        if (settled := self._settled.get(windows.table)) is None:
            settled = self._settled[windows.table] = np.zeros(len(windows.table), bool)
        if not downloader.room or (done := settled[windows.episode]).all():
            return 0
        downloads: list[Download] = []
        with suppress(Exception):  # reading the batch meets the same error in its turn, and says more of it
            downloads.extend(self._downloads(ReadPlan(windows[~done]), settled))
        return downloader.request(downloads)

    def _downloads(self, plan: ReadPlan, settled: Array) -> Iterator[Download]:
        lead, unsettled = plan.episode(plan.lead), []
        for name, fields in (self._fields or Fields({key: Field(key) for key in lead})).within(lead).by_key.items():
            per_step = name in lead.columns
            known = [field for field in fields.values() if not field.goal]  # a goal is drawn when it is read
            cells = [plan.cells(field, np.ones_like) if per_step else plan.meta_cells for field in known]
            wanted = plan.wanted(cells, per_step)
            for place, part in wanted.by_episode:
                episode, steps = plan.episode(place), wanted.steps[part]
                column = (episode.columns if per_step else episode.meta_columns).get(name)
                if not column:
                    continue
                for run in np.split(np.minimum(steps, len(column) - 1), np.flatnonzero(np.diff(steps) > 1) + 1):
                    downloads, complete = column._needs_(int(run[0]), int(run[-1]) + 1)
                    yield from downloads
                    if complete:
                        break
                else:
                    unsettled.append(place)
        settled[plan.windows.episode[plan.live]] = True
        settled[unsettled] = False


class PlannedOnMiss:
    """While it is entered, the first byte that this thread must wait for starts the downloads of the whole batch.

    Nothing has looked ahead at a batch on another machine, in a DataLoader, or after a Map of windows.
    """

    def __init__(self, fields: Fields | None, windows: Windows, workspace: Workspace) -> None:
        self._fields, self._windows, self._workspace = fields, windows, workspace
        self._plans: list[PendingCall[int]] = []

    def _plan(self) -> None:
        ahead = ReadAhead(self._fields, self._workspace)
        self._plans.append(Downloader.of(self._workspace).plan(ahead.request, self._windows))

    def __enter__(self) -> None:
        self._outer = on_miss.set(self._plan)

    def __exit__(self, *_: object) -> None:
        on_miss.reset(self._outer)
        for plan in self._plans:
            if not plan.cancel():
                plan.result()  # or it could hold h5py's lock during a later fork
